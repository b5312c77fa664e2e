"""Timing contenders fairly in one process."""

import statistics
import time
from collections.abc import Callable, Mapping

from eaves.report import Timing


def time_alternately(contenders: Mapping[str, Callable[[], object]], runs: int) -> dict[str, Timing]:
    """Interleave the calls, so that the machine's noise falls on all alike. A call must return with its work done.

    An untimed call comes before each timed one, since the contender before has left the caches cold.
    """
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(runs):
        for name, call in contenders.items():
            call()
            start = time.perf_counter()
            call()
            times[name].append(time.perf_counter() - start)
    return {name: _summary(seconds) for name, seconds in times.items()}


def _summary(seconds: list[float]) -> Timing:
    low, median, high = statistics.quantiles(seconds, method="inclusive") if len(seconds) > 1 else seconds * 3
    return Timing(median=median, low=low, high=high, runs=len(seconds))
