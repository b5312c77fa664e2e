"""The `worker` command."""

from contextlib import closing
from typing import Annotated, get_args

import typer

from eaves import InvalidOptionError
from tensor_ir.errors import unknown_name


def worker(
    platform: Annotated[
        list[str] | None,
        typer.Option(metavar="cpu|gpu|tpu", help="Whose jobs to run. Repeatable. By default EAVES_PLATFORMS, or cpu."),
    ] = None,
    metrics_port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="Serve Prometheus metrics on this port.")
    ] = None,
    metrics_host: Annotated[str, typer.Option(help="The address for the metrics.")] = "127.0.0.1",
) -> None:
    """Run the jobs of a cluster. It takes the same EAVES_* variables as the cluster's servers."""
    from prometheus_client import start_http_server

    from service.jobs.backend import Backend, needing_cluster_extra
    from service.jobs.patterns import offered_patterns
    from service.jobs.process import ignore_working_folder
    from service.logs import configure_logs
    from service.settings import Platform, Settings

    settings = Settings.from_environment()
    for name in set(platform or ()) - set(get_args(Platform)):
        raise InvalidOptionError(unknown_name("platform", name, get_args(Platform)))
    if not settings.broker_url:
        raise InvalidOptionError("a worker needs EAVES_BROKER_URL. On one machine, `eaves serve` runs the jobs itself")
    with needing_cluster_extra():
        from service.jobs.cluster import run_worker
    offered_patterns(settings.patterns)  # A faulty file stops the worker now, and not each job.
    configure_logs(settings)
    ignore_working_folder()
    with closing(Backend(settings)) as backend:
        if metrics_port:
            start_http_server(metrics_port, metrics_host, backend.metrics.registry)
        code = run_worker(backend, platform or settings.platforms)
    if code:
        raise typer.Exit(code)
