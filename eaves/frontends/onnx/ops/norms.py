"""Softmax and the normalizations."""

from eaves.frontends.onnx.ops.common import along, replace_axis, select, widen
from eaves.frontends.onnx.ops.reductions import sum_of_squares
from eaves.frontends.onnx.ops.windows import slide
from eaves.frontends.onnx.scope import Call, CannotConvertError, converts, normal_axes
from eaves.frontends.onnx.types import dtype_of
from tensor_ir import build
from tensor_ir.graph import Node
from tensor_ir.ops.base import require
from tensor_ir.ops.composite import LayerNorm, LogSoftmax, RmsNorm, Softmax
from tensor_ir.ops.window import Pool, Sweep


def _trailing_axes(call: Call) -> tuple[int, ...]:
    return tuple(range(call.axis(call[0].rank), call[0].rank))


def _softmax_axes(call: Call) -> tuple[int, ...]:
    return _trailing_axes(call)[: None if call.opset < 13 else 1]


converts("Softmax")(lambda call: build.apply(Softmax(_softmax_axes(call)), call[0]))
converts("LogSoftmax")(lambda call: build.apply(LogSoftmax(_softmax_axes(call)), call[0]))


def _moments(x: Node, axes: list[int]) -> tuple[Node, Node]:
    mean = build.reduce("mean", x, axes)
    centred = build.sub(x, mean)
    return mean, build.reduce("mean", build.mul(centred, centred), axes)


@converts("LayerNormalization")
def _layer_norm(call: Call) -> list[Node]:
    x, axes, epsilon, bias = call[0], _trailing_axes(call), call.attr("epsilon"), call.optional(2)
    result = build.mul(build.apply(LayerNorm(axes, epsilon), x), call[1])
    result = build.add(result, bias) if bias else result
    if not (call.wants(1) or call.wants(2)):
        return [result]
    mean, variance = _moments(widen(x), list(axes))
    statistics = mean, build.call("rsqrt", build.add(variance, epsilon))
    return [result, *(build.convert(each, dtype_of(call.attr("stash_type"))) for each in statistics)]


@converts("RMSNormalization")
def _rms_norm(call: Call) -> Node:
    x, scale = call.operands
    normal = build.apply(RmsNorm(_trailing_axes(call), call.attr("epsilon")), x)
    return build.mul(build.convert(normal, scale.dtype), scale)


def _per_channel(values: Node, x: Node) -> Node:
    """A vector along axis 1, or, with `spatial=0` of old opsets, a value for each element of one sample."""
    return along(values, min(1, x.rank - 1), x.rank) if values.rank == 1 and x.rank else values


@converts("BatchNormalization")
def _batch_norm(call: Call) -> list[Node]:
    x = call[0]
    scale, bias, mean, variance = (build.convert(each, widen(x).dtype) for each in call.operands[1:])
    if call.wants(3) or call.wants(4):
        raise CannotConvertError("it gives the saved statistics of training; convert the model to opset 14 or later")
    running = []
    if call.attr("training_mode", call.wants(1)):
        batch = _moments(widen(x), [axis for axis in range(x.rank) if axis != 1])
        momentum = call.attr("momentum")
        new = [build.reshape(each, mean.shape) for each in batch]
        for old, fresh in zip((mean, variance), new, strict=True):
            blend = build.add(build.mul(old, momentum), build.mul(fresh, 1 - momentum))
            running.append(build.convert(blend, call[3].dtype))
        mean, variance = new
    factor = build.div(scale, build.call("sqrt", build.add(variance, call.attr("epsilon"))))
    shift = build.sub(bias, build.mul(mean, factor))
    result = build.add(build.mul(widen(x), _per_channel(factor, x)), _per_channel(shift, x))
    return [build.convert(result, x.dtype), *running]


def _scale_channels(x: Node, call: Call) -> Node:
    return build.add(build.mul(x, along(call[1], 1, x.rank)), along(call[2], 1, x.rank))


@converts("InstanceNormalization")
def _instance_norm(call: Call) -> Node:
    x = call[0]
    return _scale_channels(build.apply(LayerNorm(tuple(range(2, x.rank)), call.attr("epsilon")), x), call)


@converts("GroupNormalization")
def _group_norm(call: Call) -> Node:
    x, groups = call[0], call.attr("num_groups")
    require(x.rank > 1 and groups > 0, "{} cannot have {} groups", x.type, groups)
    grouped = replace_axis(x, 1, (groups, x.shape[1] // groups))
    normal = build.apply(LayerNorm(tuple(range(2, grouped.rank)), call.attr("epsilon")), grouped)
    if call.opset < 21:
        return build.reshape(_scale_channels(normal, call), x.shape)
    return _scale_channels(build.reshape(normal, x.shape), call)


@converts("MeanVarianceNormalization")
def _mean_variance_norm(call: Call) -> Node:
    x = widen(call[0])
    mean, variance = _moments(x, normal_axes(call.attr("axes") or range(x.rank), x.rank))
    deviation = build.add(build.call("sqrt", variance), call.attr("epsilon", 1e-9))
    return build.convert(build.div(build.sub(x, mean), deviation), call[0].dtype)


@converts("LpNormalization")
def _lp_norm(call: Call) -> Node:
    x = widen(call[0])
    axes = [call.axis(x.rank)]
    if call.choice("p", {1: False, 2: True}):
        norm = build.call("sqrt", sum_of_squares(x, axes))
    else:
        norm = build.reduce("sum", build.call("abs", x), axes)
    return build.convert(select(build.call("eq", norm, 0), 0, build.div(x, norm)), call[0].dtype)


@converts("LRN")
def _local_response_norm(call: Call) -> Node:
    x, size = widen(call[0]), call.attr("size")
    sweeps = (Sweep(), Sweep(size, 1, (size - 1) // 2, size // 2), *[Sweep()] * (x.rank - 2))
    energy = slide(Pool("sum", sweeps), build.mul(x, x))
    base = build.add(build.mul(energy, call.attr("alpha") / size), call.attr("bias"))
    return build.convert(build.mul(x, build.call("pow", base, -call.attr("beta"))), call[0].dtype)
