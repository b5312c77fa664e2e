"""Dynamic programming over groups, whose state is the set of classes still needed."""

import heapq
from collections import Counter, defaultdict
from typing import Any

from egraph.extract.conversions import Routes
from egraph.extract.groups import Group, Step, group_labels, ordered_groups
from egraph.extract.greedy import critical_paths, greedy
from egraph.extract.problem import Problem

Needs = frozenset[int]
Trace = tuple[Any, ...]  # steps and further traces
Plans = dict[Needs, tuple[float, Trace]]  # per set of classes left to others: the least cost found, and how

MAX_FRONTIER = 12
CHEAP = 3e-3
MANY = 4


def search_frontiers(problem: Problem, width: int) -> dict[int, int]:
    if not problem.roots:
        return {}
    label = group_labels(problem)
    groups = ordered_groups(amortize(problem, label), label)
    search = _Search(groups, width)
    for index, region in enumerate(_regions(groups, search.group_of)):
        search.summarize(index, region)
    (plans,) = search.summaries[-1].values()
    choices: dict[int, int] = {}
    stack = [plans[frozenset()][1]]
    while stack:
        trace = stack.pop()
        if isinstance(trace, Step):
            choices.update((problem.owners[node], node) for node in trace.nodes)
        else:
            stack.extend(trace)
    return greedy(problem, choices)


def amortize(problem: Problem, label: dict[int, int]) -> Problem:
    """Let nodes pay a share of a cheap class that many use, such as a scalar or a mask, instead of needing it."""
    users: dict[int, set[int]] = defaultdict(set)
    for eclass, needs in zip(problem.owners, problem.children, strict=True):
        for child in needs:
            users[label[child]].add(label[eclass])
    paths = critical_paths(problem)
    cheap = CHEAP * max(paths[root] for root in problem.roots)
    dear = {label[eclass] for eclass, path in paths.items() if path > cheap}
    shares = {
        eclass: path / len(users[label[eclass]])
        for eclass, path in paths.items()
        if label[eclass] not in dear and len(users[label[eclass]]) > MANY
    }
    children, costs = list(problem.children), list(problem.costs)
    for node, needs in enumerate(children):
        if shared := [child for child in needs if child in shares and label[child] != label[problem.owners[node]]]:
            children[node] = tuple(child for child in needs if child not in shared)
            costs[node] += sum(shares[child] for child in shared)
    return Problem(problem.owners, children, costs, problem.roots)


def _regions(groups: list[Group], group_of: list[int]) -> list[Needs]:
    """Per group: the classes that nothing outside it can need, and that no group further down has claimed."""
    inputs = [{group_of[eclass] for step in group.sources for eclass in step.needs} for group in groups]
    users = Counter(needed for needs in inputs for needed in needs)
    frontiers: list[Counter[int]] = []  # per group: the groups that its region uses, and from how many places
    regions: list[Needs] = []
    for index, needs in enumerate(inputs):
        limit = len(groups) if index == len(groups) - 1 else MAX_FRONTIER
        frontier = Counter(needs)
        private = sorted(-needed for needed in needs if users[needed] == 1)
        claimed: list[int] = []
        while private and len(frontier) <= limit:
            claimed.append(-heapq.heappop(private))
            del frontier[claimed[-1]]
            frontier.update(frontiers[claimed[-1]])
            for needed in frontiers[claimed[-1]]:
                if frontier[needed] == users[needed]:
                    heapq.heappush(private, -needed)
        if len(frontier) > limit:
            frontier, claimed = Counter(needs), []
        frontiers.append(frontier)
        regions.append(frozenset(eclass for inner in claimed for eclass in groups[inner].classes))
    return regions


class _Search:
    def __init__(self, groups: list[Group], width: int) -> None:
        self.groups = groups
        self.width = width
        self.group_of = [index for index, group in enumerate(groups) for _ in group.classes]
        self.routes = Routes(step for group in groups for step in group.conversions)
        self.summaries: list[dict[int, Plans]] = []  # per group and class: plans that compute it without converting
        self._plans: dict[Needs, Plans] = {}
        self._values: dict[Needs, float] = {frozenset(): 0.0}

    def summarize(self, index: int, region: Needs) -> None:
        by_class: dict[int, Plans] = defaultdict(dict)
        for step in self.groups[index].sources:
            by_class[step.makes][step.needs] = step.cost, step
        self.summaries.append({eclass: self._resolve(plans, region) for eclass, plans in by_class.items()})

    def _resolve(self, plans: Plans, region: Needs) -> Plans:
        """Extend `plans`, latest group first, until they need nothing in `region`."""
        group_of = self.group_of
        waiting: dict[int, Plans] = defaultdict(dict)

        def stage(needs: Needs) -> Plans:
            inside = needs & region
            return waiting[group_of[max(inside)] if inside else -1]

        for needs, plan in plans.items():
            stage(needs)[needs] = plan
        while (index := max(waiting)) >= 0:
            classes = self.groups[index].classes
            for needs, (cost, trace) in self._prune(waiting.pop(index)).items():
                rest = needs - classes
                for more, (extra, how) in self._plans_for(needs & classes).items():
                    after = rest | more
                    rivals = stage(after)
                    if after not in rivals or cost + extra < rivals[after][0]:
                        rivals[after] = cost + extra, (trace, how)
        done = self._prune(waiting[-1])
        for needs in done:
            self._value(needs)
        return done

    def _plans_for(self, wanted: Needs) -> Plans:
        """Ways to make some classes of one group, the most promising first."""
        if wanted not in self._plans:
            merged: Plans = {}
            for origin, plans in self.summaries[self.group_of[min(wanted)]].items():
                extra, steps = self.routes.tree(origin, wanted)
                for needs, (cost, trace) in plans.items():
                    if needs not in merged or cost + extra < merged[needs][0]:
                        merged[needs] = cost + extra, (trace, steps)
            self._plans[wanted] = self._prune(merged)
        return self._plans[wanted]

    def _value(self, needs: Needs) -> float:
        """The cost of finishing by always taking the most promising plan. Such runs soon meet, so they are short."""
        trail: list[tuple[Needs, float]] = []
        while needs not in self._values:
            classes = self.groups[self.group_of[max(needs)]].classes
            more, (cost, _) = next(iter(self._plans_for(needs & classes).items()))
            trail.append((needs, cost))
            needs = needs - classes | more
        value = self._values[needs]
        for needs, cost in reversed(trail):
            value = self._values[needs] = value + cost
        return value

    def _prune(self, plans: Plans) -> Plans:
        if len(plans) == 1:
            return plans
        group_of = self.group_of
        ranked = sorted(plans, key=lambda needs: plans[needs][0] + self._value(needs))
        kinds: dict[Needs, list[Needs]] = defaultdict(list)
        scored = []
        best = ranked[0]
        for place, needs in enumerate(ranked):
            alike = kinds[frozenset([group_of[eclass] for eclass in needs])]
            cost = plans[needs][0]
            if place and any(self._covers(other, needs, cost - plans[other][0]) for other in (best, *alike[:4])):
                continue
            scored.append((min(len(scored), 4 * len(alike) + 2), place, needs))
            alike.append(needs)
        scored.sort()
        return {needs: plans[needs] for _, _, needs in scored[: self.width]}

    def _covers(self, needs: Needs, rival: Needs, margin: float) -> bool:
        """Whether converting what `rival` needs into `needs` costs at most `margin`."""
        if margin < 0:
            return False
        for eclass in needs - rival:
            routes = self.routes[eclass]
            margin -= min([routes[other][0] for other in rival if other in routes], default=1e99)
            if margin < 0:
                return False
        return True
