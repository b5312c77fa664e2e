"""Fourier transforms and mel filters. The windows come from the standard's function bodies."""

import numpy as np

from eaves.frontends.onnx.ops.common import along, flip, iota, require_rank, unsqueeze, widen
from eaves.frontends.onnx.scope import Call, converts, fixed, normal_axis, require_plannable
from eaves.frontends.onnx.types import dtype_of
from tensor_ir import build
from tensor_ir.dims import Dim, maximum
from tensor_ir.graph import Node
from tensor_ir.ops.base import require
from tensor_ir.ops.fourier import Fourier
from tensor_ir.ops.indexing import Gather


def _fitted(x: Node, axis: int, length: Dim) -> Node:
    """Cut or padded with zeros to a length."""
    missing = [maximum(length - dim, 0) if each == axis else 0 for each, dim in enumerate(x.shape)]
    return build.slice_axis(build.pad(x, [0] * x.rank, missing), axis, 0, length)


def _as_complex(x: Node) -> Node:
    require(x.rank > 1 and fixed(x.shape[-1:]) in ((1,), (2,)), "the last dim of {} must be 1 or 2", x.type)
    return _fitted(widen(x), x.rank - 1, 2)


def _forward(call: Call, x: Node, axis: int) -> Node:
    spectrum = build.apply(Fourier(axis), x)
    return _fitted(spectrum, axis, x.shape[axis] // 2 + 1) if call.attr("onesided") else spectrum


@converts("DFT")
def _dft(call: Call) -> Node:
    x = _as_complex(call[0])
    axis = normal_axis(call.number(2) if call.optional(2) else call.attr("axis", -2), x.rank)
    to_real = call.attr("inverse") and call.attr("onesided")
    length = call.dim(1) if call.optional(1) else 2 * x.shape[axis] - 2 if to_real else x.shape[axis]
    require(axis < x.rank - 1 and not (isinstance(length, int) and length < 1), "it cannot transform {}", x.type)
    if to_real:
        half = _fitted(x, axis, length // 2 + 1)
        mirrored = flip(build.slice_axis(half, axis, 1, (length - 1) // 2), axis)
        x = build.concat([half, build.mul(mirrored, build.constant([1, -1], x.dtype))], axis)
        result = _fitted(build.apply(Fourier(axis, inverse=True), x), x.rank - 1, 1)
    elif call.attr("inverse"):
        result = build.apply(Fourier(axis, inverse=True), _fitted(x, axis, length))
    else:
        result = _forward(call, _fitted(x, axis, length), axis)
    return build.convert(result, call[0].dtype)


@converts("STFT")
def _stft(call: Call) -> Node:
    require_rank(call[0], 2, 3)
    x, window = _as_complex(call[0] if call[0].rank == 3 else unsqueeze(call[0], 2)), call.optional(2)
    window = window and along(widen(window), 2, 4)
    (step,) = fixed([call.dim(1)])
    length = call.dim(3) if call.optional(3) else window.shape[2] if window else x.shape[1]
    fits = all(dim > 0 for dim in (step, length, x.shape[1] - length + 1) if isinstance(dim, int))
    require(fits, "frames of {} every {} do not fit {}", length, step, x.type)
    starts = build.mul(iota((x.shape[1] - length) // step + 1, 0, 2), step)
    frames = build.apply(Gather(1), x, build.add(starts, iota(length, 1, 2)))
    return build.convert(_forward(call, build.mul(frames, window) if window else frames, 2), call[0].dtype)


@converts("MelWeightMatrix")
def _mel_weights(call: Call) -> Node:
    count, length, rate, low, high = map(call.number, range(5))
    require(min(count, length, rate) > 0 and 0 <= low <= high <= rate, "its sizes or its band are out of range")
    require_plannable((length // 2 + 1) * count)
    low_mel, high_mel = (2595 * np.log10(1 + hertz / 700) for hertz in (low, high))
    mels = low_mel + np.arange(count + 2) * (high_mel - low_mel) / (count + 2)
    edges = (length + 1) * 700 * (10 ** (mels / 2595) - 1) // rate
    left, peak, right, bins = edges[:-2], edges[1:-1], edges[2:], np.arange(length // 2 + 1)[:, None]
    rising, falling = (bins - left) / np.maximum(peak - left, 1), (right - bins) / np.maximum(right - peak, 1)
    weights = np.where(bins == peak, 1, np.where(bins < peak, rising, falling).clip(0))
    return build.constant(weights, dtype_of(call.attr("output_datatype")))
