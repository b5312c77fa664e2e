"""Shape algebra that several rule families share."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import TypeVar

from tensor_ir import build
from tensor_ir.dims import Dim, Shape, exact_quotient
from tensor_ir.graph import Node
from tensor_ir.ops.base import Op
from tensor_ir.ops.composite import OverAxes
from tensor_ir.ops.control import Opaque
from tensor_ir.ops.elementwise import Elementwise
from tensor_ir.ops.kernels.integer import QuantizedSumKernel, QuantizeKernel
from tensor_ir.ops.movement import Broadcast, Concat, Pad, Slice
from tensor_ir.ops.reduction import ArgReduce, Cumulative, Reduce
from tensor_ir.ops.window import Pool

T = TypeVar("T")
Group = tuple[list[int], list[int]]


def permute(items: Sequence[T], perm: Sequence[int]) -> tuple[T, ...]:
    return tuple([items[axis] for axis in perm])


def inverse(perm: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(perm)), key=perm.__getitem__))


def is_run(axes: Sequence[int]) -> bool:
    return all(b == a + 1 for a, b in pairwise(axes))


def wide_axes(shape: Shape) -> list[int]:
    return [axis for axis, dim in enumerate(shape) if dim != 1]


def reshape_groups(old: Shape, new: Shape) -> list[Group] | None:
    """The finest pairs of (old axes, new axes) that hold the same elements. Axes of size 1 are in none.

    None where that is not known, or where the tensor is empty and any pairing would do.
    """
    if 0 in old or 0 in new:
        return None
    remaining = wide_axes(old)[::-1], wide_axes(new)[::-1]
    groups: list[Group] = []
    while remaining[0] or remaining[1]:
        group: Group = ([], [])
        sizes: list[Dim] = [1, 1]
        while not group[0] or sizes[0] != sizes[1]:
            a, b = sizes
            left_is_smaller = a <= b if isinstance(a, int) and isinstance(b, int) else exact_quotient(b, a) is not None
            side = 0 if remaining[0] and (left_is_smaller or not remaining[1]) else 1
            if not remaining[side]:
                return None
            group[side].append(remaining[side].pop())
            sizes[side] *= (old, new)[side][group[side][-1]]
        groups.append(group)
    return groups


def kept_axes(old: Shape, new: Shape) -> dict[int, int]:
    """Where each axis that a reshape leaves whole ends up."""
    return {a[0]: b[0] for a, b in reshape_groups(old, new) or () if len(a) == len(b) == 1}


def is_plain_broadcast(x: Shape, result: Shape) -> bool:
    """Whether every axis is known either to be stretched or to be kept."""
    return all(a == 1 or a == b for a, b in zip(x, result, strict=True))


def reshaped_broadcast(x: Node, stretched: Shape, shape: Shape) -> Node | None:
    """reshape(broadcast(x, stretched), shape) as a broadcast, unless it mixes stretched axes with kept ones."""
    groups = reshape_groups(stretched, shape)
    if groups is None or not is_plain_broadcast(x.shape, stretched):
        return None
    compact: list[Dim] = [1] * len(shape)
    for old, new in groups:
        kept = {x.shape[axis] != 1 for axis in old}
        if len(kept) > 1:
            return None
        if True in kept:
            for axis in new:
                compact[axis] = shape[axis]
    return build.broadcast(build.reshape(x, compact), shape)


def transposed_op(op: Op, operands: Sequence[Node], perm: Sequence[int]) -> Node:
    """transpose(op(*operands), perm), computed on operands that already are transposed by perm."""
    moved = inverse(perm)
    match op:
        case Elementwise() | Opaque(pointwise=True):
            pass
        case Reduce() | OverAxes():
            op = replace(op, axes=tuple(sorted(moved[axis] for axis in op.axes)))
        case Concat() | ArgReduce() | Cumulative():
            op = replace(op, axis=moved[op.axis])
        case Broadcast():
            op = Broadcast(permute(op.shape, perm))
        case Slice():
            op = Slice(permute(op.starts, perm), permute(op.sizes, perm), permute(op.steps, perm))
        case Pad():
            op = Pad(permute(op.low, perm), permute(op.high, perm))
        case Pool():
            op = Pool(op.reducer, permute(op.sweeps, perm))
        case QuantizeKernel() | QuantizedSumKernel():
            return Node(op, operands)
        case _:
            raise NotImplementedError(f"no transposed form of {op.name}")
    return build.apply(op, *operands)
