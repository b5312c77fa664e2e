"""A first acyclic choice for every class that has one."""

import heapq
from collections import defaultdict
from collections.abc import Mapping

from egraph.extract.problem import ExtractionProblem


def greedy(problem: ExtractionProblem, preferred: Mapping[int, int]) -> dict[int, int]:
    """Choose a node for each class that can be built, children before parents.

    A class keeps its `preferred` node unless a gap or a cycle stands in the way. Others take the node with the
    cheapest critical path: unlike the cost of a tree, that does not explode when values are shared.
    """
    owners, costs = problem.owners, problem.costs
    users: dict[int, list[int]] = defaultdict(list)
    missing = [len(children) for children in problem.children]
    for node, children in enumerate(problem.children):
        for child in children:
            users[child].append(node)

    def entry(node: int, path: float) -> tuple[bool, float, int]:
        return preferred.get(owners[node], node) != node, path + costs[node], node

    ready = sorted(entry(node, 0.0) for node, count in enumerate(missing) if not count)
    paths: dict[int, float] = {}
    choices: dict[int, int] = {}
    while ready:
        _, path, node = heapq.heappop(ready)
        eclass = owners[node]
        if eclass in choices:
            continue
        choices[eclass], paths[eclass] = node, path
        for user in users[eclass]:
            missing[user] -= 1
            if not missing[user] and owners[user] not in choices:
                heapq.heappush(ready, entry(user, max(paths[child] for child in problem.children[user])))
    return choices


def critical_paths(problem: ExtractionProblem) -> dict[int, float]:
    """Per class that can be built: the least cost of the costliest path down to a leaf, a lower bound on its cost."""
    paths: dict[int, float] = {}
    for eclass, node in greedy(problem, {}).items():
        paths[eclass] = problem.costs[node] + max((paths[child] for child in problem.children[node]), default=0.0)
    return paths
