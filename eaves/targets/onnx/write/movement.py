"""Reshapes, slices and the other ops that move elements."""

from collections import defaultdict

from eaves.targets.onnx.write.builder import Builder, Values
from eaves.targets.onnx.write.reductions import reduced
from eaves.targets.onnx.write.sizes import literal_span
from eaves.targets.onnx.write.terms import Picked, Term
from tensor_ir.dims import Dim, is_static, minimum, static, symbol, symbols
from tensor_ir.graph import Node
from tensor_ir.ops.leaves import DimValues, Iota
from tensor_ir.ops.movement import Reshape, Slice
from tensor_ir.ops.reduction import Reduce
from tensor_ir.types import INT32, INT64, TensorType, TupleType
from tensor_ir.weights import Weight


def write_reshape(values: Values, node: Node) -> Term:
    builder, (x,) = values.builder, node.inputs
    if values.fused(node) is not None:
        with builder.origin((*x.sources, *node.sources)):
            if isinstance(x.op, Reduce) and node.shape == _without(x, x.op.axes):
                return reduced(builder, x.op.reducer, values.exact(x.inputs[0]), x.op.axes, keep=False)
            if picked := _picked_row(values, x):
                index = builder.scalar(picked[1], INT64)
                return builder.call("Gather", [values.exact(x.inputs[0]), index], node.type, axis=picked[0])
    if node.shape == (1,) * (node.rank - x.rank) + x.shape:
        return values.loose(x)
    return builder.reshape(values.exact(x), node.shape)


def _without(x: Node, axes: tuple[int, ...]) -> tuple[Dim, ...]:
    return tuple(dim for axis, dim in enumerate(x.shape) if axis not in axes)


def _picked_row(values: Values, node: Node) -> tuple[int, int] | None:
    """The axis and the index, for a slice of one element whose axis is then dropped."""
    reader, *others = values.readers[node] or [node]
    if not isinstance(node.op, Slice) or others or not isinstance(reader.op, Reshape) or values.fused(reader) is None:
        return None
    shape = node.inputs[0].shape
    match node.op.cut_axes(shape):
        case [axis] if node.shape[axis] == 1 and reader.shape == _without(node, (axis,)):
            start = node.op.starts[axis]
            index = start if isinstance(start, int) else start - shape[axis]
            return (axis, index) if isinstance(index, int) else None
    return None


def write_slice(values: Values, node: Node) -> Term:
    assert isinstance(node.op, Slice)
    builder, op, x = values.builder, node.op, values.exact(node.inputs[0])
    axes = op.cut_axes(x.shape)
    if not axes:
        return x
    spans = [_span(op.starts[axis], op.sizes[axis], op.steps[axis], x.shape[axis]) for axis in axes]
    starts, ends = zip(*spans, strict=True)
    if builder.opset.version < 10:
        return builder.call("Slice", [x], node.type, starts=static(starts), ends=static(ends), axes=tuple(axes))
    builder.sizes.note(x)
    operands = [x, builder.sizes.vector(starts), builder.sizes.vector(ends), builder.integers(axes)]
    if builder.opset.version == 10 and not is_static(x.shape[axis] for axis in axes):
        # Given constant bounds, ONNX infers that this version of Slice leaves a named dim as it was.
        operands[1] = builder.call("Identity", operands[1:2], operands[1].type)
    if any(op.steps[axis] != 1 for axis in axes):
        operands.append(builder.integers(op.steps[axis] for axis in axes))
    return builder.call("Slice", operands, node.type)


def _span(start: Dim, size: Dim, step: int, length: Dim) -> tuple[Dim, Dim]:
    if literal := literal_span(start, size, step, length):
        return literal
    end = start + size * step
    if step < 0:
        # The end may lie before the first element, which only a position counted from the back can say.
        # An empty slice runs from 0 to 0: a start before the first element would be clamped onto it.
        any_taken = minimum(size, 1)
        return (start - length) * any_taken, (end - length) * any_taken
    # Slice clamps by itself.
    return start, next((symbol(name) for name in sorted(symbols(end)) if minimum(symbol(name), length) == end), end)


def write_splits(values: Values, x: Node) -> None:
    """Slices that share out an axis of x between them are how the IR says Split, and are priced as one."""
    by_axis: dict[int, dict[Dim, Node]] = defaultdict(dict)
    for reader in values.readers[x]:
        if isinstance(reader.op, Slice) and not _picked_row(values, reader):
            match reader.op.cut_axes(x.shape):
                case [axis] if reader.op.steps[axis] == 1 and isinstance(size := reader.shape[axis], int) and size:
                    by_axis[axis].setdefault(reader.op.starts[axis], reader)
    for axis, by_start in by_axis.items():
        parts: list[Node] = []
        end: Dim = 0
        while end in by_start:
            parts.append(by_start[end])
            end = end + parts[-1].shape[axis]
        if end == x.shape[axis] and len(parts) > 1 and values.builder.opset.runs("Split", x.dtype):
            split = _split(values.builder, values.exact(x), axis, parts)
            for index, part in enumerate(parts):
                values.set(part, Picked(values.builder, part.type, split, index))


def _split(builder: Builder, x: Term, axis: int, parts: list[Node]) -> Term:
    sizes, type_ = static(part.shape[axis] for part in parts), TupleType(tuple(part.type for part in parts))
    with builder.origin(tuple(name for part in parts for name in part.sources)):
        if builder.opset.version < 13:
            return builder.call("Split", [x], type_, axis=axis, split=sizes)
        return builder.call("Split", [x, builder.integers(sizes)], type_, axis=axis)


def write_dim_values(builder: Builder, op: DimValues) -> Term:
    if is_static(op.values):
        return builder.weight(Weight.of(op.compute(op.type, [])))
    sizes = builder.sizes.vector(op.values) if op.type.rank else builder.sizes.scalar(op.values[0])
    return builder.cast(builder.reshape(sizes, op.type.shape), op.type.dtype)


def write_iota(builder: Builder, op: Iota) -> Term:
    dtype = op.dtype if op.dtype == INT32 and isinstance(op.length, int) else INT64
    limit = builder.scalar(op.length, dtype) if isinstance(op.length, int) else builder.sizes.scalar(op.length)
    operands = [builder.scalar(0, dtype), limit, builder.scalar(1, dtype)]
    return builder.cast(builder.call("Range", operands, TensorType(dtype, (op.length,))), op.dtype)
