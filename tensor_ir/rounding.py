"""Where a difference in the last bit becomes a whole step: floor(41 * (1 / 41)) is 0."""

from tensor_ir.graph import Graph, Node
from tensor_ir.ops.base import Trait


def before_roundings(graph: Graph) -> set[Node]:
    """The values that reach a rounding or a comparison through plain arithmetic and moves."""
    found: set[Node] = set()
    for node in reversed(graph.nodes):
        if node.op.has(Trait.ROUNDS) or (node in found and node.op.has(Trait.PLAIN)):
            found.update(node.inputs)
    return found
