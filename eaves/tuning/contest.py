"""The last step of a measured effort: the result against the plain graph, on the clock."""

import time
from functools import partial

from eaves.artifacts import Artifact, OnnxArtifact
from eaves.report import Measurement
from eaves.timing import time_alternately
from eaves.verify.samples import Run, Sampler

_SECONDS = 12
_FEWEST_RUNS, _MOST_RUNS = 5, 101


def as_deployed(artifact: Artifact) -> Run:
    return artifact.open(optimized=True) if isinstance(artifact, OnnxArtifact) else artifact.open()


def contest(optimized: Artifact, plain: Artifact, sampler: Sampler, may_keep_plain: bool) -> Measurement:
    runs = {"optimized": as_deployed(optimized), "plain": as_deployed(plain)}
    sample = sampler.samples(runs["optimized"])[0]
    calls = {name: partial(run, sample.inputs) for name, run in runs.items()}
    time_alternately(calls, 1)  # Dynamic dims compile here.
    start = time.perf_counter()
    time_alternately(calls, 1)
    affordable = int(_SECONDS / (time.perf_counter() - start))
    timings = time_alternately(calls, min(max(affordable, _FEWEST_RUNS), _MOST_RUNS))
    kept_plain = may_keep_plain and timings["plain"].median < timings["optimized"].median
    return Measurement(
        plain=timings["plain"], optimized=timings["optimized"], kept_plain=kept_plain, shapes=sample.shapes
    )
