"""Small pieces of graph that several families of converters build."""

from collections.abc import Sequence

import numpy as np

from eaves.frontends.onnx.shape_values import dims_node
from tensor_ir import build
from tensor_ir.dims import Dim
from tensor_ir.graph import Node
from tensor_ir.ops.base import require
from tensor_ir.ops.leaves import Iota
from tensor_ir.types import FLOAT32, INT64, DType, is_float


def along(vector: Node, axis: int, rank: int) -> Node:
    """A vector laid along one axis of a tensor of this rank, ready to broadcast."""
    require(vector.rank == 1 and axis < rank, "{} is not a vector for axis {}", vector.type, axis)
    return build.reshape(vector, [vector.shape[0] if each == axis else 1 for each in range(rank)])


def iota(length: Dim, axis: int = 0, rank: int = 1, dtype: DType = INT64) -> Node:
    return along(build.apply(Iota(length, dtype)), axis, rank)


def scalar(value: Dim, dtype: DType = INT64) -> Node:
    return build.convert(dims_node(np.array(value, object)), dtype)


def unsqueeze(x: Node, axis: int) -> Node:
    return build.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def replace_axis(x: Node, axis: int, dims: Sequence[Dim]) -> Node:
    return build.reshape(x, (*x.shape[:axis], *dims, *x.shape[axis + 1 :]))


def move_axis(x: Node, source: int, target: int) -> Node:
    perm = [axis for axis in range(x.rank) if axis != source]
    return build.transpose(x, (*perm[:target], source, *perm[target:]))


def flip(x: Node, axis: int) -> Node:
    return build.slice_axis(x, axis, x.shape[axis] - 1, x.shape[axis], -1)


def stack(items: Sequence[Node], axis: int) -> Node:
    shape = build.broadcast_shapes(*(item.shape for item in items))
    return build.concat([unsqueeze(build.broadcast(item, shape), axis) for item in items], axis)


def select(flag: Node, a: build.Operand, b: build.Operand) -> Node:
    return build.call("select", flag, a, b)


def widen(x: Node) -> Node:
    """Narrow floats as float32, for arithmetic of several steps that should round once."""
    return build.convert(x, FLOAT32) if is_float(x.dtype) and x.dtype.itemsize < 4 else x


def require_rank(x: Node, *ranks: int) -> None:
    require(x.rank in ranks, "{} must have rank {}", x.type, " or ".join(map(str, ranks)))


def repeat_each(x: Node, axis: int, times: int) -> Node:
    """`numpy.repeat`."""
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    copies = build.broadcast(unsqueeze(x, axis + 1), (*before, x.shape[axis], times, *after))
    return build.reshape(copies, (*before, x.shape[axis] * times, *after))
