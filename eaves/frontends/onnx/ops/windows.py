"""Convolutions, and the window attributes that they share with pools."""

from collections.abc import Sequence
from dataclasses import replace

from eaves.frontends.onnx.ops.common import along, flip, replace_axis
from eaves.frontends.onnx.scope import Call, converts, fixed
from tensor_ir import build
from tensor_ir.dims import Dim, at_most, maximum, product
from tensor_ir.graph import Node
from tensor_ir.ops.base import require
from tensor_ir.ops.window import Conv, Pool, Sweep

_MAX_FOLDED_WORK = 1 << 18
_PADDINGS = {name: name for name in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")} | {"": "NOTSET"}


def stated_sweeps(call: Call, rank: int, kernel: Sequence[int]) -> list[Sweep]:
    """The sweeps that the attributes give, before `auto_pad`."""
    strides, dilations = (call.attr(name) or [1] * rank for name in ("strides", "dilations"))
    pads = call.attr("pads") or [0] * 2 * rank
    fits = rank > 0 and len(kernel) == len(strides) == len(dilations) == rank and len(pads) == 2 * rank
    require(fits, "its kernel, strides, dilations and pads do not all have {} spatial axes", rank)
    require(min((*kernel, *strides, *dilations)) > 0, "its kernel, strides and dilations must be positive")
    return list(map(Sweep, kernel, strides, pads[:rank], pads[rank:], dilations))


def reach(sweep: Sweep) -> int:
    return (sweep.size - 1) * sweep.dilation + 1


def _shared_out(total: Dim, padding: str) -> dict[str, Dim]:
    low = total // 2 if padding == "SAME_UPPER" else total - total // 2
    return {"low": low, "high": total - low}


def sweeps_of(call: Call, x: Node, kernel: Sequence[int]) -> list[Sweep]:
    sweeps, padding = stated_sweeps(call, x.rank - 2, kernel), call.choice("auto_pad", _PADDINGS, "NOTSET")
    if padding == "NOTSET":
        return sweeps
    if padding == "VALID":
        return [replace(sweep, low=0, high=0) for sweep in sweeps]
    totals = (
        maximum((length - 1) // sweep.stride * sweep.stride + reach(sweep) - length, 0)
        for sweep, length in zip(sweeps, x.shape[2:], strict=True)
    )
    return [replace(sweep, **_shared_out(total, padding)) for sweep, total in zip(sweeps, totals, strict=True)]  # type: ignore[arg-type]


def slide(op: Conv | Pool, x: Node, *kernel: Node) -> Node:
    """Apply a window op. Folding one pads and copies its operand for each tap, so only small ones fold."""
    copies = product(sweep.size * (1 + sweep.low + sweep.high) for sweep in op.sweeps)
    work = product(x.shape) * copies * product(op.spread if isinstance(op, Conv) else ())
    return build.apply(op, x, *kernel) if at_most(work, _MAX_FOLDED_WORK) else Node(op, [x, *kernel])


def convolve(call: Call, x: Node, kernel: Node) -> Node:
    layout = tuple(range(x.rank))
    sweeps = tuple(sweeps_of(call, x, fixed(kernel.shape[2:])))
    return slide(Conv(sweeps, call.attr("group"), layout, layout), x, kernel)


def with_bias(x: Node, bias: Node | None) -> Node:
    return build.add(x, along(bias, 1, x.rank)) if bias else x


converts("Conv")(lambda call: with_bias(convolve(call, call[0], call[1]), call.optional(2)))


@converts("ConvTranspose")
def _conv_transpose(call: Call) -> Node:
    x, kernel, groups = call[0], call[1], call.attr("group")
    rank = x.rank - 2
    stated, padding = stated_sweeps(call, rank, fixed(kernel.shape[2:])), call.choice("auto_pad", _PADDINGS)
    extras, wanted = call.attr("output_padding") or [0] * rank, (call.attr("output_shape") or [None] * rank)[-rank:]
    require(len(extras) == len(wanted) == rank and groups > 0, "its attributes do not fit {}", x.type)
    require(0 not in x.shape[2:], "{} has an empty spatial axis", x.type)
    margins = []
    for sweep, length, extra, size in zip(stated, x.shape[2:], extras, wanted, strict=True):
        cut = {"low": sweep.low, "high": sweep.high} if padding == "NOTSET" else {"low": 0, "high": 0}
        if size is not None or padding.startswith("SAME"):
            full = (length - 1) * sweep.stride + reach(sweep) + extra
            excess = full - (length * sweep.stride if size is None else size)
            cut = _shared_out(maximum(excess, 0), padding)
            extra += maximum(-excess, 0) if size is not None else 0
        margins.append((reach(sweep) - 1 - cut["low"], reach(sweep) - 1 - cut["high"] + extra))
    # (groups * in, out, ...) becomes (groups * out, in, ...), mirrored.
    depth, features, *window = kernel.shape
    if groups == 1:
        kernel = build.transpose(kernel, (1, 0, *range(2, kernel.rank)))
    else:
        grouped = build.transpose(replace_axis(kernel, 0, (groups, depth // groups)), (0, 2, 1, *range(3, rank + 3)))
        kernel = build.reshape(grouped, (groups * features, depth // groups, *window))
    for axis in range(2, kernel.rank):
        kernel = flip(kernel, axis)
    sweeps = tuple(
        Sweep(sweep.size, 1, maximum(low, 0), maximum(high, 0), sweep.dilation)
        for sweep, (low, high) in zip(stated, margins, strict=True)
    )
    layout, spread = tuple(range(x.rank)), tuple(sweep.stride for sweep in stated)
    result = slide(Conv(sweeps, groups, layout, layout, spread if max(spread) > 1 else ()), x, kernel)
    for axis, (low, high) in enumerate(margins, 2):
        start = maximum(-low, 0)
        result = build.slice_axis(result, axis, start, result.shape[axis] - start - maximum(-high, 0))
    return with_bias(result, call.optional(2))
