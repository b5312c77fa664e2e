"""Timing contenders fairly in one process."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from time import perf_counter

from eaves.report import Timing

Contenders = Mapping[str, Callable[[], object]]
"""A call must return with its work done."""

_LONG_CALL = 1 / 50
"""The share of a budget from which a call is too long to be repeated only to warm the caches."""


def time_alternately(contenders: Contenders, runs: int) -> dict[str, Timing]:
    return {name: timing_of(seconds) for name, seconds in time_in_turns(contenders, runs).items()}


def time_in_turns(
    contenders: Contenders, most: int, budget: float = math.inf, fewest: int = 1
) -> dict[str, list[float]]:
    """The seconds of each call, in as many rounds as fit the budget. So the machine's noise falls on all alike.

    An untimed call comes before each timed one, since the contender before has left the caches cold.
    """
    times: dict[str, list[float]] = {name: [] for name in contenders}
    start = perf_counter()
    for rounds in range(1, most + 1):
        for name, call in contenders.items():
            if rounds == 1 or times[name][-1] < budget * _LONG_CALL:
                call()
            times[name].append(seconds_of(call))
        if rounds >= fewest and perf_counter() - start + sum(each[-1] for each in times.values()) > budget:
            break
    return times


def seconds_of(call: Callable[[], object]) -> float:
    start = perf_counter()
    call()
    return perf_counter() - start


def timing_of(seconds: Sequence[float]) -> Timing:
    low, median, high = statistics.quantiles(seconds, method="inclusive") if len(seconds) > 1 else [*seconds] * 3
    return Timing(median=median, low=low, high=high, runs=len(seconds))
