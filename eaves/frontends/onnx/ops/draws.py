"""Ops that draw random numbers. A seed is not kept: the standard does not say what it should give."""

from collections.abc import Sequence

import numpy as np

from eaves.frontends.onnx.ops.common import require_rank, select, unsqueeze, widen
from eaves.frontends.onnx.scope import Call, converts
from eaves.frontends.onnx.types import dtype_of
from tensor_ir import build
from tensor_ir.dims import Dim
from tensor_ir.fold import compact_weight
from tensor_ir.graph import Node
from tensor_ir.ops.base import require
from tensor_ir.ops.leaves import Random
from tensor_ir.ops.reduction import ArgReduce
from tensor_ir.types import BOOL, FLOAT32, FLOAT64, DType, is_float


def _draw(call: Call, shape: Sequence[Dim], dtype: DType, distribution: str = "uniform") -> Node:
    exact = FLOAT64 if dtype == FLOAT64 else FLOAT32
    return Node(Random(distribution, tuple(shape), exact, next(call.scope.context.serials)))


def _result_dtype(call: Call) -> DType:
    return call[0].dtype if call.attr("dtype") is None else dtype_of(call.attr("dtype"))


@converts("RandomUniform", "RandomUniformLike", "RandomNormal", "RandomNormalLike")
def _random(call: Call) -> Node:
    shape, dtype = call[0].shape if call.inputs else call.attr("shape"), _result_dtype(call)
    require(is_float(dtype) and not any(isinstance(d, int) and d < 0 for d in shape), "cannot draw {}{}", dtype, shape)
    if "Normal" in call.op_type:
        draws, scale, offset = _draw(call, shape, dtype, "normal"), call.attr("scale"), call.attr("mean")
    else:
        draws, scale, offset = _draw(call, shape, dtype), call.attr("high") - call.attr("low"), call.attr("low")
    values = build.add(build.mul(draws, scale), offset)
    if "Uniform" in call.op_type and dtype != draws.dtype and scale > 0:
        # Half precision would round many a draw up to the bound, where log(-log(u)) is infinite.
        below = np.nextafter(*np.array([call.attr("high"), offset], dtype))
        values = build.call("min", values, float(below))
    return build.convert(values, dtype)


@converts("Bernoulli")
def _bernoulli(call: Call) -> Node:
    chance = widen(call[0])
    return build.convert(build.call("lt", _draw(call, chance.shape, chance.dtype), chance), _result_dtype(call))


@converts("Multinomial")
def _multinomial(call: Call) -> Node:
    """The class with the largest sum of its logit and Gumbel noise."""
    require_rank(call[0], 2)
    require(call.attr("sample_size") > 0, "its sample size must be positive")
    logits = unsqueeze(widen(call[0]), 1)
    draws = _draw(call, (logits.shape[0], call.attr("sample_size"), logits.shape[2]), logits.dtype)
    scores = build.sub(logits, build.call("log", build.call("neg", build.call("log", draws))))
    return build.convert(build.squeeze(build.apply(ArgReduce("max", 2), scores), [2]), _result_dtype(call))


@converts("Dropout")
def _dropout(call: Call) -> list[Node]:
    x, training = call[0], call.optional(2)
    if training is None or (compact_weight(training) is not None and not call.number(2)):
        return [x, build.full(x.shape, 1, BOOL if call.opset >= 10 else x.dtype)]
    wide = widen(x)
    ratio = build.convert(build.reshape(call.optional(1) or build.constant(0.5), ()), wide.dtype)
    ratio = select(build.reshape(training, ()), ratio, 0)
    kept = build.call("ge", _draw(call, x.shape, wide.dtype), ratio)
    scaled = build.mul(build.mul(wide, build.convert(kept, wide.dtype)), build.div(1, build.sub(1, ratio)))
    return [build.convert(scaled, x.dtype), kept]
