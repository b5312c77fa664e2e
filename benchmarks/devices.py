"""The zoo on a GPU or a TPU, beside a node-for-node translation under jax.jit.

Usage: python benchmarks/devices.py ZOO TARGET [NAME...] [--runs N] [--precision P] [--compile-only]

With the device attached, each result is verified there, and both are timed with their inputs on the device.
--compile-only needs no device: it compiles ahead of time, and for a TPU compares XLA's estimated cycles.
"""

import argparse
import statistics
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax
from speed import inputs_of
from tables import header, row

import eaves
from eaves.targets.xla.device import find_device
from eaves.timing import time_alternately
from lowering.runtime.buffers import to_device


def plain(model: Path, options: dict[str, Any]) -> eaves.Result:
    families = {rule.family for rule in eaves.rules()}
    return eaves.optimize(
        model, sample_inputs=inputs_of(model), compare=False, verify=False, skip_rules=list(families), **options
    )


def call_on_device(result: eaves.Result, model: Path) -> Callable[[], object]:
    program = result.compile()
    inputs = {name: to_device(array, program.settings.platform) for name, array in inputs_of(model).items()}
    return lambda: jax.block_until_ready(program.on_device(inputs))


def measure(models: Sequence[Path], options: dict[str, Any], runs: int) -> None:
    header("Model", "Device", "Plain jax.jit, ms", "Eaves, ms", "Speed-up", "Predicted, ms", "Error")
    speedups = []
    for model in models:
        result = eaves.optimize(model, sample_inputs=inputs_of(model), compare=False, **options)
        report = result.report
        if report.fallback or report.verification.status != "passed":
            raise SystemExit(f"{model.stem}: {report.fallback or report.warnings}")
        calls = {"plain": call_on_device(plain(model, options), model), "eaves": call_on_device(result, model)}
        before, after = (1e3 * timing.median for timing in time_alternately(calls, runs).values())
        speedups.append(before / after)
        figures = (f"{figure:.3f}" for figure in (before, after, speedups[-1], 1e3 * report.after.predicted_seconds))
        row([model.stem, report.compilation.device_kind, *figures, f"{report.verification.max_error:.0e}"])
    row(["Geometric mean", "", "", "", f"**{statistics.geometric_mean(speedups):.3f}**", "", ""])


def compile_only(models: Sequence[Path], options: dict[str, Any]) -> None:
    header("Model", "Device", "Memory, MB", "Plain, estimated cycles", "Eaves, estimated cycles", "Ratio")
    for model in models:
        built = eaves.optimize(
            model, sample_inputs=inputs_of(model), compare=False, verify=False, **options
        ).report.compilation
        if built.status != "compiled":
            raise SystemExit(f"{model.stem} was not compiled, since {built.reason}")
        cycles = ["", "", ""]
        if after := built.estimated_cycles:
            before = plain(model, options).report.compilation.estimated_cycles
            cycles = [f"{before:,}", f"{after:,}", f"{after / before:.3f}"]
        row([model.stem, built.device_kind, f"{built.memory_bytes / 1e6:.0f}", *cycles])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("zoo", type=Path)
    parser.add_argument("target", choices=[target.name for target in eaves.targets() if target.name != "onnx"])
    parser.add_argument("names", nargs="*")
    parser.add_argument("--runs", type=int, default=100)
    parser.add_argument("--precision", default="float32")
    parser.add_argument("--compile-only", action="store_true")
    arguments = parser.parse_args()
    models = [arguments.zoo / f"{name}.onnx" for name in arguments.names] or sorted(arguments.zoo.glob("*.onnx"))
    if not models:
        parser.error(f"no models in {arguments.zoo}: make_zoo.py builds them")
    options = {"target": arguments.target, "precision": arguments.precision}
    device = find_device(eaves.Options(**options))
    if device and not device.attached and not arguments.compile_only:
        parser.error(f"no {arguments.target} is attached, so nothing can be timed: --compile-only needs none")
    print(f"jax {version('jax')}, {arguments.precision}", end="\n\n")
    if arguments.compile_only:
        compile_only(models, options)
    else:
        measure(models, options, arguments.runs)


if __name__ == "__main__":
    main()
