"""Start the service, post a small model, run the result, and time it beside the original."""

import os
import re
import subprocess
import sysconfig
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import conv_attention
import httpx
import numpy as np

import eaves
from eaves.onnx_runtime import Session
from eaves.timing import time_alternately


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


def main() -> None:
    model = conv_attention.build().SerializeToString()
    with tempfile.TemporaryDirectory() as scratch:
        bundle = Path(scratch, "model.eaves")
        with running_service(Path(scratch)) as client:
            print(f"Posting a convolution-and-attention model to {client.base_url.join('/optimize')}", flush=True)
            report = optimize_over_http(client, bundle, model=("conv_attention.onnx", model))
        program = eaves.load(bundle)

    every_family = {rule.family for rule in eaves.rules()}
    contenders = {
        "plain XLA": eaves.optimize(model, skip_rules=sorted(every_family), verify=False).compile(),
        "ONNX Runtime": Session(model, optimized=True),
        "Eaves": program,
    }
    inputs = {"image": np.random.default_rng(1).standard_normal((1, 3, 128, 128), np.float32)}
    logits, expected = program(inputs)["logits"], Session(model)(inputs)["logits"]
    error = np.abs(logits - expected).max() / np.abs(expected).max()
    timings = time_alternately({name: partial(run, inputs) for name, run in contenders.items()}, runs=30)

    print(f"\nRules used: {', '.join(report['rules'])}")
    print(f"Verification: {report['verification']['status']}. Fallback: {report['fallback'] or 'none'}.")
    print(f"On a new image it picks class {logits.argmax()}, and is within {error:.1e} of ONNX Runtime.\n")
    for name, timing in timings.items():
        print(f"{name:>14} {timing.median * 1e3:7.2f} ms")
    print(f"\nMeasured speed-up over plain XLA: {timings['plain XLA'].median / timings['Eaves'].median:.2f}x")
    if report["verification"]["status"] != "passed" or report["fallback"] or not error < 1e-4:
        raise SystemExit("The result failed its check.")


if __name__ == "__main__":
    main()
