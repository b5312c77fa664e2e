"""Shrink a problem without changing its optimum."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from egraph.extract.problem import ExtractionProblem, reached


@dataclass(frozen=True)
class Simplified:
    problem: ExtractionProblem  # the same class numbers, fewer nodes, and no repeated child
    originals: list[int]  # per node: its number in the original problem
    free: dict[int, int]  # classes that cost nothing and were left out, with their original nodes
    choices: dict[int, int]  # the given choices, carried over

    def start(self) -> dict[int, int]:
        return reached(self.problem, self.choices, self.problem.roots)

    def restore(self, choices: Mapping[int, int]) -> dict[int, int]:
        return self.free | {eclass: self.originals[node] for eclass, node in choices.items()}


def simplify(problem: ExtractionProblem, buildable: Mapping[int, int]) -> Simplified:
    """Drop free classes, and nodes that are unreachable, cannot be built, need their own class or have a better twin.

    `buildable` holds an acyclic choice for each class that has one.
    """
    free = _free_classes(problem)
    cheapest: dict[int, dict[tuple[int, ...], int]] = defaultdict(dict)

    def needs(node: int) -> tuple[int, ...]:
        return tuple(sorted({child for child in problem.children[node] if child not in free}))

    for node, eclass in enumerate(problem.owners):
        children = needs(node)
        if eclass not in children and all(child in buildable for child in children):
            twin = cheapest[eclass].setdefault(children, node)
            if problem.costs[node] < problem.costs[twin]:
                cheapest[eclass][children] = node

    roots = tuple(dict.fromkeys(root for root in problem.roots if root not in free))
    originals: list[int] = []
    kept_children: list[tuple[int, ...]] = []
    choices: dict[int, int] = {}
    queue, seen = list(roots), set(roots)
    for eclass in queue:
        chosen = needs(buildable[eclass])
        for children, node in cheapest[eclass].items():
            if children == chosen:
                choices[eclass] = len(originals)
            originals.append(node)
            kept_children.append(children)
            queue.extend(child for child in children if child not in seen)
            seen.update(children)
    owners, costs = [problem.owners[node] for node in originals], [problem.costs[node] for node in originals]
    return Simplified(ExtractionProblem(owners, kept_children, costs, roots), originals, free, choices)


def _free_classes(problem: ExtractionProblem) -> dict[int, int]:
    missing = {node: len(problem.children[node]) for node, cost in enumerate(problem.costs) if not cost}
    users: dict[int, list[int]] = defaultdict(list)
    for node in missing:
        for child in problem.children[node]:
            users[child].append(node)
    free: dict[int, int] = {}
    ready = [node for node, count in missing.items() if not count]
    for node in ready:
        if free.setdefault(problem.owners[node], node) == node:
            for user in users[problem.owners[node]]:
                missing[user] -= 1
                if not missing[user]:
                    ready.append(user)
    return free
