"""Undoing the folds that would store a tied weight twice, so that the search can weigh the copy against its gain."""

from collections import Counter

from tensor_ir.graph import Graph, Node
from tensor_ir.ops.leaves import ConstantOp
from tensor_ir.ops.movement import Reshape, Transpose
from tensor_ir.weights import Weight


def arrangements(weight: Weight) -> list[Weight]:
    """The weight, what it only rearranges, and so on."""
    chain = [weight]
    while isinstance(chain[-1].op, Transpose | Reshape):
        chain.append(chain[-1].operands[0])
    return chain


def keep_ties(graph: Graph) -> Graph:
    """The same graph, in which the arrangements of one weight are moves of a single constant."""
    counts = Counter(arrangements(weight)[-1] for weight in graph.weights())
    if max(counts.values(), default=1) == 1:
        return graph

    def unfolded(node: Node, operands: list[Node]) -> Node:
        if not isinstance(node.op, ConstantOp) or counts[(chain := arrangements(node.op.weight))[-1]] == 1:
            return Node(node.op, operands)
        value = Node(ConstantOp(chain.pop()))
        for op in filter(None, (step.op for step in reversed(chain))):
            value = Node(op, [value])
        return value

    return graph.rebuild(unfolded)
