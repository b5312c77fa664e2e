"""Patterns that are the user's intent. Their matches are put in before the search, as calls that no rule opens."""

import graphlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from egraph.core.rule import Rule, Stage
from egraph.core.saturate import saturate
from egraph.core.terms import Terms
from egraph.patterns.match import Match
from egraph.patterns.rule import PatternRule
from egraph.patterns.steps import PatternError
from tensor_ir.graph import Graph, Node
from tensor_ir.ops.call import NamedCall, spliced
from tensor_ir.ops.control import GetTupleElement
from tensor_ir.walk import post_order


class Forced:
    def __init__(self, graph: Graph, rules: Sequence[Rule]) -> None:
        self._patterns = [rule for rule in rules if isinstance(rule, PatternRule) and rule.forced]
        # Merged products are the one spelling of the second stage that moves alone do not explain.
        known = [rule for rule in rules if Stage.ALGEBRA in rule.stage or rule.grouped_by]
        # As exact rules, they are also looked for where the last bit matters: the user has asked for them.
        anchors = [replace(rule, exact=True) for rule in self._patterns]
        self._rules = [*(rule for rule in known if not isinstance(rule, PatternRule)), *anchors]
        self.graph = self._fused(graph) if self._patterns else graph
        """What to search."""
        calls = [node for node in self.graph.all_nodes() if isinstance(node.op, NamedCall)] if self._patterns else []
        self.counts = Counter(node.op.name for node in calls)
        self.sources: dict[str, list[str]] = defaultdict(list)
        for node in calls:
            self.sources[node.op.name] += node.sources
        for rule in self._patterns:
            rule.finder.places = dict.fromkeys(node.sources for node in calls if node.op.name == rule.name)
            if rule.required and not self.counts[rule.name]:
                raise PatternError(f"pattern {rule.name!r} is required, but does not match: {rule.finder.why_not()}")

    def finished(self, graph: Graph) -> Graph:
        """The searched graph, with the replacements that are not composites spelled out."""
        return _without_shields(graph) if self._patterns else graph

    def _fused(self, graph: Graph) -> Graph:
        if any(node.op.regions for node in graph.nodes):
            graph = graph.rebuild(
                lambda x, operands: Node(x.op.with_regions([*map(self._fused, x.op.regions)]), operands)
            )
        terms = saturate(graph, self._rules).terms
        taken: list[Match] = []
        claimed: set[int] = set()
        for rule in self._patterns:
            # Of two that overlap, the pattern given first wins, and then the match nearer to the outputs.
            for match in sorted(rule.finder.matches(terms), key=lambda match: -min(match.values)):
                if claimed.isdisjoint(match.values) and claimed.isdisjoint(match.inner):
                    claimed.update(match.values)
                    taken.append(match)
        return _substituted(graph, terms, taken)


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


def _without_shields(graph: Graph) -> Graph:
    inlined: dict[Node, list[Node]] = {}

    def copy(node: Node, operands: list[Node]) -> Node:
        op = node.op
        if isinstance(op, GetTupleElement) and node.inputs[0] in inlined:
            return inlined[node.inputs[0]][op.index]
        if not isinstance(op, NamedCall):
            op = op.with_regions([_without_shields(region) for region in op.regions])
        elif not op.domain:
            inlined[node] = spliced(op.body, operands)
        return Node(op, operands)

    return graph.rebuild(copy)
