"""The cheapest ways from one class of a group to others."""

import heapq
from collections import defaultdict
from collections.abc import Iterable

from egraph.extract.groups import GroupStep

Route = tuple[float, tuple[GroupStep, ...]]


class Routes(dict[int, dict[int, Route]]):
    """`routes[target][origin]` is the cheapest chain of conversions, found when first asked for."""

    def __init__(self, conversions: Iterable[GroupStep]) -> None:
        self._into: dict[int, list[GroupStep]] = defaultdict(list)
        for step in conversions:
            self._into[step.makes].append(step)

    def __missing__(self, target: int) -> dict[int, Route]:
        routes = self[target] = {}
        queue: list[tuple[float, int, tuple[GroupStep, ...]]] = [(0.0, target, ())]
        while queue:
            cost, eclass, steps = heapq.heappop(queue)
            if eclass not in routes:
                routes[eclass] = cost, steps
                for step in self._into[eclass]:
                    (origin,) = step.needs
                    if origin not in routes:
                        heapq.heappush(queue, (cost + step.cost, origin, (step, *steps)))
        return routes

    def tree(self, origin: int, targets: frozenset[int]) -> Route:
        """Conversions that make all `targets`: the nearest first, each from whatever is made by then."""
        if len(targets) == 1:
            return self[min(targets)][origin]
        made: dict[int, GroupStep | None] = {origin: None}
        while missing := targets.difference(made):
            _, route = min(self[target][eclass] for target in missing for eclass in made)
            for step in route:
                made.setdefault(step.makes, step)
        steps = tuple(step for step in made.values() if step)
        return sum(step.cost for step in steps), steps
