"""Changing a tensor's element type."""

import ml_dtypes
import numpy as np
import onnx_ir as ir

from eaves.frontends.onnx.ops.common import select, widen
from eaves.frontends.onnx.scope import Call, CannotConvertError, converts
from eaves.frontends.onnx.types import dtype_of
from tensor_ir import build
from tensor_ir.graph import Node
from tensor_ir.ops.base import require
from tensor_ir.ops.elementwise import Bitcast
from tensor_ir.types import FLOAT32, FLOAT64, INT32, DType, is_float

_POWER_OF_TWO = np.dtype(ml_dtypes.float8_e8m0fnu)
_MANTISSA_BITS = 23
_CARRIES = {"up": (1 << _MANTISSA_BITS) - 1, "nearest": 1 << (_MANTISSA_BITS - 1), "down": 0}
"""What to add to a float32's bits so that its exponent is rounded in each way."""


def to_narrow_float(x: Node, dtype: DType, saturate: bool) -> Node:
    """Types under 8 bits have no way to say "too large", so they always saturate."""
    x = widen(x) if is_float(x.dtype) else build.convert(x, FLOAT64)
    if saturate or not dtype.name.startswith("float8"):
        largest = float(ml_dtypes.finfo(dtype).max)  # type: ignore[no-untyped-call]
        x = build.call("clamp", x, -largest, largest)
    return build.convert(x, dtype)


def _to_power_of_two(call: Call, x: Node) -> Node:
    x = build.convert(x, FLOAT32)
    bits = build.call("min", build.call("and", build.apply(Bitcast(INT32), x), 2**31 - 1), 255 << _MANTISSA_BITS)
    exponent = build.call("shift_right", build.add(bits, call.choice("round_mode", _CARRIES)), _MANTISSA_BITS)
    if call.attr("saturate"):
        exponent = build.call("min", exponent, 254)
    else:
        exponent = select(build.call("lt", bits, 1 << (_MANTISSA_BITS - 1)), 255, exponent)
    return build.apply(Bitcast(_POWER_OF_TWO), build.convert(select(build.call("is_nan", x), 255, exponent), np.uint8))


@converts("Cast", "CastLike")
def _cast(call: Call) -> Node:
    x, code = call[0], call.attr("to")
    if code == ir.DataType.STRING:
        raise CannotConvertError("it makes strings")
    require(not isinstance(code, str), "the type {!r} is not a number; convert the model to opset 7 or later", code)
    dtype = call[1].dtype if code is None else dtype_of(code)
    if dtype == x.dtype or dtype.itemsize > 1 or not is_float(dtype):
        return build.convert(x, dtype)
    return _to_power_of_two(call, x) if dtype == _POWER_OF_TWO else to_narrow_float(x, dtype, call.attr("saturate", 1))


converts("BitCast")(lambda call: build.apply(Bitcast(dtype_of(call.attr("to"))), call[0]))
