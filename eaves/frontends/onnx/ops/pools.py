"""Pools, and the ops that put windows back in place."""

import math
from collections.abc import Sequence
from dataclasses import replace

from eaves.frontends.onnx.ops.common import iota, require_rank, scalar, select, stack, unsqueeze, widen
from eaves.frontends.onnx.ops.shapes import target_shape
from eaves.frontends.onnx.ops.windows import reach, slide, stated_sweeps, sweeps_of
from eaves.frontends.onnx.scope import Call, CannotConvertError, converts, fixed
from tensor_ir import build
from tensor_ir.dims import Dim, at_most, maximum, minimum, product
from tensor_ir.graph import Node
from tensor_ir.ops.base import require
from tensor_ir.ops.indexing import Scatter
from tensor_ir.ops.window import Pool, Sweep, taps

_MAX_TAPS = 4096


def _rounded_up(sweep: Sweep, length: Dim) -> Sweep:
    """Room for a last window that sticks out, unless it would start in the padding."""
    count = (length + sweep.low + sweep.high - reach(sweep) + sweep.stride - 1) // sweep.stride + 1
    starts_inside = (length + sweep.low - 1) // sweep.stride + 1
    count = minimum(count, starts_inside)
    return replace(sweep, high=maximum((count - 1) * sweep.stride + reach(sweep) - length - sweep.low, 0))


def _overhang(sweep: Sweep, length: Dim) -> Dim:
    """By how much the first window is larger than the padded input."""
    return reach(sweep) - length - sweep.low - sweep.high


def _rounded_to_zero(sweep: Sweep, length: Dim) -> Sweep:
    """ONNX's shape inference and ONNX Runtime truncate, so a window that overhangs by less than a stride counts."""
    overhang = _overhang(sweep, length)
    counts = isinstance(overhang, int) and 0 < overhang < sweep.stride and length != 0
    return replace(sweep, high=sweep.high + overhang) if counts else sweep


def doubtful_axes(call: Call) -> list[int]:
    """Those of a pool's axes on which a runtime may give another size than the converter does."""
    if call.label not in ("MaxPool", "AveragePool", "LpPool"):
        return []
    same = call.attr("auto_pad", "").startswith("SAME")

    def doubtful(sweep: Sweep, length: Dim) -> bool:
        if same:
            return reach(sweep) > sweep.size  # ONNX Runtime pads as if there were no dilation.
        may_overhang = not isinstance(length, int) and not at_most(_overhang(sweep, 1), 0)
        return may_overhang and sweep.stride > 1 and not call.attr("ceil_mode")

    sweeps = zip(_pool_sweeps(call)[0], call[0].shape[2:], strict=True)
    return [axis for axis, each in enumerate(sweeps, 2) if doubtful(*each)]


def _pool_sweeps(call: Call) -> tuple[list[Sweep], list[Sweep]]:
    """The sweeps with the stated padding, and with what rounding the number of windows adds to it."""
    x = call[0]
    sweeps = sweeps_of(call, x, call.attr("kernel_shape"))
    return sweeps, list(map(_rounded_up if call.attr("ceil_mode") else _rounded_to_zero, sweeps, x.shape[2:]))


def _pool(reducer: str, x: Node, sweeps: Sequence[Sweep]) -> Node:
    return slide(Pool(reducer, (Sweep(), Sweep(), *sweeps)), x)


def _flat_places(shape: Sequence[Dim], order: Sequence[int]) -> Node:
    """Each element's place in memory, were the axes stored in this order."""
    stored = build.reshape(iota(product(shape)), [shape[axis] for axis in order])
    return build.transpose(stored, map(list(order).index, range(len(shape))))


def _places_of_maxima(call: Call, peaks: Node, sweeps: list[Sweep]) -> Node:
    x, sweeps = call[0], [Sweep(), Sweep(), *sweeps]
    if math.prod(sweep.size for sweep in sweeps) > _MAX_TAPS:
        raise CannotConvertError(f"it gives indices for a window of more than {_MAX_TAPS} elements")
    order = (0, 1, *range(2, x.rank)[:: -1 if call.attr("storage_order") else 1])
    margins = [sweep.low for sweep in sweeps], [sweep.high for sweep in sweeps]
    values, places = build.pad(x, *margins), build.pad(_flat_places(x.shape, order), *margins, -1)
    found = scalar(-1)
    for tap in reversed(list(taps(sweeps, peaks.shape))):
        place = build.apply(tap, places)
        hit = build.call("and", build.call("eq", build.apply(tap, values), peaks), build.call("ge", place, 0))
        found = select(hit, place, found)
    return found


