"""The memory that a graph's values take while it runs."""

from collections import Counter
from collections.abc import Callable
from functools import cache

from tensor_ir.graph import Graph, Node
from tensor_ir.ops.leaves import ConstantOp
from tensor_ir.ops.movement import Broadcast
from tensor_ir.types import TensorType, Type


def peak_bytes(graph: Graph, sized: Callable[[Type], Type], *, stores_broadcasts: bool) -> int:
    """The most that values other than weights take at once, if nothing is fused. `sized` binds a type's symbols."""

    @cache
    def bytes_of(type_: Type) -> int:
        return bound.nbytes if isinstance(bound := sized(type_), TensorType) else 0

    peaks: dict[Graph, int] = {}
    for body in graph.all_graphs():
        kept = {*body.inputs, *body.outputs}
        readers = Counter([*kept, *(operand for node in body.nodes for operand in node.inputs)])
        held: dict[Node, int] = {}
        live = peak = 0
        for node in body.nodes:
            if isinstance(node.op, Broadcast) and not stores_broadcasts and node not in kept:
                held[node] = held[node.inputs[0]]
            else:
                held[node] = 0 if isinstance(node.op, ConstantOp) else bytes_of(node.type)
            live += held[node]
            peak = max(peak, live + max((peaks[region] for region in node.op.regions), default=0))
            for operand in node.inputs:
                readers[operand] -= 1
                live -= 0 if readers[operand] else held[operand]
        peaks[body] = peak
    return peaks[graph]
