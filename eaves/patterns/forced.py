"""Patterns that are the user's intent. Their matches are put in before the search, as calls that no rule opens."""

import graphlib
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from eaves.patterns.match import Finder, Match
from egraph.core.rule import Rule, Stage
from egraph.core.saturate import saturate
from egraph.core.terms import Terms
from egraph.core.wide import WideMatches
from tensor_ir.graph import Graph, Node
from tensor_ir.walk import post_order


def fused(graph: Graph, finders: Sequence[Finder], rules: Sequence[Rule]) -> Graph:
    """The graph with every match replaced, in any form that the rules show to be equal."""
    if any(node.op.regions for node in graph.nodes):
        inner = partial(fused, finders=finders, rules=rules)
        graph = graph.rebuild(lambda x, operands: Node(x.op.with_regions([*map(inner, x.op.regions)]), operands))
    taken: list[Match] = []
    claimed: set[int] = set()

    def take(finder: Finder, outlines: WideMatches) -> list[tuple[Node, Node]]:
        # Of two that overlap, the pattern given first wins, and then the match nearer to the outputs.
        for match in sorted(finder.matches(outlines), key=lambda match: -min(match.values)):
            if claimed.isdisjoint(match.values) and claimed.isdisjoint(match.inner):
                claimed.update(match.values)
                taken.append(match)
        return []

    # Merged matmuls are the one rewrite of the second stage that moves alone do not explain.
    known = [rule for rule in rules if not rule.wide and (Stage.ALGEBRA in rule.stage or rule.grouped_by)]
    # As exact rules, they are also looked for where the last bit matters: the user has asked for them.
    takers = [replace(finder.rule, exact=True, build=partial(take, finder)) for finder in finders]
    return _substituted(graph, saturate(graph, [*known, *takers]).terms, taken)


def _substituted(graph: Graph, terms: Terms, matches: Sequence[Match]) -> Graph:
    """Matches that are each fine may need one another's results. The last of such a ring is left out."""
    owners = {root: number for number, match in enumerate(matches) for root in match.values}

    def needs(node: Node) -> Sequence[Node]:
        root = terms.add(node)
        return [matches[owners[root]].values[root]] if root in owners else node.inputs

    while True:
        order = post_order(graph.outputs, needs)
        try:
            graphlib.TopologicalSorter({node: needs(node) for node in order}).prepare()
            break
        except graphlib.CycleError as cycle:
            last = max(owners[root] for root in map(terms.add, cycle.args[1]) if root in owners)
            owners = {root: number for root, number in owners.items() if number != last}
    copies: dict[Node, Node] = {}
    for node in order:
        operands = [copies[operand] for operand in needs(node)]
        if terms.add(node) in owners:
            copies[node] = operands[0]
        else:
            copies[node] = Node(node.op, operands, node.sources) if operands else node
    return replace(graph, outputs=tuple(copies[node] for node in graph.outputs))