@converts("MaxPool")
def _max_pool(call: Call) -> list[Node]:
    sweeps = _pool_sweeps(call)[1]
    peaks = _pool("max", call[0], sweeps)
    return [peaks, _places_of_maxima(call, peaks, sweeps)] if call.wants(1) else [peaks]


@converts("AveragePool")
def _average_pool(call: Call) -> Node:
    x, (stated, sweeps) = call[0], _pool_sweeps(call)
    if all((sweep.low, sweep.high) == (0, 0) for sweep in sweeps):
        return _pool("mean", x, sweeps)
    if not call.attr("count_include_pad"):
        return _pool("mean_inside", x, sweeps)
    if stated == sweeps:
        return _pool("mean", x, sweeps)
    if any(sweep.dilation > 1 for sweep in sweeps):
        raise CannotConvertError("runtimes disagree on how to count a dilated window that sticks out")
    # The stated padding counts, but not the room that rounding up adds.
    beyond = [maximum(sweep.high - own.high, 0) for own, sweep in zip(stated, sweeps, strict=True)]
    high = [sweep.high - extra for sweep, extra in zip(sweeps, beyond, strict=True)]
    padded = build.pad(x, (0, 0, *(sweep.low for sweep in sweeps)), (0, 0, *high))
    return _pool(
        "mean_inside", padded, [replace(s, low=0, high=extra) for s, extra in zip(sweeps, beyond, strict=True)]
    )


@converts("LpPool", "GlobalLpPool")
def _lp_pool(call: Call) -> Node:
    x, order = widen(call[0]), call.attr("p")
    require(order > 0, "p must be positive")
    powers = build.call("pow", build.call("abs", x), order)
    if call.op_type == "LpPool":
        total = _pool("sum", powers, _pool_sweeps(call)[1])
    else:
        total = build.reduce("sum", powers, range(2, x.rank))
    return build.convert(build.call("pow", total, 1 / order), call[0].dtype)


@converts("MaxUnpool")
def _max_unpool(call: Call) -> Node:
    x, places = call[0], call[1]
    sweeps = zip(stated_sweeps(call, x.rank - 2, call.attr("kernel_shape")), x.shape[2:], strict=True)
    shape = [*x.shape[:2], *((length - 1) * s.stride + s.size - s.low - s.high for s, length in sweeps)]
    shape = target_shape(call, 2) if call.optional(2) else shape
    flat = build.apply(Scatter(), build.full([product(shape)], 0, x.dtype), unsqueeze(places, places.rank), x)
    return build.reshape(flat, shape)


@converts("Col2Im")
def _columns_to_image(call: Call) -> Node:
    x, image, block = call[0], target_shape(call, 1), fixed(call.dims(2))
    require_rank(x, 3)
    rank = len(image)
    sweeps = stated_sweeps(call, rank, block)
    counts = [sweep.positions(length) for sweep, length in zip(sweeps, image, strict=True)]
    padded = [sweep.low + length + sweep.high for sweep, length in zip(sweeps, image, strict=True)]
    places = [
        build.add(
            build.mul(iota(sweep.size, axis, 2 * rank), sweep.dilation),
            build.mul(iota(counts[axis], rank + axis, 2 * rank), sweep.stride),
        )
        for axis, sweep in enumerate(sweeps)
    ]
    lead = x.shape[0], x.shape[1] // math.prod(block)
    updates = build.transpose(build.reshape(x, (*lead, *block, *counts)), (*range(2, 2 + 2 * rank), 0, 1))
    total = build.apply(Scatter("add"), build.full((*padded, *lead), 0, x.dtype), stack(places, 2 * rank), updates)
    inner = build.slice_(total, (*(sweep.low for sweep in sweeps), 0, 0), (*image, *lead), [1] * (rank + 2))
    return build.transpose(inner, (rank, rank + 1, *range(rank)))
