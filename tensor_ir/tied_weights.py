"""A tied weight, one that a model reads in several arrangements, is stored once, and the moves are done again.

Folding a transpose or a reshape gives a weight of its own. Undoing that before the search makes a second copy count
as growth, which the weight budget limits. A writer that arranges weights for its own ops undoes those folds too.
"""

from collections import Counter
from collections.abc import Iterable
from functools import reduce

from tensor_ir.graph import Graph, Node
from tensor_ir.ops.leaves import ConstantOp
from tensor_ir.ops.movement import Reshape, Transpose
from tensor_ir.weights import Weight


def unfolded(weight: Weight) -> tuple[Weight, list[Transpose | Reshape]]:
    """The weight that this one only rearranges, or else itself, and the moves that lead here from it."""
    moves = []
    while isinstance(weight.op, Transpose | Reshape):
        moves.append(weight.op)
        weight = weight.operands[0]
    return weight, moves[::-1]


def tied_copies(weights: Iterable[Weight]) -> dict[Weight, tuple[Weight, list[Transpose | Reshape]]]:
    """Those that must not be stored, each unfolded."""
    found = {weight: unfolded(weight) for weight in weights}
    arrangements = Counter(source for source, _ in found.values())
    return {weight: (source, moves) for weight, (source, moves) in found.items() if moves and arrangements[source] > 1}


def share_tied_weights(graph: Graph) -> Graph:
    """The same graph, in which the arrangements of one weight are moves of a single constant."""
    copies = tied_copies(graph.weights())

    def shared(node: Node, operands: list[Node]) -> Node:
        if not isinstance(node.op, ConstantOp) or node.op.weight not in copies:
            return Node(node.op, operands)
        source, moves = copies[node.op.weight]
        return reduce(lambda x, move: Node(move, [x]), moves, Node(ConstantOp(source)))

    return graph.rebuild(shared) if copies else graph
