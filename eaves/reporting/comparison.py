"""Measuring the result against what its owner runs today: the original on its own runtime, at its fastest."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from eaves.frontends.source import CannotRunError
from eaves.optimizer import Optimizer
from eaves.report import Report, SpeedComparison
from eaves.serving.workloads import Workload, generation
from eaves.targets.base import Artifact
from eaves.timing import seconds_of, time_in_turns
from eaves.units import scaled
from eaves.verify.samples import Sample, Sampler, given_sizes, is_idle
from tensor_ir.binding import symbols_in
from tensor_ir.errors import EavesError

MOST_RUNS = 15
_SECONDS = 2.5
_STEPS = 12
_LONGEST_RUN = 10
_MOST_WEIGHT_BYTES = 2 << 30
"""Taking turns needs both models in memory at once, which verification avoids."""
_DOUBT = 0.05
_LEAST_MARGIN, _MARGIN_OF_ONE_RUN = 0.03, 0.2
"""Two sessions of one model differ by a few percent however often they run, and few runs show little of the noise."""


def with_comparison(report: Report, job: Optimizer, artifact: Artifact, sampler: Sampler) -> Report:
    """A failure to measure is only a note, as the result is no worse for it."""
    try:
        if not job.target.attached:
            raise CannotRunError("the device is not attached")
        if is_idle(job.graph, job.bindings):
            raise CannotRunError("the model has nothing to compute at these shapes")
        if report.weights.before_bytes > _MOST_WEIGHT_BYTES:
            raise CannotRunError("it would hold two copies of so large a model in memory: use `eaves bench`")
        with job.stages.timed("compare"):
            report = report.model_copy(update={"comparison": _measure(job, artifact, sampler, report)})
    except (CannotRunError, EavesError, MemoryError) as error:
        report = report.not_compared(str(error) or "memory ran out")
    return report.model_copy(update={"timings": report.timings | job.stages.seconds()})


def original_call(job: Optimizer, workload: Workload) -> tuple[Callable[[], object], float]:
    """A run of the original with its runtime's optimizations on, and the seconds that the first one took."""
    try:
        run = job.source.open(optimized=True)
        call = workload.by(lambda inputs: run({**inputs, **job.bindings.constants}))
        return call, seconds_of(call)
    except CannotRunError as error:
        raise CannotRunError(f"{job.source.runtime} cannot run the original model: {error}") from None


def _measure(job: Optimizer, artifact: Artifact, sampler: Sampler, report: Report) -> SpeedComparison:
    workload = Workload([_inputs(job, sampler, report)], "one call")
    if job.plan.carry:  # Whoever carries a cache does not pass it in and out.
        workload = generation(job.plan, sampler, given_sizes(job.graph, workload.calls[0]), _STEPS)
    original, first = original_call(job, workload)
    if first > _LONGEST_RUN:
        raise CannotRunError(f"one run of the original takes {scaled(first, 's')}: use `eaves bench`")
    ours = (
        workload.in_sessions(artifact.program.session) if workload.carry else workload.by(artifact.open(optimized=True))
    )
    times = time_in_turns({"original": original, "optimized": ours}, MOST_RUNS, _SECONDS)
    sample, steps = Sample(workload.calls[0], {}), len(workload.calls) * bool(workload.carry)
    return comparison_of(job, report, sample, times["original"], times["optimized"], steps)


def _inputs(job: Optimizer, sampler: Sampler, report: Report) -> Mapping[str, Any]:
    """Some on which a run is known to end."""
    if sampler.accepted is None:
        if job.options.verify:
            raise CannotRunError(report.verification.reason or "the original model did not run")
        try:
            loops = any(node.op.regions for node in job.graph.all_nodes())
            run = job.source.open(time_limit=_SECONDS if loops else None)
            return sampler.first(lambda inputs: run({**inputs, **job.bindings.constants})).inputs
        except CannotRunError as error:
            raise CannotRunError(f"{job.source.runtime} cannot run the original model: {error}") from None
    return sampler.accepted


def comparison_of(
    job: Optimizer,
    report: Report,
    sample: Sample,
    original: Sequence[float],
    optimized: Sequence[float],
    steps: int = 0,
) -> SpeedComparison:
    """From the seconds of each round."""
    theirs, ours, runs = statistics.median(original), statistics.median(optimized), len(original)
    ratios, outliers = sorted(a / b for a, b in zip(original, optimized, strict=True)), _outliers(runs)
    speedup, margin = theirs / ours, 1 + max(_LEAST_MARGIN, _MARGIN_OF_ONE_RUN / runs)
    return SpeedComparison(
        against=job.source.runtime + " on the CPU" * bool(report.compilation.device),
        original_seconds=theirs,
        optimized_seconds=ours,
        speedup=speedup,
        low=min(ratios[outliers], speedup / margin),
        high=max(ratios[-1 - outliers], speedup * margin),
        runs=runs,
        shapes=sample.shapes,
        steps=steps,
        generated_sizes=bool(symbols_in(tuple(job.graph.input_types.values())) - job.sizes.keys()),
    )


def _outliers(count: int) -> int:
    """How many values may go from each end, so that the rest still bracket the true median: the sign test."""
    dropped, tail = 0, 1
    while 2 * (tail := tail + math.comb(count, dropped + 1)) / 2**count <= _DOUBT:
        dropped += 1
    return dropped
