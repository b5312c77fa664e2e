"""Where a difference in the last bit becomes a whole step: floor(41 * (1 / 41)) is 0."""

from tensor_ir.graph import Graph, Node
from tensor_ir.types import is_float

_STEPS = frozenset({"floor", "ceil", "round", "sign", "rem", "mod", "eq", "lt", "le", "gt", "ge", "quantize_kernel"})
_CARRIERS = frozenset(
    {"add", "sub", "mul", "div", "neg", "abs", "max", "min", "relu", "clamp", "select", "convert"}
    | {"broadcast", "reshape", "transpose", "slice", "concat", "pad", "gather", "store"}
)


def before_steps(graph: Graph) -> set[Node]:
    """The values that reach a rounding or a comparison through plain arithmetic and moves."""
    found: set[Node] = set()
    for node in reversed(graph.nodes):
        name = node.op.name
        is_step = name in _STEPS or (name == "convert" and not is_float(node.dtype))
        if is_step or (name in _CARRIERS and node in found):
            found.update(node.inputs)
    return found
