"""Arithmetic, logic and activations."""

import math
from functools import reduce

import ml_dtypes
import numpy as np

from eaves.frontends.onnx.ops.common import select, widen
from eaves.frontends.onnx.scope import Call, converts
from tensor_ir import build
from tensor_ir.fold import compact_weight
from tensor_ir.graph import Node
from tensor_ir.types import BOOL, FLOAT32, FLOAT64, INT64, DType, is_float

_SAME_NAME = (
    *("Neg", "Abs", "Sign", "Floor", "Ceil", "Round", "Not", "Relu", "Reciprocal", "Sqrt", "Exp", "Expm1", "Log"),
    *("Log1p", "Tanh", "Sigmoid", "Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Acosh"),
    *("Atanh", "Add", "Sub", "Mul", "Div", "And", "Or", "Xor"),
)
_FUNCTIONS = {
    **{name: name.lower() for name in _SAME_NAME},
    **{f"Bitwise{name}": name.lower() for name in ("Not", "And", "Or", "Xor")},
    "IsNaN": "is_nan",
    "Equal": "eq",
    "Less": "lt",
    "LessOrEqual": "le",
    "Greater": "gt",
    "GreaterOrEqual": "ge",
    "Where": "select",
}


def _operands(call: Call) -> list[Node]:
    """Before opset 7, `axis` says where the second operand's dims start."""
    if not call.attr("broadcast") or call.attr("axis") is None:
        return call.operands
    a, b = call.operands
    return [a, build.reshape(b, (*b.shape, *[1] * (a.rank - call.axis(a.rank) - b.rank)))]


@converts(*_FUNCTIONS)
def _function(call: Call) -> Node:
    return build.call(_FUNCTIONS[call.op_type], *_operands(call))


@converts("Identity", tensors_only=False)
def _identity(call: Call) -> Node:
    return call[0]


@converts("Erf")
def _erf(call: Call) -> Node:
    x = call[0]
    return build.convert(build.call("erf", x if is_float(x.dtype) else build.convert(x, FLOAT64)), x.dtype)


@converts("Sum", "Max", "Min", "Mean")
def _variadic(call: Call) -> Node:
    function = {"Max": "max", "Min": "min"}.get(call.op_type, "add")
    # A partial sum may overflow a narrow float where the result does not.
    partial_sums = call.op_type == "Mean" or (call.op_type == "Sum" and len(call.operands) > 2)
    total = reduce(
        lambda a, b: build.call(function, a, b), map(widen, call.operands) if partial_sums else call.operands
    )
    return build.convert(build.div(total, len(call.operands)) if call.op_type == "Mean" else total, call[0].dtype)


@converts("Mod")
def _mod(call: Call) -> Node:
    return build.call("rem" if call.attr("fmod") else "mod", *call.operands)


@converts("BitShift")
def _bit_shift(call: Call) -> Node:
    return build.call(call.choice("direction", {"LEFT": "shift_left", "RIGHT": "shift_right"}), *call.operands)


@converts("Pow")
def _pow(call: Call) -> Node:
    base, exponent = _operands(call)

    def power(exponent: Node, dtype: DType) -> Node:
        return build.call("pow", build.convert(base, dtype), build.convert(exponent, dtype))

    if is_float(exponent.dtype) and not is_float(base.dtype):
        result = power(exponent, FLOAT64)
    elif _fits(exponent, base.dtype):
        result = power(exponent, base.dtype)
    elif is_float(exponent.dtype):
        result = power(exponent, FLOAT64 if exponent.dtype == FLOAT64 else FLOAT32)
    elif is_float(base.dtype):
        # As a float, a large odd exponent is even, and a negative base would lose its sign.
        odd, dtype = build.call("rem", exponent, 2), widen(base).dtype
        result = build.mul(power(build.sub(exponent, odd), dtype), power(odd, dtype))
    else:
        result = power(exponent, INT64)
    return build.convert(result, base.dtype)


def _fits(x: Node, dtype: DType) -> bool:
    """Whether converting is known to keep every value."""
    if np.can_cast(x.dtype, dtype):
        return True
    if (weight := compact_weight(x)) is None or (values := weight.small) is None:
        return False
    with np.errstate(all="ignore"):
        return bool(np.array_equal(values.astype(dtype).astype(x.dtype), values))


@converts("IsInf")
def _is_inf(call: Call) -> Node:
    x = widen(call[0])
    signs = [sign for sign, name in ((1, "detect_positive"), (-1, "detect_negative")) if call.attr(name)]
    if not signs:
        return build.full(x.shape, False, BOOL)
    return build.call("eq", build.call("abs", x) if len(signs) == 2 else x, signs[0] * math.inf)


@converts("Clip")
def _clip(call: Call) -> Node:
    """A limit that is left out is the type's largest finite value, so it still stops an infinity."""
    x = call[0]
    ends = (ml_dtypes.finfo if is_float(x.dtype) else ml_dtypes.iinfo)(x.dtype)
    with np.errstate(over="ignore"):
        stated = [build.constant(call.attr(name, getattr(ends, name)), x.dtype) for name in ("min", "max")]
    low, high = (build.reshape(call.optional(position) or limit, ()) for position, limit in enumerate(stated, 1))
    return build.call("clamp", x, low, high)


@converts("Gelu")
def _gelu(call: Call) -> Node:
    return build.call(call.choice("approximate", {"none": "gelu", "tanh": "gelu_tanh"}), call[0])


def leaky_relu(x: Node, slope: build.Operand) -> Node:
    return select(build.call("lt", x, 0), build.mul(x, slope), x)


def elu(x: Node, alpha: float) -> Node:
    return select(build.call("lt", x, 0), build.mul(build.call("expm1", x), alpha), x)


def hard_sigmoid(x: Node, alpha: float, beta: float) -> Node:
    return build.call("clamp", build.add(build.mul(x, alpha), beta), 0, 1)


def thresholded_relu(x: Node, alpha: float) -> Node:
    return select(build.call("gt", x, alpha), x, 0)


def softsign(x: Node) -> Node:
    return build.div(x, build.add(build.call("abs", x), 1))


def softplus(x: Node) -> Node:
    """The standard's log(exp(x) + 1) overflows for large x."""
    tail = build.call("log1p", build.call("exp", build.call("neg", build.call("abs", x))))
    return build.add(build.call("relu", x), tail)


@converts("PRelu")
def _parametric_relu(call: Call) -> Node:
    x, slope = call.operands
    if call.opset < 7 and slope.rank == 1 and x.rank > 2:
        slope = build.reshape(slope, (*slope.shape, *[1] * (x.rank - 2)))
    return leaky_relu(x, slope)


converts("LeakyRelu")(lambda call: leaky_relu(call[0], call.attr("alpha")))
converts("Elu")(lambda call: elu(call[0], call.attr("alpha")))
converts("Selu")(lambda call: build.mul(elu(call[0], call.attr("alpha")), call.attr("gamma")))
converts("HardSigmoid")(lambda call: hard_sigmoid(call[0], call.attr("alpha"), call.attr("beta")))
converts("HardSwish")(lambda call: build.mul(call[0], hard_sigmoid(call[0], 1 / 6, 0.5)))
converts("ThresholdedRelu")(lambda call: thresholded_relu(call[0], call.attr("alpha")))
converts("Softsign")(lambda call: softsign(call[0]))
converts("Softplus")(lambda call: softplus(call[0]))
