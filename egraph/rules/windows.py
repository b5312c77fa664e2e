"""Windows that are larger than their input lose the taps that only ever see padding."""

from collections.abc import Sequence
from dataclasses import replace

from egraph.core.rule import Family, Stage
from egraph.core.sketch import Sketch
from tensor_ir import build
from tensor_ir.graph import Node
from tensor_ir.ops.window import Conv, Pool, Sweep, clipped
from tensor_ir.types import FLOAT32, is_float

FAMILY = Family("algorithm", Stage.ALGEBRA)


def _clip(x: Node, axes: Sequence[int], sweeps: Sequence[Sweep]) -> tuple[Node, tuple[Sweep, ...], list[int]]:
    """What is still read of x, the shorter sweeps, and the first tap that each keeps."""
    parts = [clipped(sweep, x.shape[axis]) for axis, sweep in zip(axes, sweeps, strict=True)]
    for axis, part in zip(axes, parts, strict=True):
        x = build.slice_axis(x, axis, part.start, part.size)
    return x, tuple(part.sweep for part in parts), [part.first_tap for part in parts]


def _mean_pool(s: Sketch, *sweeps: Sweep) -> Node:
    return build.apply(Pool("mean", (Sweep(), *sweeps)), s.x("b 3 4"))


@FAMILY.rule(
    "(pool:op x)",
    exact=False,
    fires=lambda s: _mean_pool(s, Sweep(9, 9, 0, 6), Sweep(5, 1, 5, 5, 3)),
    holds_back=lambda s: _mean_pool(s, Sweep(5, 1, 2, 2), Sweep(2, 2)),
)
def clip_pool_window(op: Pool, x: Node) -> Node | None:
    """pool(x) = pool(x) without the taps that see only padding"""
    part, sweeps, _ = _clip(x, range(x.rank), op.sweeps)
    if sweeps == op.sweeps:
        return None
    if op.reducer != "mean":
        return build.apply(Pool(op.reducer, sweeps), part)
    if not is_float(x.dtype):
        return None
    # The dropped taps still count, and in half precision the sum or their number may overflow.
    total = build.apply(Pool("sum", sweeps), build.convert(part, FLOAT32) if x.dtype.itemsize < 4 else part)
    return build.convert(build.div(total, float(op.window_size)), x.dtype)


@FAMILY.rule(
    "(conv:op x kernel)",
    exact=False,
    fires=lambda s: s.conv(s.x("b c 4 2"), s.x("o c 3 7"), Sweep(3, 1, 6, 6, 6), Sweep(7, 2, 3, 3)),
    holds_back=lambda s: s.conv(s.x("b c 4 2"), s.x("o c 3 3"), Sweep(3, 1, 3, 3, 3), Sweep(3, 1, 1, 1)),
)
def clip_conv_window(op: Conv, x: Node, kernel: Node) -> Node | None:
    """conv(x, k) = conv(x, k without the taps that see only padding)"""
    if op.spread:
        return None
    part, sweeps, first_taps = _clip(x, op.layout[2:], op.sweeps)
    if sweeps == op.sweeps:
        return None
    for axis, first, sweep in zip(op.kernel_layout[2:], first_taps, sweeps, strict=True):
        kernel = build.slice_axis(kernel, axis, first, sweep.size)
    return build.apply(replace(op, sweeps=sweeps), part, kernel)
