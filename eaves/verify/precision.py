"""How closely a model's outputs can be expected to repeat."""

from collections.abc import Callable

from tensor_ir.graph import Graph, Node
from tensor_ir.ops.base import Trait
from tensor_ir.ops.control import Opaque
from tensor_ir.ops.elementwise import Elementwise
from tensor_ir.ops.leaves import ConstantOp, Parameter
from tensor_ir.types import (
    BFLOAT16,
    BOOL,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    DType,
    TensorType,
    TupleType,
    is_float,
    is_integer,
)

TOLERANCES = {FLOAT64: 1e-9, FLOAT32: 1e-4, FLOAT16: 1e-2, BFLOAT16: 5e-2}
QUANTIZED_TOLERANCE = 1e-1

_RANDOM_ONNX_OPS = ("Random", "Bernoulli", "Multinomial")


def default_tolerance(graph: Graph) -> float:
    """By the narrowest float that the model computes in. Weights that are only stored narrow do not count."""
    if quantizes_activations(graph):
        return QUANTIZED_TOLERANCE
    computed = [node for node in _variable(graph) if not isinstance(node.op, Parameter)]
    floats = {dtype for node in computed for dtype in _dtypes(node) if is_float(dtype)}
    return max((TOLERANCES.get(dtype, QUANTIZED_TOLERANCE) for dtype in floats), default=TOLERANCES[FLOAT32])


def quantizes_activations(graph: Graph) -> bool:
    """Whether floats are computed from values that it has rounded to a few bits."""
    variable = _variable(graph)
    quantized = _downstream(graph, lambda node: node in variable and _quantizes(node))
    return any(is_float(dtype) for node in quantized for dtype in _dtypes(node))


def _variable(graph: Graph) -> set[Node]:
    return _downstream(graph, lambda node: not node.inputs and not isinstance(node.op, ConstantOp))


def random_outputs(graph: Graph) -> set[str]:
    """The outputs that differ from run to run."""
    return outputs_after(graph, _draws)


def decided_outputs(graph: Graph) -> set[str]:
    """The outputs that follow from a discrete decision on floats, which rounding can flip."""
    return outputs_after(graph, _decides)


def outputs_after(graph: Graph, starts: Callable[[Node], bool]) -> set[str]:
    reached = _downstream(graph, starts)
    return {name for name, node in zip(graph.output_names, graph.outputs, strict=True) if node in reached}


def _downstream(graph: Graph, starts: Callable[[Node], bool]) -> set[Node]:
    reached: set[Node] = set()
    for node in graph.all_nodes():  # Regions come before the op that holds them.
        feeding = (*node.inputs, *(output for region in node.op.regions for output in region.outputs))
        if starts(node) or not reached.isdisjoint(feeding):
            reached.add(node)
    return reached


def _dtypes(node: Node) -> list[DType]:
    types = node.type.items if isinstance(node.type, TupleType) else (node.type,)
    return [type_.dtype for type_ in types if isinstance(type_, TensorType)]


def _reads_floats(node: Node) -> bool:
    return any(is_float(dtype) for operand in node.inputs[:1] for dtype in _dtypes(operand))


def _quantizes(node: Node) -> bool:
    if isinstance(node.op, Opaque) and "DynamicQuantize" in node.op.label:
        return True
    narrows = any(is_integer(dtype) and dtype.itemsize <= 2 for dtype in _dtypes(node))
    return narrows and isinstance(node.op, Elementwise | Opaque) and _reads_floats(node)


def _draws(node: Node) -> bool:
    if isinstance(node.op, Opaque):
        may_train = node.op.label == "Dropout" and BOOL in _dtypes(node.inputs[-1])
        return may_train or node.op.label.startswith(_RANDOM_ONNX_OPS)
    return node.op.has(Trait.RANDOM)


def _decides(node: Node) -> bool:
    discrete = node.op.has(Trait.ROUNDS) or not all(map(is_float, _dtypes(node)))
    return node.op.has(Trait.DECIDES) and discrete and _reads_floats(node)
