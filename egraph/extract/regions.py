"""Two ways to keep the state of the search small: private regions, and shared values that are paid in shares."""

import heapq
from collections import Counter, defaultdict

from egraph.extract.greedy import critical_paths
from egraph.extract.groups import Group
from egraph.extract.problem import ExtractionProblem

MAX_REGION_INPUTS = 8
MIN_SHARERS = 5
MAX_SHARED_COST = 3e-3  # of the critical path of the whole graph


def private_regions(groups: list[Group], group_of: list[int]) -> list[frozenset[int]]:
    """Per group: the classes that are needed only through it, and that no earlier group has claimed.

    A region with many inputs would have too many ways to use them, so it is left to a later group. The last group
    claims all that remains.
    """
    inputs = [{group_of[eclass] for step in group.sources for eclass in step.needs} for group in groups]
    users = Counter(needed for needs in inputs for needed in needs)
    frontiers: list[Counter[int]] = []  # per group: the inputs of its region, and how many of their users it holds
    regions: list[frozenset[int]] = []
    for index, needs in enumerate(inputs):
        limit = MAX_REGION_INPUTS if index < len(groups) - 1 else len(groups)
        frontier = Counter(needs)
        private = sorted(-needed for needed in needs if users[needed] == 1)
        claimed: list[int] = []
        while private and len(frontier) <= limit:
            inner = -heapq.heappop(private)
            claimed.append(inner)
            del frontier[inner]
            for needed, count in frontiers[inner].items():
                frontier[needed] += count
                if frontier[needed] == users[needed]:
                    heapq.heappush(private, -needed)
        if len(frontier) > limit:
            frontier, claimed = Counter(needs), []
        frontiers.append(frontier)
        regions.append(frozenset(eclass for inner in claimed for eclass in groups[inner].classes))
    return regions


def amortize(problem: ExtractionProblem, label: dict[int, int]) -> ExtractionProblem:
    """Let nodes pay a share of a cheap class that many groups use, such as a scalar or a mask, and not need it."""
    users: dict[int, set[int]] = defaultdict(set)
    for eclass, needs in zip(problem.owners, problem.children, strict=True):
        for child in needs:
            if label[child] != label[eclass]:
                users[label[child]].add(label[eclass])
    paths = critical_paths(problem)
    limit = MAX_SHARED_COST * max(paths[root] for root in problem.roots)
    expensive = {label[eclass] for eclass, path in paths.items() if path > limit}
    shares = {
        eclass: path / len(users[label[eclass]])
        for eclass, path in paths.items()
        if label[eclass] not in expensive and len(users[label[eclass]]) >= MIN_SHARERS
    }
    children, costs = list(problem.children), list(problem.costs)
    for node, needs in enumerate(children):
        if shared := [child for child in needs if child in shares and label[child] != label[problem.owners[node]]]:
            children[node] = tuple(child for child in needs if child not in shared)
            costs[node] += sum(shares[child] for child in shared)
    return ExtractionProblem(problem.owners, children, costs, problem.roots)
