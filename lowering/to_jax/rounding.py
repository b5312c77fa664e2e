"""Where XLA's liberties with rounding would change a result by more than rounding."""

from tensor_ir.graph import Graph, Node
from tensor_ir.ops.elementwise import Elementwise
from tensor_ir.ops.movement import Broadcast, Reshape, Transpose
from tensor_ir.steps import before_steps
from tensor_ir.types import is_float


def _function(node: Node) -> str | None:
    return node.op.function if isinstance(node.op, Elementwise) else None


def _narrows(node: Node) -> bool:
    if _function(node) != "convert" or not is_float(node.dtype):
        return False
    return is_float(node.inputs[0].dtype) and node.dtype.itemsize < node.inputs[0].dtype.itemsize


def _before_moves(node: Node) -> Node:
    while isinstance(node.op, Broadcast | Reshape | Transpose):
        node = node.inputs[0]
    return node


def shielded_nodes(graph: Graph) -> set[Node]:
    """The nodes whose last operand must be hidden from XLA's simplifier.

    It multiplies by a divisor's reciprocal, so that floor(41 / 41) is 0, and it drops a cast to a narrower float
    that is followed by a cast back.
    """
    shielded: set[Node] = set()
    before_a_step = before_steps(graph)
    for node in graph.nodes:
        function = _function(node)
        if function == "div" and node in before_a_step and is_float(node.dtype):
            shielded.add(node)
        if function == "convert" and _narrows(_before_moves(node.inputs[0])):
            shielded.add(node)
    return shielded
