"""Ops that make shapes and move elements."""

from collections.abc import Sequence

import numpy as np
from jax.extend.mlir.dialects import stablehlo

from eaves.frontends.stablehlo.sizes import as_node, known_dims, shape_from
from eaves.frontends.stablehlo.step import HloOp, converts
from tensor_ir import build
from tensor_ir.dims import Dim, Shape, maximum, minimum
from tensor_ir.graph import Node
from tensor_ir.ops.indexing import DynamicSlice, Gather, GatherNd
from tensor_ir.ops.leaves import Iota
from tensor_ir.types import INT64


def _result_shape(step: HloOp) -> Shape:
    """The dynamic form of an op takes it as its last operand."""
    return shape_from(step.operands[-1]) if "dynamic" in step.name else tuple(step.op.results[0].type.shape)


@converts("get_dimension_size")
def _dimension_size(step: HloOp) -> Node:
    return as_node(np.array(step.operands[0].shape[step.number("dimension")], object), step.dtype)


@converts("reshape", "dynamic_reshape")
def _reshape(step: HloOp) -> Node:
    return build.reshape(step.operands[0], _result_shape(step))


@converts("transpose")
def _transpose(step: HloOp) -> Node:
    return build.transpose(step.operands[0], step.numbers("permutation"))


@converts("broadcast_in_dim", "dynamic_broadcast_in_dim")
def _broadcast(step: HloOp) -> Node:
    return _spread_over(step.operands[0], step.numbers("broadcast_dimensions"), _result_shape(step))


def _spread_over(x: Node, axes: Sequence[int], shape: Shape) -> Node:
    sizes = dict(zip(axes, x.shape, strict=True))
    x = build.transpose(x, sorted(range(x.rank), key=axes.__getitem__))
    return build.broadcast(build.reshape(x, (sizes.get(axis, 1) for axis in range(len(shape)))), shape)


@converts("iota", "dynamic_iota")
def _iota(step: HloOp) -> Node | None:
    shape, axis = _result_shape(step), step.number("iota_dimension")
    return _spread_over(build.apply(Iota(shape[axis], step.dtype)), [axis], shape) if step.plain else None


@converts("concatenate")
def _concatenate(step: HloOp) -> Node:
    return build.concat(step.operands, step.number("dimension"))


