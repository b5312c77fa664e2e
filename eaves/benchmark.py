"""Timing an optimized model beside the original."""

from collections.abc import Callable
from functools import partial
from typing import Any

from eaves.frontends.opening import Model
from eaves.frontends.source import CannotRunError, Run
from eaves.options import Options
from eaves.pipeline import Job
from eaves.report import Record, Report, Timing
from eaves.reporting.comparison import comparison_of, original_call
from eaves.stages import Progress
from eaves.timing import time_in_turns, timing_of
from tensor_ir.binding import symbols_in
from tensor_ir.errors import InvalidOptionError, UnsupportedModelError


class Benchmark(Record):
    timings: dict[str, Timing]
    """`onnxruntime`, `xla` or `pytorch` is the original with all of that runtime's optimizations on,
    `plain_xla` a node-for-node translation (not on target `onnx`), and `eaves` the result."""
    speedups: dict[str, float]
    """The result's speed over each of the others, by their medians."""
    shapes: dict[str, list[int]]
    """Of the inputs that were timed."""
    notes: list[str]
    report: Report


def bench(
    model: Model, target: str = "cpu", *, runs: int = 15, progress: Progress | None = None, **options: Any
) -> Benchmark:
    """Optimize a model as `optimize` does, then time the original and the result on the same inputs."""
    if runs < 1:
        raise InvalidOptionError(f"runs must be at least 1, not {runs}")
    checked = Options.model_validate({"target": target, **options})
    job = Job(model, checked.model_copy(update={"compare": False}), progress)  # The report gets the times below.
    if not job.target.attached:
        raise InvalidOptionError(f"target {target!r} cannot be timed, since no such device is attached")
    result = job.run()
    if progress is not None:
        progress("bench")
    contenders: dict[str, Run] = {}
    notes, report = [], result.report
    try:
        ours = result.artifact.open(optimized=True)
        if job.target.plain_contender:
            contenders[job.target.plain_contender] = job.build(job.search([])).open(optimized=True)
        sample = job.verifier.sampler.first(ours)
    except CannotRunError as error:
        raise UnsupportedModelError(f"the model cannot be timed, since it does not run here: {error}") from None
    contenders["eaves"] = ours
    calls: dict[str, Callable[[], object]] = {name: partial(run, sample.inputs) for name, run in contenders.items()}
    try:
        calls = {job.source.contender: original_call(job, sample.inputs)[0], **calls}
    except CannotRunError as error:
        notes.append(str(error))
        report = report.not_compared(str(error)) if checked.compare else report
    if symbols_in(tuple(job.graph.input_types.values())) and not job.options.sample_inputs:
        notes.append("Dynamic dims were timed at small generated sizes: pass sample_inputs for real ones")
    times = time_in_turns(calls, runs)
    if checked.compare and job.source.contender in times:
        comparison = comparison_of(job, report, sample, times[job.source.contender], times["eaves"])
        report = report.model_copy(update={"comparison": comparison})
    timings = {name: timing_of(seconds) for name, seconds in times.items()}
    speedups = {name: timing.median / timings["eaves"].median for name, timing in timings.items() if name != "eaves"}
    return Benchmark(timings=timings, speedups=speedups, shapes=sample.shapes, notes=notes, report=report)
