"""Eaves beside plain XLA and ONNX Runtime, taking turns in one process.

Usage: python benchmarks/speed.py ZOO [NAME...] [--runs N] [--families]

ZOO is a folder that make_zoo.py or make_extras.py filled. With --families the table instead shows how much slower
each model gets when one rule family is switched off.
"""

import argparse
import statistics
from collections.abc import Iterable, Sequence
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np

import eaves
from eaves.timing import time_alternately


def row(cells: Iterable[object]) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(*cells: str) -> None:
    row(cells)
    row(["---", *["---:"] * (len(cells) - 1)])


def inputs_of(model: Path) -> dict[str, np.ndarray]:
    return dict(np.load(model.with_suffix(".inputs.npz")))


def against_peers(models: Sequence[Path], runs: int) -> None:
    times = ("Plain XLA, ms", "ONNX Runtime, ms", "Eaves, ms")
    header("Model", *times, "Over plain XLA", "Over ONNX Runtime", "Predicted, ms", "Error", "Search, s")
    speedups = []
    for model in models:
        result = eaves.bench(model, sample_inputs=inputs_of(model), runs=runs)
        report = result.report
        if report.fallback or report.verification.status != "passed":
            raise SystemExit(f"{model.stem}: {report.fallback or report.warnings}")
        speedups.append((result.speedups["plain_xla"], result.speedups["onnxruntime"]))
        row(
            [
                model.stem,
                *(f"{1e3 * result.timings[name].median:.1f}" for name in ("plain_xla", "onnxruntime", "eaves")),
                *(f"{ratio:.2f}" for ratio in speedups[-1]),
                f"{1e3 * report.after.predicted_seconds:.1f}",
                f"{report.verification.max_error:.0e}",
                f"{report.timings['read'] + report.timings['search']:.1f}",
            ]
        )
    means = (f"**{statistics.geometric_mean(column):.2f}**" for column in zip(*speedups, strict=True))
    row(["Geometric mean", "", "", "", *means, "", "", ""])


def by_family(models: Sequence[Path], runs: int) -> None:
    families = sorted({rule.family for rule in eaves.rules()} - {"portable"})
    header("Model", *(f"No {family}" for family in families))
    for model in models:
        inputs = inputs_of(model)
        skips = {"all": [], **{family: [family] for family in families}}
        results = {
            name: eaves.optimize(model, sample_inputs=inputs, skip_rules=skip, verify=False)
            for name, skip in skips.items()
        }
        timings = time_alternately({name: partial(each.compile(), inputs) for name, each in results.items()}, runs)
        row([model.stem, *(f"{timings[family].median / timings['all'].median:.2f}" for family in families)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("zoo", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--runs", type=int, default=15)
    parser.add_argument("--families", action="store_true")
    arguments = parser.parse_args()
    models = [arguments.zoo / f"{name}.onnx" for name in arguments.names] or sorted(arguments.zoo.glob("*.onnx"))
    if not models:
        parser.error(f"no models in {arguments.zoo}: make_zoo.py builds them")
    print(", ".join(f"{package} {version(package)}" for package in ("jax", "egglog", "onnxruntime")), end="\n\n")
    (by_family if arguments.families else against_peers)(models, arguments.runs)


if __name__ == "__main__":
    main()
