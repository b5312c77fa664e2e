"""Starting the service and posting a model to it."""

import os
import re
import subprocess
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import httpx


@contextmanager
def running_service(data_dir: Path) -> Iterator[httpx.Client]:
    """`eaves serve` on a free loopback port."""
    command = [Path(sysconfig.get_path("scripts"), "eaves"), "serve", "--port", "0"]
    environment = os.environ | {"EAVES_DATA_DIR": str(data_dir)}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = re.search(r"http://\S+", server.stdout.readline())
            if url is None:
                raise SystemExit("The service did not start.")
            with httpx.Client(base_url=url[0], timeout=600, trust_env=False) as client:
                yield client
        finally:
            server.terminate()


def optimize_over_http(client: httpx.Client, bundle: Path, **files: object) -> dict:
    """Post the files, save the bundle, and give the report."""
    answer = client.post("/optimize", files=files, data={"target": "cpu"})
    if answer.is_error:
        raise SystemExit(f"The service answered {answer.status_code}: {answer.json()['detail']}")
    job = answer.json()
    with client.stream("GET", job["artifacts"]["model.eaves"]) as download, bundle.open("wb") as file:
        file.writelines(download.raise_for_status().iter_bytes())
    client.delete(f"/jobs/{job['id']}").raise_for_status()
    return job["report"]
