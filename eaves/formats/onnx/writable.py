"""Whether the writer can say what a node was converted to, and in no more nodes than the source took."""

from collections.abc import Sequence

import onnx_ir as ir

from eaves.formats.onnx.call import Call
from eaves.formats.onnx.write.literals import flatten_axis, literal_span, literal_target, unit_axes
from eaves.formats.onnx.write.support import Opset
from egraph.pricing import Pricing
from tensor_ir.binding import symbols_in
from tensor_ir.dims import is_static
from tensor_ir.fold import compact_weight
from tensor_ir.graph import Node
from tensor_ir.ops.dot import Dot
from tensor_ir.ops.elementwise import Elementwise
from tensor_ir.ops.leaves import Constant, Iota
from tensor_ir.ops.movement import Pad, Reshape, Slice
from tensor_ir.ops.window import Conv
from tensor_ir.types import BFLOAT16, DType, TensorType

_FIRST_OPSET = 7
"""Before it, ops broadcast by attributes that the writer does not know."""

_CONVERTED = frozenset(
    """Shape Size ConstantOfShape Range Reshape Flatten Squeeze Unsqueeze Transpose Expand Concat Slice Split Pad Gather
    Cast CastLike Add Sub Mul Div Mod Pow Sum Max Min Neg Abs Sign Floor Ceil Round Sqrt Reciprocal Exp Log Sin Cos Tanh
    Erf Relu Sigmoid Gelu Clip Where Equal Less LessOrEqual Greater GreaterOrEqual Not And Or Xor IsNaN MatMul Gemm
    Einsum Conv ConvTranspose BatchNormalization LayerNormalization RMSNormalization Softmax ReduceSum ReduceMean
    ReduceMax ReduceMin ReduceProd GlobalAveragePool""".split()  # noqa: SIM905
)
_ELEMENTWISE_STEPS = {"BatchNormalization": 2, "LayerNormalization": 2, "Range": 0, "Einsum": 0}
"""The most elementwise ops that the writer gets back into one node, where that is not 1."""


def has_spelling(node: Node, model: ir.Model) -> bool:
    if isinstance(node.op, Constant):
        return True
    opset = Opset.of(model)
    if opset.version < _FIRST_OPSET or not all(_is_plain(each) for each in (node, *node.inputs)):
        return False
    pricing = Pricing(opset.costs(), {})
    return bool(pricing.offers(node.op, node.type, tuple(map(pricing.operand, node.inputs))))


def _is_plain(node: Node) -> bool:
    return isinstance(node.type, TensorType) and _is_plain_dtype(node.dtype)


def _is_plain_dtype(dtype: DType) -> bool:
    """The packed and 8-bit float types have few ops, and casts to them have rules of their own."""
    return dtype == BFLOAT16 or (dtype.isbuiltin == 1 and dtype.kind in "biuf")


def converts_well(call: Call, built: Sequence[Node]) -> bool:
    """`built` holds the nodes that the converter made."""
    if call.label not in _CONVERTED:
        return False
    functions = [node.op.function for node in built if isinstance(node.op, Elementwise)]
    if len(functions) > _ELEMENTWISE_STEPS.get(call.label, 1) or ("convert" in functions and "Cast" not in call.label):
        return False
    literal = all(compact_weight(operand) is not None for operand in call.operands[1:])
    if literal and any(map(_needs_sizes, built)):
        return False
    kinds = [type(node.op) for node in built]
    match call.label:
        case "Pad":
            return kinds.count(Pad) == 1 and Slice not in kinds
        case "Split":
            return all(is_static(node.op.starts) for node in built if isinstance(node.op, Slice))
        case "Einsum":
            # ONNX Runtime has a bfloat16 Einsum, but not the ops that would stand for it.
            return kinds.count(Dot) <= 1 and Iota not in kinds and call[0].dtype != BFLOAT16
        case "Gemm":
            return call.attr("alpha") == 1 or (compact_weight(call[1]) is not None and len(functions) == 1)
        case "BatchNormalization":
            return literal
        case "Conv" | "ConvTranspose":
            padded_by_size = any(symbols_in(node.op) for node in built if isinstance(node.op, Conv))
            return not padded_by_size and Slice not in kinds and "output_shape" not in call.attributes
    return True


def _needs_sizes(node: Node) -> bool:
    """Whether the writer would have to compute an operand from shapes."""
    match node.op:
        case Reshape(shape):
            source = node.inputs[0].shape
            only_ones = unit_axes(source, shape) or unit_axes(shape, source)
            return not only_ones and literal_target(source, shape) is None and flatten_axis(source, shape) is None
        case Slice(starts, sizes, steps):
            spans = zip(starts, sizes, steps, node.inputs[0].shape, strict=True)
            return any(literal_span(*span) is None for span in spans)
    return False
