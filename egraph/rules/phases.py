"""Transposed convolutions as plain ones, which multiply none of the inserted zeros.

With its input spread `gap` apart, every gap-th result along an axis meets the same taps. Those results are a phase.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

from egraph.core.rule import Family, Stage
from egraph.core.sketch import Sketch
from tensor_ir import build
from tensor_ir.build import reshape, transpose
from tensor_ir.dims import Dim, Shape, is_static, static
from tensor_ir.graph import Node
from tensor_ir.ops.window import Conv, Sweep, channels_last

FAMILY = Family("algorithm", Stage.SCHEDULE)

MAX_SEPARATE_PHASES = 64
"""Each is a convolution of its own, for the search to rewrite and for XLA to compile."""
FEW_PHASES = 8

T = TypeVar("T")


def _has_phases(op: Conv) -> bool:
    simple = all(sweep.stride == 1 and is_static((sweep.low, sweep.high)) for sweep in op.sweeps)
    return bool(op.spread) and op.layout == channels_last(len(op.layout)) and simple


def _is_dilated(op: Conv) -> bool:
    return any(sweep.dilation > 1 for sweep in op.sweeps)


def _interleaved(first: Iterable[T], second: Iterable[T]) -> list[T]:
    return [item for pair in zip(first, second, strict=True) for item in pair]


def _woven(phases: Node, gaps: Sequence[int], groups: int, skipped: Sequence[int], shape: Shape) -> Node:
    """The result, from channels in the order (group, phase, channel of the group)."""
    (batch, *lengths, _), count = phases.shape, len(gaps)
    grouped = [groups] * (groups > 1)
    phases = reshape(phases, (batch, *lengths, *grouped, *gaps, shape[-1] // groups))
    last = phases.rank - 1
    spatial = _interleaved(range(1, count + 1), range(last - count, last))
    whole = transpose(phases, (0, *spatial, *range(count + 1, last - count), last))
    whole = reshape(whole, (batch, *(length * gap for length, gap in zip(lengths, gaps, strict=True)), shape[-1]))
    return build.slice_(whole, (0, *skipped, 0), shape, [1] * len(shape))


def _upsampling(s: Sketch, dilation: int) -> Node:
    sweeps = Sweep(4, 1, 2, 2), Sweep(3, 1, 0, 4, dilation)
    return build.apply(Conv(sweeps, 2, channels_last(4), (0, 1, 2, 3), spread=(2, 3)), s.x("b 3 2 4"), s.x("4 2 4 3"))


@FAMILY.rule(
    "(conv:op x kernel)", exact=False, fires=lambda s: _upsampling(s, 1), holds_back=lambda s: _upsampling(s, 2)
)
def transposed_conv_by_phases(root: Node, op: Conv, x: Node, kernel: Node) -> Node | None:
    """transposed_conv(x, k) = interleave(conv(x, k's taps by phase)), which multiplies none of the inserted zeros"""
    if not _has_phases(op) or _is_dilated(op) or (op.groups > 1 and not is_static(kernel.shape)):
        return None
    count, gaps, groups = len(op.sweeps), op.spread, op.groups
    sweeps, skipped = zip(*map(_shared_sweep, op.sweeps, gaps), strict=True)
    kernel = _taps_by_phase(op, kernel, [sweep.size for sweep in sweeps])
    *rows, phases, width = kernel.shape
    conv = Conv(sweeps, groups, op.layout, (count + 1, count, *range(count)))
    if groups > 1 and rows[-1] == 1:
        # With a copy of the channels for each phase it stays depthwise, and each phase's channels stay together.
        copies = build.broadcast(reshape(x, (*x.shape[:-1], 1, groups)), (*x.shape[:-1], phases, groups))
        x = reshape(copies, (*x.shape[:-1], phases * groups))
        conv, groups = replace(conv, groups=math.prod(gaps) * groups), 1
    elif groups > 1:
        kernel = reshape(kernel, (*rows, phases, groups, width // groups))
        kernel = transpose(kernel, (*range(count + 1), count + 2, count + 1, count + 3))
    return _woven(build.apply(conv, x, reshape(kernel, (*rows, phases * width))), gaps, groups, skipped, root.shape)


def _shared_sweep(sweep: Sweep, gap: int) -> tuple[Sweep, int]:
    """The sweep that computes all `gap` phases of an axis at once, and how many leading results are spare."""
    low, high = static((sweep.low, sweep.high))
    spare, size = gap - 1 - low % gap, -(-sweep.size // gap)
    after = -(-(low + high - sweep.size + 2 + spare) // gap) - low // gap + size - 2
    return Sweep(size, 1, low // gap, max(after, 0)), spare


def _taps_by_phase(op: Conv, kernel: Node, sizes: Sequence[int]) -> Node:
    """The kernel as (*sizes, input channel, phase, output channel), with zeros where a phase has fewer taps."""
    count, gaps = len(sizes), op.spread
    features, depth, *window = op.kernel_layout
    kernel = transpose(kernel, (*window, depth, features))
    *given, channels, width = kernel.shape
    missing = (size * gap - taps for size, gap, taps in zip(sizes, gaps, given, strict=True))
    kernel = build.pad(kernel, [0] * kernel.rank, (*missing, 0, 0))
    kernel = reshape(kernel, (*_interleaved(sizes, gaps), channels, width))
    for axis, gap in enumerate(gaps):
        kernel = build.slice_axis(kernel, 2 * axis + 1, gap - 1, gap, -1)
    kernel = transpose(kernel, (*range(0, 2 * count + 1, 2), *range(1, 2 * count + 2, 2)))
    return reshape(kernel, (*sizes, channels, math.prod(gaps), width))


class _Phase(NamedTuple):
    """One phase of one axis: the taps that it meets, their sweep, and how many leading results are spare."""

    taps: range
    sweep: Sweep
    spare: int


def _phases(sweep: Sweep, gap: int) -> list[_Phase | None]:
    """None stands for a phase that meets only zeros."""
    (low, high), shared = static((sweep.low, sweep.high)), math.gcd(gap, sweep.dilation)
    growth = -(-(low + high + 1 - (sweep.size - 1) * sweep.dilation) // gap) - 1
    phases: list[_Phase | None] = [None] * gap
    for first in range(min(gap // shared, sweep.size)):
        taps, dilation = range(first, sweep.size, gap // shared), sweep.dilation // shared
        before, phase = divmod(low - first * sweep.dilation, gap)
        after = growth + (len(taps) - 1) * dilation - before
        own = Sweep(len(taps), 1, max(before, 0), max(after, 0), dilation if len(taps) > 1 else 1)
        phases[phase] = _Phase(taps, own, max(-before, 0))
    return phases


def _convolve_phase(op: Conv, x: Node, kernel: Node, axes: Sequence[_Phase | None], shape: Sequence[Dim]) -> Node:
    parts = list(filter(None, axes))
    if len(parts) < len(axes):
        return build.full(shape, 0, x.dtype)
    for axis, (taps, _, _) in zip(op.kernel_layout[2:], parts, strict=True):
        kernel = build.slice_axis(kernel, axis, taps.start, len(taps), taps.step)
    result = build.apply(replace(op, sweeps=tuple(part.sweep for part in parts), spread=()), x, kernel)
    return build.slice_(result, (0, *(part.spare for part in parts), 0), shape, [1] * x.rank)


@FAMILY.rule(
    "(conv:op x kernel)", exact=False, fires=lambda s: _upsampling(s, 2), holds_back=lambda s: _upsampling(s, 1)
)
def transposed_conv_phase_by_phase(root: Node, op: Conv, x: Node, kernel: Node) -> Node | None:
    """transposed_conv(x, k) = interleave(conv(x, the taps of k that a phase meets) for each phase)"""
    count = math.prod(op.spread)
    if not _has_phases(op) or count > MAX_SEPARATE_PHASES or 0 in root.shape:
        return None
    uneven = any(sweep.size % gap for sweep, gap in zip(op.sweeps, op.spread, strict=True))
    if not _is_dilated(op) and not (uneven and count <= FEW_PHASES):
        return None  # One convolution computes all the phases, and wastes little or nothing.
    batch, *lengths, width = root.shape
    shape = (batch, *((length + gap - 1) // gap for length, gap in zip(lengths, op.spread, strict=True)), width)
    every = itertools.product(*map(_phases, op.sweeps, op.spread))
    phases = build.concat([_convolve_phase(op, x, kernel, axes, shape) for axes in every], x.rank - 1)
    return _woven(phases, op.spread, 1, [0] * len(lengths), root.shape)
