"""An acyclic view of a problem: classes that convert into one another form a group, and groups are put in order."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from egraph.extract.graphs import post_order, strong_components
from egraph.extract.greedy import critical_paths
from egraph.extract.problem import ExtractionProblem


class GroupStep(NamedTuple):
    """A node, with its classes numbered in the order of their groups."""

    makes: int
    needs: frozenset[int]
    cost: float
    nodes: tuple[int, ...]  # empty for a step that only joins roots


@dataclass(frozen=True)
class Group:
    """Typically one tensor in all its layouts, stored and fused."""

    classes: frozenset[int]
    sources: list[GroupStep]  # need earlier groups only
    conversions: list[GroupStep]  # need one class of this group


def group_labels(problem: ExtractionProblem) -> dict[int, int]:
    """Per class: a label shared by the classes that it converts to and from, through nodes with one child."""
    unary = [
        (eclass, needs[0]) for eclass, needs in zip(problem.owners, problem.children, strict=True) if len(needs) == 1
    ]
    return strong_components(unary + [(eclass, eclass) for eclass in set(problem.owners)])


def ordered_groups(problem: ExtractionProblem, label: dict[int, int]) -> list[Group]:
    """Children first. The last group has one class, which needs all roots."""
    owners, children = problem.owners, problem.children
    quotient = ExtractionProblem(
        [label[eclass] for eclass in owners],
        [tuple({label[child] for child in needs}) for needs in children],
        [1.0] * len(owners),
        tuple(label[root] for root in problem.roots),
    )
    depth = critical_paths(quotient)

    classes, sources, conversions = defaultdict(list), defaultdict(list), defaultdict(list)
    for eclass, name in label.items():
        classes[name].append(eclass)
    for node in _acyclic_nodes(quotient):
        sources[quotient.owners[node]].append(node)
    for node, needs in enumerate(children):
        if len(needs) == 1 and label[needs[0]] == quotient.owners[node]:
            conversions[quotient.owners[node]].append(node)
    roots = defaultdict(list)
    for root in problem.roots:
        roots[label[root]].append(root)

    def inputs(name: int) -> list[int]:
        return sorted({child for node in sources[name] for child in quotient.children[node]}, key=depth.__getitem__)

    def step(node: int) -> GroupStep:
        needs = frozenset(number[child] for child in children[node])
        return GroupStep(number[owners[node]], needs, problem.costs[node], (node,))

    # Shallow roots and deep children first: that keeps each value close to its users.
    order = post_order(sorted(roots, key=depth.__getitem__, reverse=True), inputs)
    groups: list[Group] = []
    number: dict[int, int] = {}
    joined: list[int] = []
    for name in order:
        for eclass in classes[name]:
            number[eclass] = len(number)
        members = frozenset(number[eclass] for eclass in classes[name])
        groups.append(Group(members, list(map(step, sources[name])), list(map(step, conversions[name]))))
        if name in roots:
            # Roots are joined one by one, so that a search has one pending class for all those still to come.
            join = number[~name] = len(number)
            pending = frozenset(joined + [number[root] for root in roots[name]])
            groups.append(Group(frozenset([join]), [GroupStep(join, pending, 0.0, ())], []))
            joined = [join]
    return groups


def _acyclic_nodes(quotient: ExtractionProblem) -> list[int]:
    """Break each cycle at the nodes that lead no nearer to a way out of it, so that every group can still be built.

    Nodes with several inputs go first: a merged matmul keeps its slices, and loses the concatenation of them.
    """
    owners, children = quotient.owners, quotient.children
    nodes = [node for node, name in enumerate(owners) if name not in children[node]]
    for min_inputs in (2, 1):
        cycle = strong_components({(owners[node], child) for node in nodes for child in children[node]})
        sizes = Counter(cycle.values())
        cyclic = [node for node in nodes if sizes[cycle.get(owners[node], -1)] > 1]
        inputs = [tuple(child for child in children[node] if cycle[child] == cycle[owners[node]]) for node in cyclic]
        depth = critical_paths(ExtractionProblem([owners[node] for node in cyclic], inputs, [1.0] * len(cyclic), ()))
        dropped = {
            node
            for node, needs in zip(cyclic, inputs, strict=True)
            if len(children[node]) >= min_inputs and any(depth[child] >= depth[owners[node]] for child in needs)
        }
        nodes = [node for node in nodes if node not in dropped]
    return nodes
