"""The padded forms of the ops that combine elements: reductions, matmuls and windows."""

import math
from dataclasses import replace

from lowering.padding.forms import applied, pads, surrounded
from lowering.padding.values import Axis, Padded, Padder, Run, is_full, replaced, room_of, size_of
from tensor_ir import build
from tensor_ir.dims import Dim, Shape, product, static
from tensor_ir.graph import Node
from tensor_ir.ops.byte_dot import ByteDot
from tensor_ir.ops.composite import LayerNorm, LogSoftmax, OverAxes, RmsNorm, Softmax
from tensor_ir.ops.dot import Dot
from tensor_ir.ops.fourier import Fourier
from tensor_ir.ops.reduction import ArgReduce, ArgSort, Cumulative, Reduce, TopK, neutral_element
from tensor_ir.ops.window import Conv, Pool, Sweep
from tensor_ir.types import FLOAT32, is_float

_ONE: Axis = (Run(1, 1),)


def _widened(x: Padded) -> Padded:
    return Padded(build.convert(x.node, FLOAT32), x.axes) if x.node.dtype.itemsize < 4 else x


@pads(Reduce)
def _reduce(p: Padder, op: Reduce, shape: Shape, x: Padded) -> Padded:
    axes = tuple(_ONE if axis in op.axes else own for axis, own in enumerate(x.axes))
    if all(is_full(x.axes[axis]) for axis in op.axes):
        return applied(op, [x], axes)
    if op.reducer != "mean":
        return applied(op, [p.masked(x, op.axes, neutral_element(op.reducer, x.node.dtype))], axes)
    total = Node(replace(op, reducer="sum"), [p.masked(_widened(x), op.axes, 0).node])
    count = build.convert(p.value(product(map(x.size, op.axes))), total.dtype)
    return Padded(build.convert(build.div(total, count), x.node.dtype), axes)


@pads(ArgReduce, Cumulative)
def _scan(p: Padder, op: ArgReduce | Cumulative, shape: Shape, x: Padded) -> Padded:
    x = p.masked(p.plain(x, op.axis), [op.axis], neutral_element(op.reducer, x.node.dtype))
    return applied(op, [x], x.axes if isinstance(op, Cumulative) else replaced(x.axes, op.axis, _ONE))


@pads(ArgSort, TopK)
def _sort(p: Padder, op: ArgSort | TopK, shape: Shape, x: Padded) -> Padded:
    # The sort is stable, so the padding also comes after its equals. NaNs count as the largest.
    dtype, (run,) = x.node.dtype, p.axis(shape[op.axis])
    last = math.nan if is_float(dtype) and not op.descending else neutral_element(("min", "max")[op.descending], dtype)
    x = p.masked(p.resized(x, op.axis, Run(x.size(op.axis), max(x.room(op.axis), run.room))), [op.axis], last)
    if isinstance(op, ArgSort):
        return applied(op, [x], x.axes)
    return applied(replace(op, count=run.room), [x], replaced(x.axes, op.axis, (run,)))


@pads(Softmax, LogSoftmax)
def _softmax(p: Padder, op: OverAxes, shape: Shape, x: Padded) -> Padded:
    return applied(op, [p.masked(x, op.axes, -math.inf)], x.axes)


@pads(RmsNorm, LayerNorm, Fourier)
def _across_padding(p: Padder, op: OverAxes | Fourier, shape: Shape, x: Padded) -> Padded | None:
    axes = [op.axis] if isinstance(op, Fourier) else op.axes
    return applied(op, [x], x.axes) if all(is_full(x.axes[axis]) for axis in axes) else None


@pads(Dot, ByteDot)
def _dot(p: Padder, op: Dot | ByteDot, shape: Shape, a: Padded, b: Padded) -> Padded:
    dot = op if isinstance(op, Dot) else op.dot
    sides = dot.left, dot.right
    operands, layouts = p.aligned([a, b], sides)
    # On both sides, as zero times a NaN is not zero.
    operands = [p.masked(x, map(side.index, dot.summed), 0) for x, side in zip(operands, sides, strict=True)]
    return applied(op, operands, (layouts[label] for label in range(dot.rank)))


