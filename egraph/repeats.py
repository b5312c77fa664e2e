"""Solving a deep model's distinct layers first, to learn which e-nodes its repeated layers can do without.

Leaving e-nodes out can never make a result wrong, only slower.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable
from itertools import groupby

from egraph.core.terms import ENode, Signature, Terms, signature
from tensor_ir import build
from tensor_ir.fold import compact_weight
from tensor_ir.graph import Graph, Node
from tensor_ir.ops.movement import Broadcast
from tensor_ir.walk import post_order

_DEPTH = 4
"""Nodes are alike if what they are computed from is alike this far back."""
_COPIES = 2
"""Of each kind of node, so that the seam between two layers is there too."""
_SHORTEST_RUN = 64
"""Shorter ones are parts of one layer, such as a third projection, and belong with the rest of it."""


def _kinds(graph: Graph) -> dict[Node, int]:
    numbers: dict[object, int] = {}
    kinds = {
        node: numbers.setdefault((node.op if node.inputs else type(node.op), node.type), len(numbers))
        for node in graph.nodes
    }
    for _ in range(_DEPTH):
        kinds = {
            node: numbers.setdefault((kind, *[kinds[operand] for operand in node.inputs]), len(numbers))
            for node, kind in kinds.items()
        }
    return kinds


def _repeats(graph: Graph, steps: list[Node]) -> set[Node]:
    """The long runs of steps whose kinds have all come before."""
    kinds, seen = _kinds(graph), Counter[int]()

    def is_repeat(node: Node) -> bool:
        seen[kinds[node]] += 1
        return seen[kinds[node]] > _COPIES

    runs = (list(run) for repeat, run in groupby(steps, is_repeat) if repeat)
    return {node for run in runs if len(run) >= _SHORTEST_RUN for node in run}


def without_repeats(graph: Graph) -> Graph:
    """Values that cross to or from what is left out become outputs and inputs."""
    copies = {node: node for node in graph.nodes if not node.inputs or compact_weight(node) is not None}
    steps = [node for node in graph.nodes if node not in copies]
    inputs, outputs, dropped = list(graph.inputs), list(graph.outputs), _repeats(graph, steps)
    for node in steps:
        if node in dropped:
            # A target may be able to read a broadcast, and not to store one.
            outputs += (x.inputs[0] if isinstance(x.op, Broadcast) else x for x in node.inputs)
            continue
        for operand in node.inputs:
            if operand not in copies:
                copies[operand] = build.parameter(f"left out {len(inputs)}", operand.type)
                inputs.append(copies[operand])
        copies[node] = Node(node.op, [copies[operand] for operand in node.inputs], node.sources)
    computed = (node for node in outputs if node not in dropped and node.inputs and compact_weight(node) is None)
    return Graph(tuple(inputs), tuple(dict.fromkeys(copies[node] for node in computed)))


def dead_ends(terms: Terms, chosen: Iterable[ENode]) -> frozenset[Signature]:
    """Those of the e-nodes that the rules built, but that no chosen one was derived from.

    The e-graph must have been saturated with `premises`.
    """
    starts = [*(equation.first_new for equation in terms.equations), len(terms.enodes)]

    def derived_from(number: int) -> list[int]:
        """The e-nodes that were built together with this one, and those that its rule matched."""
        place = bisect_right(starts, number) - 1
        return [] if place < 0 else [*range(starts[place], starts[place + 1]), *terms.equations[place].premises]

    needed = post_order([terms.number(enode.node) for enode in chosen], derived_from)
    given = (enode for enode in terms.enodes if not enode.rule or compact_weight(enode.node) is not None)
    kept = {signature(enode.node) for enode in (*given, *map(terms.enodes.__getitem__, needed))}
    return frozenset(signature(enode.node) for enode in terms.enodes) - kept
