"""The `serve` command."""

import ipaddress
from contextlib import suppress
from typing import Annotated

import typer

from eaves import InvalidOptionError
from service.cli.terminal import complain, say


def serve(
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
) -> None:
    """Start the HTTP service. EAVES_* variables set its limits and its data folder."""
    from pydantic import ValidationError

    from service.api.server import Server, listen, url_of
    from service.settings import Settings

    try:
        server = Server(Settings())
    except ValidationError as error:
        faults = [f"EAVES_{str(fault['loc'][0]).upper()}: {fault['msg']}" for fault in error.errors()]
        raise InvalidOptionError("; ".join(faults)) from None
    try:
        listener = listen(host, port)
    except OSError as error:
        raise InvalidOptionError(f"cannot listen on {host}:{port}: {error.strerror}. Try another --port") from None
    if not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
        complain("warning", "the service has no access control: anyone who reaches this address can run jobs")
    say(f"Eaves is listening on {url_of(listener)} (API reference at /docs)")
    with listener, suppress(KeyboardInterrupt):
        server.run([listener])