def _swept(p: Padder, x: Padded, op: Pool, shape: Shape, fill: float) -> tuple[Padded, tuple[Sweep, ...], list[Axis]]:
    """The operand and the sweeps for a pool, and the axes of its result."""
    sweeps, axes = list(op.sweeps), list(x.axes)
    for axis, sweep in enumerate(op.sweeps):
        if sweep != Sweep():
            x, sweeps[axis], axes[axis] = _along(p, x, axis, sweep, shape[axis], fill)
    return x, tuple(sweeps), axes


def _along(
    p: Padder, x: Padded, axis: int, sweep: Sweep, count: Dim, fill: float, gap: int = 1
) -> tuple[Padded, Sweep, Axis]:
    x, (least, low) = p.plain(x, axis), p.span(sweep.low)
    if least != low:
        reach = _reach(p, sweep, count)
        x, low = surrounded(p, x, axis, sweep.low, Run(reach, reach), fill), 0
    elif sweep.high != 0 or gap > 1:
        x = p.masked(x, [axis], fill)
    return x, *with_room(p, sweep, low, (x.room(axis) - 1) * gap + 1, count)


def _reach(p: Padder, sweep: Sweep, count: Dim) -> int:
    return (room_of(p.axis(count)) - 1) * sweep.stride + (sweep.size - 1) * sweep.dilation + 1


def with_room(p: Padder, sweep: Sweep, low: int, length: int, count: Dim) -> tuple[Sweep, Axis]:
    """A sweep of fixed sizes over this padded length that has room for `count` positions, and the axis of those."""
    high = sweep.high if isinstance(sweep.high, int) else 0
    sweep = replace(sweep, low=low, high=max(high, _reach(p, sweep, count) - low - length))
    return sweep, (Run(size_of(p.axis(count)), *static([sweep.positions(length)])),)


@pads(Pool)
def _pool(p: Padder, op: Pool, shape: Shape, x: Padded) -> Padded:
    fill = neutral_element("max" if op.reducer == "max" else "sum", x.node.dtype)
    masked, sweeps, axes = _swept(p, x, op, shape, fill)
    if op.reducer != "mean_inside" or masked.node is x.node:
        return applied(Pool(op.reducer, sweeps), [masked], axes)
    total = Node(Pool("sum", sweeps), [_widened(masked).node])
    spans = tuple(_ONE if sweep == Sweep() else own for sweep, own in zip(op.sweeps, x.axes, strict=True))
    ones, _, _ = _swept(p, Padded(build.full([*map(room_of, spans)], 1, total.dtype), spans), op, shape, 0)
    return Padded(build.convert(build.div(total, Node(Pool("sum", sweeps), [ones.node])), x.node.dtype), tuple(axes))


@pads(Conv)
def _conv(p: Padder, op: Conv, shape: Shape, x: Padded, kernel: Padded) -> Padded | None:
    (_, channels, *spatial), (features, depth, *_) = op.layout, op.kernel_layout
    if (op.groups > 1 and not kernel.is_full) or (op.spread and any(not isinstance(s.low, int) for s in op.sweeps)):
        return None
    kernel = p.plain(kernel, depth)
    x = p.resized(x, channels, Run(kernel.size(depth) * op.groups, kernel.room(depth) * op.groups))
    x, kernel = p.masked(x, [channels], 0), p.masked(kernel, [depth], 0)
    sweeps, axes = list(op.sweeps), list(replaced(x.axes, channels, kernel.axes[features]))
    for place, (axis, gap) in enumerate(zip(spatial, op.spread or [1] * len(spatial), strict=True)):
        x, sweeps[place], axes[axis] = _along(p, x, axis, sweeps[place], shape[axis], 0, gap)
    return applied(replace(op, sweeps=tuple(sweeps)), [x, kernel], axes)
