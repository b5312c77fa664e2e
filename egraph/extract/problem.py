"""The extraction problem, its answer, and the walk that turns choices into a program."""

import math
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from egraph.extract.graphs import post_order


@dataclass(frozen=True)
class ExtractionProblem:
    """An e-graph with a cost on each node. Classes are numbered from 0, and a class may have no node."""

    owners: Sequence[int]  # per node: its class
    children: Sequence[tuple[int, ...]]  # per node: the classes that it needs
    costs: Sequence[float]  # per node: finite and not negative
    roots: tuple[int, ...]

    def cost_of(self, choices: Mapping[int, int]) -> float:
        return math.fsum(self.costs[node] for node in choices.values())


@dataclass(frozen=True)
class Extraction:
    choices: dict[int, int]  # class -> node, only the classes that the roots reach, children before parents
    cost: float
    stop_reason: str  # "optimal", "converged", "budget" or "clock"


def reached(problem: ExtractionProblem, choices: Mapping[int, int], roots: Iterable[int]) -> dict[int, int]:
    """The part of the acyclic `choices` that `roots` need, children before parents."""
    return {eclass: choices[eclass] for eclass in post_order(roots, lambda eclass: problem.children[choices[eclass]])}


class Budget:
    """A unit is about a microsecond of one core. The clock only stops a search that is far slower than that."""

    def __init__(self, work: float) -> None:
        self.work = work
        self._deadline = time.monotonic() + 300 + work * 3e-5

    def spend(self, work: float) -> None:
        self.work -= work

    @property
    def seconds(self) -> float:
        return max(0.0, self._deadline - time.monotonic())

    @property
    def stop_reason(self) -> str | None:
        if not self.seconds:
            return "clock"
        return "budget" if self.work <= 0 else None
