"""Weights as the kernels read them: in panels of 16 columns, whatever the processor, and in 16 bits where they fit."""

from collections.abc import Iterable

import numpy as np

from tensor_ir import build
from tensor_ir.dims import Dim, static
from tensor_ir.fold import compact_weight, derive, folded
from tensor_ir.graph import Node
from tensor_ir.ops.base import Op, Trait
from tensor_ir.ops.elementwise import Elementwise
from tensor_ir.ops.movement import Broadcast, Pad, Reshape, Transpose
from tensor_ir.types import BFLOAT16, FLOAT16, FLOAT32, Array, DType, TensorType
from tensor_ir.walk import post_order
from tensor_ir.weights import SMALL_ELEMENTS, Weight

PANEL = 16
WEIGHT_TYPES = (FLOAT32, BFLOAT16, FLOAT16)

_CHUNK = 1 << 16


def panels(columns: int) -> int:
    return -(-columns // PANEL)


def fold(op: Op, *weights: Weight) -> Weight:
    """Unlike `build.apply`, it folds whatever the size."""
    result = op.infer(*(weight.type for weight in weights))
    assert isinstance(result, TensorType)
    return derive(op, weights, result)


def written_out(value: Node) -> Weight:
    """A fixed value as one weight, even if it is a broadcast."""
    weight = compact_weight(value)
    assert weight is not None
    return fold(Broadcast(value.shape), weight)


def padded(weight: Weight, *multiples: int) -> Weight:
    """With zeros after each axis, up to a multiple."""
    missing = tuple(-dim % multiple for dim, multiple in zip(static(weight.type.shape), multiples, strict=True))
    zero = Weight.of(np.zeros((), weight.type.dtype))
    return fold(Pad((0,) * len(missing), missing), weight, zero) if any(missing) else weight


def rearranged(weight: Weight, split: Iterable[Dim], perm: Iterable[int], shape: Iterable[Dim]) -> Weight:
    return fold(Reshape(tuple(shape)), fold(Transpose(tuple(perm)), fold(Reshape(tuple(split)), weight)))


def pack(matrices: Weight) -> Node:
    """From (count, depth, columns) to (count * panels, depth, PANEL)."""
    count, depth, columns = static(matrices.type.shape)
    if (half := half_type(matrices)) is not None:
        matrices = fold(Elementwise("convert", half), matrices)
    split, shape = (count, depth, panels(columns), PANEL), (count * panels(columns), depth, PANEL)
    return build.constant(rearranged(padded(matrices, 1, 1, PANEL), split, (0, 2, 1, 3), shape))


def unpack(packed: Node, count: int, columns: int) -> Node:
    """As (depth, count, columns), in float32."""
    wide = build.reshape(build.transpose(packed, (1, 0, 2)), (packed.shape[1], count, panels(columns) * PANEL))
    matrices = build.convert(build.slice_axis(wide, 2, 0, columns), FLOAT32)
    return folded(matrices, matrices.tensor.nbytes) or matrices


def is_packed(packed: TensorType, count: int, depth: Dim, columns: int) -> bool:
    return packed.dtype in WEIGHT_TYPES and packed.shape == (count * panels(columns), depth, PANEL)


def half_type(weight: Weight) -> DType | None:
    """A 16-bit type that holds each value of a large float32 weight exactly."""
    if weight.type.dtype != FLOAT32 or weight.type.size <= SMALL_ELEMENTS:
        return None
    # What is computed from weights is not read to find out, unless it only moves their elements.
    steps = post_order([weight], lambda step: step.operands if _is_moved(step) else ())
    sources = [step for step in steps if not _is_moved(step)]
    return next((dtype for dtype in WEIGHT_TYPES[1:] if all(_fits(each, dtype) for each in sources)), None)


def _is_moved(weight: Weight) -> bool:
    return weight.op is not None and weight.op.has(Trait.MOVES)


def _fits(weight: Weight, dtype: DType) -> bool:
    if weight.op is not None:
        return weight.op.name == "convert" and weight.operands[0].type.dtype == dtype
    if (question := f"fits {dtype.name}") not in weight.answers:
        values = weight.load().reshape(-1)
        chunks = (values[start : start + _CHUNK] for start in range(0, values.size, _CHUNK))
        weight.answers[question] = all(_survives(chunk, dtype) for chunk in chunks)
    return weight.answers[question]


def _survives(values: Array, dtype: DType) -> bool:
    if dtype == BFLOAT16:
        return not np.bitwise_or.reduce(values.view(np.uint32)) & 0xFFFF
    with np.errstate(over="ignore", invalid="ignore"):
        return bool((values.astype(dtype) == values).all())
