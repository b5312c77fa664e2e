"""Fitting this processor's profile."""

import random
import statistics
import time
from collections.abc import Sequence
from os import PathLike
from pathlib import Path

import numpy as np
import tomli_w

from eaves.files import refusing_unwritable, replacing
from eaves.report import Record
from eaves.stages import Progress
from eaves.tuning.fit import TimedGraph, fit, log_errors
from eaves.tuning.kernel_probes import KERNEL_PROBES, repeated
from eaves.tuning.probes import PROBES, Probe, as_graph, reference
from eaves.tuning.stopwatch import Stopwatch
from eaves.tuning.store import device_key, profile_path
from egraph.cost.profile import Profile, load_profile
from lowering.kernels.ffi import kernels_are_loaded

_SECONDS_FOR_PROBES = 80
"""A slow device is fitted to the probes that it got through, so that the whole stays under two minutes."""


class Calibration(Record):
    path: str
    kernels: int
    """How many were timed."""
    builtin_error: float
    """The built-in profile's median error on them, as a share of the measured time."""
    fitted_error: float


def calibrate(output: str | PathLike[str] | None = None, *, progress: Progress | None = None) -> Calibration:
    """Time short kernels on this processor, and store the profile that fits them. Keep the machine quiet meanwhile.

    From then on target `cpu` uses it on this device with this JAX. Given `output`, it goes only to that file.
    """
    path = Path(output or profile_path())
    with refusing_unwritable(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            probes = (*PROBES, *(KERNEL_PROBES if kernels_are_loaded() else ()))
            samples = [sample for forms in measure(probes, _SECONDS_FOR_PROBES, progress) for sample in forms.values()]
            if progress:
                progress("fit")
            builtin = load_profile("cpu")
            fitted = fit(builtin, samples)
            tomli_w.dump(fitted.model_dump() | {"name": "calibrated", "description": device_key()}, file)
    errors = _median_error(builtin, samples), _median_error(fitted, samples)
    return Calibration(path=str(path), kernels=len(samples), builtin_error=errors[0], fitted_error=errors[1])


def measure(probes: Sequence[Probe], seconds: float, progress: Progress | None = None) -> list[dict[str, TimedGraph]]:
    """The times of each probe's forms, until the time is up."""
    deadline, stopwatch = time.monotonic() + seconds, Stopwatch(as_graph(reference()))
    timed: list[dict[str, TimedGraph]] = []
    # Shuffled, so that those which a slow device gets through are of all kinds.
    for probe in random.Random(0).sample(probes, len(probes)):
        if timed and time.monotonic() > deadline:
            break
        if progress:
            progress(f"probe {len(timed) + 1} of {len(probes)}")
        graphs = {name: as_graph(form) for name, form in probe().items()}
        chains, counts = zip(*map(repeated, graphs.values()), strict=True)
        times = (seconds / count for seconds, count in zip(stopwatch.relative_times(chains), counts, strict=True))
        timed.append({name: TimedGraph(graph, each) for (name, graph), each in zip(graphs.items(), times, strict=True)})
    unit = stopwatch.unit_seconds
    return [{name: TimedGraph(each.graph, each.seconds * unit) for name, each in forms.items()} for forms in timed]


def _median_error(profile: Profile, samples: Sequence[TimedGraph]) -> float:
    return float(statistics.median(abs(np.expm1(log_errors(profile, samples)))))
