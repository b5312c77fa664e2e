"""Peak memory of optimizing, verifying, compiling and saving each model, against 1.5 GB plus four times its file.

python benchmarks/memory.py ZOO_FOLDER [NAME ...] [--target onnx] [--no-verify]
"""

import argparse
import resource
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np

import eaves

ALLOWANCE = 1.5e9
RSS_UNIT = 1 if sys.platform == "darwin" else 1024


def peak_bytes(model: Path, target: str, verify: bool) -> tuple[int, str]:
    samples = model.with_suffix(".inputs.npz")
    result = eaves.optimize(
        model, target, verify=verify, compare=False, sample_inputs=np.load(samples) if samples.exists() else {}
    )
    with tempfile.TemporaryDirectory() as folder:
        result.save(Path(folder, "out.onnx" if target == "onnx" else "out.eaves"))
    status = "fallback" if result.report.fallback else result.report.verification.status
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * RSS_UNIT, status


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--no-verify", dest="verify", action="store_false")
    options = parser.parse_args()
    models = [options.folder / f"{name}.onnx" for name in options.names] or sorted(options.folder.glob("*.onnx"))
    print("| Model | File, MB | Peak, MB | Limit, MB | Verification |\n|---|---|---|---|---|")
    within = True
    # A fresh process for each model, since a peak never comes down.
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for model in models:
            size = sum(path.stat().st_size for path in model.parent.glob(f"{model.name}*"))
            peak, status = pool.submit(peak_bytes, model, options.target, options.verify).result()
            limit = ALLOWANCE + 4 * size
            within &= peak <= limit
            print(f"| {model.stem} | {size / 1e6:.0f} | {peak / 1e6:.0f} | {limit / 1e6:.0f} | {status} |", flush=True)
    return 0 if within else 1


if __name__ == "__main__":
    sys.exit(main())
