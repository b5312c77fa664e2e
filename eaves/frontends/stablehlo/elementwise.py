"""Elementwise ops. Where XLA and NumPy differ on some value, the IR's function is used only if it cannot arise."""

import ml_dtypes
import numpy as np

from eaves.frontends.stablehlo.sizes import direction
from eaves.frontends.stablehlo.step import HloOp, converts
from tensor_ir import build
from tensor_ir.build import call, convert
from tensor_ir.fold import compact_weight
from tensor_ir.graph import Node
from tensor_ir.ops.elementwise import Bitcast
from tensor_ir.types import BOOL, FLOAT32, INT32, INT64, DType, is_float

_FUNCTIONS = {
    **{name: name for name in ("abs", "floor", "ceil", "sqrt", "rsqrt", "log", "tanh", "tan", "not", "and", "or")},
    **{name: name for name in ("xor", "sign", "erf", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh")},
    **{name: name for name in ("atanh", "shift_left", "select")},
    "negate": "neg",
    "round_nearest_even": "round",
    "exponential": "exp",
    "exponential_minus_one": "expm1",
    "log_plus_one": "log1p",
    "logistic": "sigmoid",
    "sine": "sin",
    "cosine": "cos",
    "add": "add",
    "subtract": "sub",
    "multiply": "mul",
    "maximum": "max",
    "minimum": "min",
    "divide": "div",
    "remainder": "rem",
    "power": "pow",
}
_ON_BOOLEANS = {"add": "or", "max": "or", "mul": "and", "min": "and"}


def uniform_value(node: Node) -> float | None:
    """The number that fills a fixed value."""
    weight = compact_weight(node)
    return weight.load().item() if weight is not None and weight.type.size == 1 else None


@converts(*_FUNCTIONS)
def _function(step: HloOp) -> Node | None:
    function, operands = _FUNCTIONS[step.name], step.operands
    if not step.plain:
        return None
    if step.dtype == BOOL:
        if function == "and" and any(uniform_value(x) is False for x in operands):
            return build.full(operands[0].shape, False, BOOL)  # Settles the sign tests in arithmetic on sizes.
        function = _ON_BOOLEANS.get(function, function)
    elif not is_float(step.dtype):
        if function == "pow" or (function in ("div", "rem") and not _is_safe_divisor(operands[1])):
            return None
    elif function == "max":
        for x, other in (operands, operands[::-1]):
            if (bound := uniform_value(other)) in (0, -np.inf):
                return call("relu", x) if bound == 0 else x
    if function == "select" and (flag := uniform_value(operands[0])) is not None:
        return operands[1] if flag else operands[2]
    if step.decomposes and function in ("expm1", "log1p"):
        return _by_ratio(function, operands[0])
    return call(function, *operands)


def _is_safe_divisor(divisor: Node) -> bool:
    """XLA gives x / 0 and the overflow of x / -1 values of its own, where NumPy gives others and ONNX may crash."""
    weight = compact_weight(divisor)
    return weight is not None and not np.isin(weight.load(), (0, -1)).any()


def _by_ratio(function: str, x: Node) -> Node:
    """ONNX lacks expm1 and log1p. Dividing by the rounded argument cancels its error, which keeps small results."""
    u = call("exp", x) if function == "expm1" else build.add(x, 1)
    less_one, logarithm = build.sub(u, 1), call("log", u)
    rough, divisor = (less_one, logarithm) if function == "expm1" else (logarithm, less_one)
    corrected = call("select", call("lt", call("abs", x), 0.5), build.mul(rough, build.div(x, divisor)), rough)
    return call("select", call("eq", u, 1), x, corrected)


@converts("square")
def _square(step: HloOp) -> Node | None:
    return build.mul(*step.operands, *step.operands) if step.plain else None


@converts("reduce_precision")
def _reduce_precision(step: HloOp) -> Node | None:
    """At the full width it only hides a value from XLA's simplifier, which the lowering does again."""
    if not step.plain:
        return None
    limits = ml_dtypes.finfo(step.dtype)  # type: ignore[no-untyped-call]
    keeps = step.number("exponent_bits") >= limits.nexp and step.number("mantissa_bits") >= limits.nmant
    return step.operands[0] if keeps else None


@converts("erfc")
def _erfc(step: HloOp) -> Node | None:
    return build.sub(1, call("erf", *step.operands)) if step.plain and step.decomposes else None


@converts("is_finite")
def _is_finite(step: HloOp) -> Node | None:
    return call("lt", call("abs", *step.operands), np.inf) if step.plain else None


@converts("clamp")
def _clamp(step: HloOp) -> Node | None:
    low, x, high = step.operands
    return call("clamp", x, low, high) if step.plain and step.dtype != BOOL else None


@converts("compare")
def _compare(step: HloOp) -> Node | None:
    if not step.plain or "TOTALORDER" in str(step.attribute("compare_type")):
        return None
    a, b = (convert(x, INT32) if x.dtype == BOOL else x for x in step.operands)
    relation = direction(step.op).lower()
    if relation != "ne":
        return call(relation, a, b)
    return call("is_nan", a) if a is b and is_float(a.dtype) else call("not", call("eq", a, b))


@converts("shift_right_arithmetic", "shift_right_logical")
def _shift_right(step: HloOp) -> Node | None:
    if not step.plain:
        return None
    # The IR's shift goes by the operand's type, and StableHLO's by its name.
    dtype = np.dtype(f"{'u' if step.name.endswith('logical') else 'i'}{step.dtype.itemsize}")
    return convert(call("shift_right", *(convert(x, dtype) for x in step.operands)), step.dtype)


@converts("bitcast_convert")
def _bitcast(step: HloOp) -> Node | None:
    (x,) = step.operands
    if not step.plain or BOOL in (x.dtype, step.dtype) or x.dtype.itemsize != step.dtype.itemsize:
        return None
    return build.apply(Bitcast(step.dtype), x)


@converts("convert")
def _convert(step: HloOp) -> Node | None:
    (x,) = step.operands
    if x.dtype == step.dtype:
        return x
    if not step.plain:
        return None
    if is_float(x.dtype) and step.dtype.kind in "iu":
        lowers_alike = step.dtype in (INT32, INT64) and not step.decomposes and compact_weight(x) is None
        return convert(x, step.dtype) if lowers_alike else _saturated(x, step.dtype)
    return convert(x, step.dtype)


def _saturated(x: Node, dtype: DType) -> Node:
    """XLA takes a float outside an integer's range to the nearer end, and NaN to 0."""
    x, limits = convert(x, np.promote_types(x.dtype, FLOAT32)), np.iinfo(dtype)
    too_large = call("ge", x, float(limits.max + 1))
    inside = call("select", call("or", too_large, call("is_nan", x)), 0, call("max", x, float(limits.min)))
    return call("select", too_large, limits.max, convert(inside, dtype))
