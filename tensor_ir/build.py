"""Building graphs. These functions fold constants, skip moves that change nothing, and broadcast like NumPy."""

from collections.abc import Iterable, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from tensor_ir.dims import Dim, Shape, broadcast_dim
from tensor_ir.errors import TypeRuleError
from tensor_ir.fold import folded
from tensor_ir.graph import Node
from tensor_ir.ops.base import Op, require
from tensor_ir.ops.control import GetTupleElement
from tensor_ir.ops.dot import Dot
from tensor_ir.ops.elementwise import Elementwise
from tensor_ir.ops.leaves import ConstantOp, Parameter
from tensor_ir.ops.movement import Broadcast, Concat, Pad, Reshape, Slice, Transpose
from tensor_ir.ops.reduction import Reduce
from tensor_ir.types import DType, TupleType, Type
from tensor_ir.weights import Weight

Operand: TypeAlias = Node | float
"""A Python number takes the dtype of the tensors beside it."""


def apply(op: Op, *operands: Node) -> Node:
    node = Node(op, operands)
    return folded(node) or node


def results(node: Node) -> list[Node]:
    """Each result of an op that may have several."""
    if not isinstance(node.type, TupleType):
        return [node]
    return [Node(GetTupleElement(index), [node]) for index in range(len(node.type.items))]


def parameter(label: str, type_: Type) -> Node:
    return Node(Parameter(label, type_))


def constant(value: Weight | ArrayLike, dtype: DTypeLike | None = None) -> Node:
    return Node(ConstantOp(value if isinstance(value, Weight) else Weight.of(np.asarray(value, dtype))))


def full(shape: Sequence[Dim], value: float, dtype: DType) -> Node:
    return broadcast(constant(np.full((1,) * len(shape), value, dtype)), shape)


def transpose(x: Node, perm: Iterable[int]) -> Node:
    perm = tuple(perm)
    return x if perm == tuple(range(x.rank)) else apply(Transpose(perm), x)


def reshape(x: Node, shape: Iterable[Dim]) -> Node:
    shape = tuple(shape)
    return x if shape == x.shape else apply(Reshape(shape), x)


def squeeze(x: Node, axes: Sequence[int]) -> Node:
    return reshape(x, (dim for axis, dim in enumerate(x.shape) if axis not in axes))


def broadcast(x: Node, shape: Iterable[Dim]) -> Node:
    """Stretch x to a shape, adding leading axes as needed."""
    shape = tuple(shape)
    if shape == x.shape:
        return x
    x = reshape(x, (1,) * (len(shape) - x.rank) + x.shape)
    return x if shape == x.shape else apply(Broadcast(shape), x)


def broadcast_shapes(*shapes: Shape) -> Shape:
    result: list[Dim] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, dim in enumerate(shape, len(result) - len(shape)):
            if (size := broadcast_dim(result[axis], dim)) is None:
                listed = " and ".join(f"[{','.join(map(str, each))}]" for each in shapes)
                raise TypeRuleError(f"shapes {listed} do not broadcast")
            result[axis] = size
    return tuple(result)


def slice_(x: Node, starts: Iterable[Dim], sizes: Iterable[Dim], steps: Iterable[int]) -> Node:
    sizes = tuple(sizes)
    # A step means nothing for one element, so such slices get one canonical form.
    op = Slice(tuple(starts), sizes, tuple(1 if size == 1 else step for size, step in zip(sizes, steps, strict=True)))
    return apply(op, x) if op.cut_axes(x.shape) else x


def slice_axis(x: Node, axis: int, start: Dim, size: Dim, step: int = 1) -> Node:
    starts: list[Dim] = [0] * x.rank
    sizes, steps = list(x.shape), [1] * x.rank
    starts[axis], sizes[axis], steps[axis] = start, size, step
    return slice_(x, starts, sizes, steps)


def concat(operands: Sequence[Node], axis: int) -> Node:
    Concat(axis).infer(*(operand.tensor for operand in operands))
    kept = [operand for operand in operands if operand.shape[axis] != 0] or [operands[0]]
    return kept[0] if len(kept) == 1 else apply(Concat(axis), *kept)


def pad(x: Node, low: Iterable[Dim], high: Iterable[Dim], fill: Operand = 0) -> Node:
    op = Pad(tuple(low), tuple(high))
    if all(amount == 0 for amount in (*op.low, *op.high)):
        return x
    return apply(op, x, fill if isinstance(fill, Node) else constant(fill, x.dtype))


def call(function: str, *operands: Operand) -> Node:
    """Apply one of the elementwise `FUNCTIONS`."""
    tensors = [operand for operand in operands if isinstance(operand, Node)]
    shape = broadcast_shapes(*(tensor.shape for tensor in tensors))
    dtype = tensors[-1].dtype
    stretched = (broadcast(x, shape) if isinstance(x, Node) else full(shape, x, dtype) for x in operands)
    return apply(Elementwise(function), *stretched)


def add(a: Operand, b: Operand) -> Node:
    return call("add", a, b)


def sub(a: Operand, b: Operand) -> Node:
    return call("sub", a, b)


def mul(a: Operand, b: Operand) -> Node:
    return call("mul", a, b)


def div(a: Operand, b: Operand) -> Node:
    return call("div", a, b)


def convert(x: Node, dtype: DTypeLike) -> Node:
    dtype = np.dtype(dtype)
    return x if x.dtype == dtype else apply(Elementwise("convert", dtype), x)


def reduce(reducer: str, x: Node, axes: Iterable[int]) -> Node:
    """Reduce the axes to size 1."""
    axes = tuple(sorted(axes))
    return apply(Reduce(reducer, axes), x) if axes else x


def matmul(a: Node, b: Node) -> Node:
    """`numpy.matmul`. A batch axis that one side lacks becomes a free axis of the other, with no broadcast."""
    require(a.rank and b.rank, "cannot multiply {} by {}", a.type, b.type)
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    rows, columns = ["row"] * (a.rank > 1), ["column"] * (b.rank > 1)
    a, left = _with_batch(a, batch)
    b, right = _with_batch(b, batch)
    return apply(Dot.of([*left, *rows, "sum"], [*right, "sum", *columns], [*range(len(batch)), *rows, *columns]), a, b)


def _with_batch(x: Node, batch: Shape) -> tuple[Node, range]:
    own = range(len(batch) - len(x.shape[:-2]), len(batch))
    return broadcast(x, (*batch[own.start :], *x.shape[-2:])), own