@converts("slice", "real_dynamic_slice")
def _slice(step: HloOp) -> Node | None:
    x, *given = step.operands
    if given and known_dims(given[0]) is None:
        return _computed_slice(x, *given)
    named = ("start_indices", "limit_indices", "strides")
    starts, limits, strides = map(shape_from, given) if given else map(step.numbers, named)
    steps = [stride for stride in strides if isinstance(stride, int)]
    if len(steps) < x.rank:
        return None
    sizes = ((limit - start + gap - 1) // gap for start, limit, gap in zip(starts, limits, steps, strict=True))
    return build.slice_(x, starts, sizes, steps)


def _computed_slice(x: Node, starts: Node, limits: Node, strides: Node) -> Node | None:
    """How JAX writes a `dynamic_slice` whose sizes are symbolic."""
    if limits.op.name != "add" or limits.inputs[0] is not starts or set(shape_from(strides)) != {1}:
        return None
    return build.apply(DynamicSlice(shape_from(limits.inputs[1])), x, _not_negative(starts))


@converts("reverse")
def _reverse(step: HloOp) -> Node:
    return reversed_axes(step.operands[0], step.numbers("dimensions"))


def reversed_axes(x: Node, axes: Sequence[int]) -> Node:
    flipped = [axis in axes and dim != 0 for axis, dim in enumerate(x.shape)]
    starts = (dim - 1 if flip else 0 for dim, flip in zip(x.shape, flipped, strict=True))
    return build.slice_(x, starts, x.shape, (-1 if flip else 1 for flip in flipped))


@converts("pad", "dynamic_pad")
def _pad(step: HloOp) -> Node | None:
    x, fill, *given = step.operands
    named = ("edge_padding_low", "edge_padding_high", "interior_padding")
    low, high, interior = map(shape_from, given) if given else map(step.numbers, named)
    if any(gap != 0 for gap in interior) or not step.plain:
        return None
    x = build.pad(x, (maximum(amount, 0) for amount in low), (maximum(amount, 0) for amount in high), fill)
    cuts = [(-minimum(a, 0), -minimum(b, 0)) for a, b in zip(low, high, strict=True)]
    sizes = (dim - a - b for dim, (a, b) in zip(x.shape, cuts, strict=True))
    return build.slice_(x, (a for a, _ in cuts), sizes, [1] * x.rank)


@converts("dynamic_slice")
def _dynamic_slice(step: HloOp) -> Node | None:
    x, *starts = step.operands
    return _block_at(x, starts, tuple(step.numbers("slice_sizes")))


def _block_at(x: Node, starts: Sequence[Node], sizes: Shape) -> Node | None:
    """A block whose corner is moved inward if it would stick out."""
    known = [np.array(0) if size == dim else known_dims(s) for s, size, dim in zip(starts, sizes, x.shape, strict=True)]
    if any(start.dtype == np.uint64 for start in starts):
        return None
    corner = [start.item() for start in known if start is not None]
    if len(corner) == x.rank:
        spans = zip(corner, sizes, x.shape, strict=True)
        return build.slice_(x, (minimum(maximum(at, 0), dim - size) for at, size, dim in spans), sizes, [1] * x.rank)
    vector = build.concat([build.reshape(start, [1]) for start in starts], 0)
    return build.apply(DynamicSlice(sizes), x, _not_negative(vector))


def _not_negative(indices: Node) -> Node:
    """The IR counts a negative index from the end, where StableHLO takes it to 0."""
    return build.call("max", indices, 0)


@converts("gather", "dynamic_gather")
def _gather(step: HloOp) -> Node | None:
    """Single blocks, and lookups of whole rows. Other gathers would need their table transposed, and pass through."""
    x, indices, *given = step.operands
    numbers = stablehlo.GatherDimensionNumbers(step.attribute("dimension_numbers"))
    sizes = shape_from(given[0]) if given else tuple(step.numbers("slice_sizes"))
    indexed, batched = list(numbers.start_index_map), list(numbers.operand_batching_dims)
    dropped, vector_axis = [*numbers.collapsed_slice_dims, *batched], numbers.index_vector_dim
    if vector_axis == indices.rank:
        indices = build.reshape(indices, (*indices.shape, 1))
    outer = [axis for axis in range(indices.rank) if axis != vector_axis]
    indices = build.transpose(indices, [*outer, vector_axis])
    if indices.dtype == np.uint64 or 0 in (*sizes, *x.shape) or not indexed:
        return None
    if not outer:
        known = known_dims(indices)
        starts = [build.constant(0, indices.dtype)] * x.rank
        for column, axis in enumerate(indexed):
            starts[axis] = build.slice_axis(indices, 0, column, 1) if known is None else _one(known[column], indices)
        block = _block_at(x, starts, sizes)
        return block and build.squeeze(block, dropped)
    rest = [axis for axis in range(x.rank) if axis not in (*indexed, *batched)]
    if any(sizes[axis] != 1 for axis in indexed) or any(sizes[a] != x.shape[a] or a in dropped for a in rest):
        return None
    index_axes = [f"index{axis}" for axis in outer]
    if len(indexed) == 1 and not batched:
        (axis,) = indexed
        rows = _rows(build.squeeze(indices, [len(outer)]), x.shape[axis], step.decomposes)
        result, labels = build.apply(Gather(axis), x, rows), [*rest[:axis], *index_axes, *rest[axis:]]
    else:
        leading = [*batched, *indexed] == list(range(len(batched) + len(indexed)))
        if not leading or list(numbers.start_indices_batching_dims) != outer[: len(batched)]:
            return None
        result, labels = build.apply(GatherNd(len(batched)), x, _not_negative(indices)), [*index_axes, *rest]
    units = [axis for axis in indexed if axis not in dropped]
    offsets = dict(zip(numbers.offset_dims, sorted([*rest, *units]), strict=True))
    others = iter(index_axes)
    order = [offsets[axis] if axis in offsets else next(others) for axis in range(len(offsets) + len(outer))]
    dims = dict(zip(labels, result.shape, strict=True))
    result = build.transpose(result, (labels.index(label) for label in order if label in dims))
    return build.reshape(result, (dims.get(label, 1) for label in order))


def _one(dim: Dim, like: Node) -> Node:
    return as_node(np.array(dim, object), like.dtype)


def _rows(indices: Node, count: Dim, decomposes: bool) -> Node:
    if not decomposes:
        return _not_negative(indices)
    # ONNX fails on an index past the end.
    last = as_node(np.array(count - 1, object), INT64)
    return build.call("min", _not_negative(build.convert(indices, INT64)), last)
