"""Constant folding, done as nodes are built. It records how to compute a large weight, and computes nothing.

A fixed value has one of two forms: a `ConstantOp`, or a `Broadcast` of one, which is never written out.
"""

from collections.abc import Sequence

from tensor_ir.binding import symbols_in
from tensor_ir.dims import is_static, static
from tensor_ir.graph import Node
from tensor_ir.ops.base import Op
from tensor_ir.ops.elementwise import Elementwise
from tensor_ir.ops.leaves import ConstantOp
from tensor_ir.ops.movement import Broadcast, Reshape, Transpose, moves_only_units
from tensor_ir.types import Array, TensorType
from tensor_ir.weights import SMALL_ELEMENTS, Weight

_MAX_STRETCHED_ELEMENTS = 1 << 26
"""The largest broadcast that folding will read through."""


def compact_weight(node: Node) -> Weight | None:
    """The weight behind a fixed value, with size 1 on the axes that are broadcast."""
    op = node.inputs[0].op if isinstance(node.op, Broadcast) else node.op
    return op.weight if isinstance(op, ConstantOp) else None


def constant_value(node: Node) -> Array | None:
    """The elements of a fixed value."""
    weight = compact_weight(node)
    if weight is None or not is_static(node.shape):
        return None
    return _stretched(weight, node.tensor).load()


def derive(op: Op, operands: Sequence[Weight], result: TensorType) -> Weight:
    """The weight that `op` gives. Moves that undo each other give back the original, so a tied weight stays one."""
    if operands and type(op) is type(inner := operands[0].op):
        if isinstance(op, Transpose) and isinstance(inner, Transpose):
            op, operands = Transpose(tuple(inner.perm[axis] for axis in op.perm)), operands[0].operands
        elif isinstance(op, Reshape | Broadcast):
            operands = operands[0].operands
    if isinstance(op, Transpose) and moves_only_units(op.perm, operands[0].type.shape):
        return derive(Reshape(result.shape), operands, result)
    if isinstance(op, Reshape | Broadcast) and operands[0].type == result:
        return operands[0]
    return Weight.derived(op, tuple(operands), result)


def _stretched(weight: Weight, type_: TensorType) -> Weight:
    return derive(Broadcast(type_.shape), [weight], type_)


def _as_node(weight: Weight, type_: TensorType) -> Node:
    node = Node(ConstantOp(weight))
    return node if weight.type == type_ else Node(Broadcast(type_.shape), [node])


def folded(node: Node, max_bytes: int = 0) -> Node | None:
    """The node as a fixed value, if its operands are, and it is small or no larger than they or `max_bytes`."""
    op, result = node.op, node.type
    weights = [weight for operand in node.inputs if (weight := compact_weight(operand)) is not None]
    if len(weights) < len(node.inputs) or not op.foldable or not isinstance(result, TensorType):
        return None
    if isinstance(op, Broadcast):
        return _as_node(weights[0], result)
    if isinstance(op, Transpose):
        return _as_node(derive(op, weights, _tensor(op, weights[0].type)), result)
    if isinstance(op, Elementwise):
        shapes = [static(weight.type.shape) for weight in weights]
        shape = tuple(next((dim for dim in dims if dim != 1), 1) for dims in zip(*shapes, strict=True))
        compact, needed = result.with_shape(shape), [weight.type.with_shape(shape) for weight in weights]
    elif isinstance(op, Reshape) and weights[0].type.size == 1:
        single = result.with_shape((1,) * result.rank)
        return _as_node(derive(Reshape(single.shape), weights, single), result)
    else:
        compact, needed = result, [operand.tensor for operand in node.inputs]
        if symbols_in((op, *needed)):
            return None
    budget = max(max_bytes, sum(weight.type.nbytes for weight in weights))
    if compact.size > SMALL_ELEMENTS and compact.nbytes > budget:
        return None
    if any(type_.size > max(_MAX_STRETCHED_ELEMENTS, w.type.size) for w, type_ in zip(weights, needed, strict=True)):
        return None
    operands = [_stretched(weight, type_) for weight, type_ in zip(weights, needed, strict=True)]
    return _as_node(derive(op, operands, compact), result)


def _tensor(op: Op, operand: TensorType) -> TensorType:
    result = op.infer(operand)
    assert isinstance(result, TensorType)
    return result
