"""What the result is described against: the model as read, without credit for what the target undoes.

A rule may recognize a GELU or a norm that the writer must spell out again, as the opset has no op for it. The file
then has the same nodes as before, and the runtime fuses both alike. So the baseline has that composite too.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from tensor_ir.fold import compact_weight
from tensor_ir.graph import Graph, Node
from tensor_ir.ops.base import Op
from tensor_ir.ops.composite import LayerNorm, OverAxes
from tensor_ir.ops.elementwise import Elementwise
from tensor_ir.ops.reduction import Reduce

_MOST_PARTS = 24


@dataclass(frozen=True)
class Baseline:
    graph: Graph
    rewritten_in_vain: frozenset[str]
    """The model's nodes that make up those composites."""

    def credited(self, rule_sources: Mapping[str, list[str]]) -> dict[str, list[str]]:
        """Without those nodes, and the rules that touched no others."""
        left = {rule: [x for x in names if x not in self.rewritten_in_vain] for rule, names in rule_sources.items()}
        return {rule: names for rule, names in left.items() if names or not rule_sources[rule]}


def baseline_of(read: Graph, result: Graph, spells_out: Callable[[Op], bool]) -> Baseline:
    composites = {node.sources: node.op for node in result.all_nodes() if spells_out(node.op)}
    absorbed: set[str] = set()

    def recognized(graph: Graph) -> Graph:
        position = {node: place for place, node in enumerate(graph.nodes)}
        # A new node takes the sources of the last node that it replaces.
        roots = {node.sources: node for node in graph.nodes if isinstance(node.op, Elementwise)}
        copies: dict[Node, Node] = {}

        def copy(node: Node, operands: list[Node]) -> Node:
            op = composites.get(node.sources) if roots.get(node.sources) is node else None
            if op and op != node.op and (found := _parts(node, op, position)):
                op, operand, parts = found
                absorbed.update(name for part in parts for name in part.sources)
                operands = [copies[operand]]
            else:
                op = node.op.with_regions([recognized(region) for region in node.op.regions])
            copies[node] = Node(op, operands)
            return copies[node]

        return graph.rebuild(copy)

    return Baseline(recognized(read) if composites else read, frozenset(absorbed))


def _parts(root: Node, op: Op, position: Mapping[Node, int]) -> tuple[Op, Node, list[Node]] | None:
    """The composite on this graph's axes, its operand and its nodes: from the root up to where all paths meet."""
    parts, frontier = list[Node](), {root}
    while frontier and len(parts) < _MOST_PARTS:
        parts.append(max(frontier, key=position.__getitem__))
        frontier = frontier - {parts[-1]} | {x for x in parts[-1].inputs if compact_weight(x) is None}
        if len(frontier) != 1 or (operand := next(iter(frontier))).type != root.type:
            continue
        reductions = [part.op for part in parts if isinstance(part.op, Reduce)]
        if not isinstance(op, OverAxes):
            if any(part.op.name in ("erf", "tanh") for part in parts):
                return op, operand, parts
        elif len(reductions) >= (2 if isinstance(op, LayerNorm) else 1):
            return replace(op, axes=reductions[0].axes), operand, parts
    return None
