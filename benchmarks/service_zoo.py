"""Post each zoo model to a running service, download its bundle, and compare that with ONNX Runtime.

Usage, from the repository's root: python -m benchmarks.service_zoo ZOO [NAME...]
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np

import eaves
from eaves.frontends.onnx_runtime import Session
from examples.client import running_service

TOLERANCE = 1e-4


def check(client: eaves.Client, model: Path, scratch: Path) -> bool:
    inputs, bundle = dict(np.load(model.with_suffix(".inputs.npz"))), scratch / "model.eaves"
    start = time.perf_counter()
    report = client.optimize(model, bundle, sample_inputs=inputs, compare=False).report
    seconds = time.perf_counter() - start

    expected = Session(str(model))(inputs)
    actual = eaves.load(bundle, trust=True)(inputs)
    error = np.max([np.abs(actual[name] - want).max() / np.abs(want).max() for name, want in expected.items()])
    status, fallback = report["verification"]["status"], report["fallback"]
    print(f"| {model.stem} | {status} | {fallback or 'none'} | {error:.1e} | {seconds:.0f} |", flush=True)
    return status == "passed" and fallback is None and bool(error <= TOLERANCE)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("zoo", type=Path, metavar="ZOO", help="the folder that make_zoo.py wrote")
    parser.add_argument("names", nargs="*", metavar="NAME", help="the models to post (default: all)")
    arguments = parser.parse_args()
    models = [arguments.zoo / f"{name}.onnx" for name in arguments.names] or sorted(arguments.zoo.glob("*.onnx"))
    if not models:
        parser.error(f"{arguments.zoo} holds no .onnx file")

    print("| Model | Verification | Fallback | Error of the download | Seconds, upload to download |")
    print("|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch, running_service(Path(scratch)) as (url, _):
        results = [check(eaves.Client(url), model, Path(scratch)) for model in models]
    print(f"{results.count(True)} passed, {results.count(False)} failed")
    return 0 if all(results) else 1


if __name__ == "__main__":
    raise SystemExit(main())
