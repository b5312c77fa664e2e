"""The JAX form of each elementwise function."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from tensor_ir.types import DType, is_integer


def _is_float(x: jax.Array) -> bool:
    return bool(jnp.issubdtype(x.dtype, jnp.floating))


def _power(a: jax.Array, b: jax.Array) -> jax.Array:
    if _is_float(a):
        return lax.pow(a, b)
    # Square and multiply over every bit: JAX's own integer power reads only the exponent's low six.
    result, base, exponent = jnp.ones_like(a), a, jnp.abs(b)
    for _ in range(8 * a.dtype.itemsize):
        result, base, exponent = jnp.where(exponent & 1, result * base, result), base * base, exponent >> 1
    return jnp.where((b < 0) & (jnp.abs(a) != 1), 0, result)


def _gelu_tanh(x: jax.Array) -> jax.Array:
    """As a sigmoid, since 1 + tanh loses its digits for negative x."""
    return x * lax.logistic(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))


def _in_float32(function: Callable[[jax.Array], jax.Array]) -> Callable[[jax.Array], jax.Array]:
    """Keep the inner steps of a function from overflowing a narrow float."""
    return lambda x: function(x.astype(jnp.promote_types(x.dtype, jnp.float32))).astype(x.dtype)


def convert(x: jax.Array, dtype: DType) -> jax.Array:
    """A float outside a narrow integer's range ends up as in NumPy, where XLA would saturate it."""
    if _is_float(x) and is_integer(dtype) and (dtype.itemsize < 4 or dtype == jnp.uint32):
        x = lax.convert_element_type(x, jnp.int64 if dtype == jnp.uint32 else jnp.int32)
        limits = jnp.iinfo(dtype)  # type: ignore[no-untyped-call]
        if limits.bits < 8:
            x = jnp.where((x < int(limits.min)) | (x > int(limits.max)), 0, x)
    return lax.convert_element_type(x, dtype)


_SAME_NAME = (
    *("neg", "sign", "floor", "ceil", "sqrt", "rsqrt", "exp", "expm1", "log", "log1p", "tanh", "erf"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh"),
    *("sub", "div", "rem", "max", "min", "eq", "lt", "le", "gt", "ge", "select", "shift_left"),
)

JAX_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(lax, name) for name in _SAME_NAME},
    "abs": jnp.abs,
    "add": jnp.add,
    "mul": jnp.multiply,
    "round": jnp.rint,
    "not": lax.bitwise_not,
    "and": lax.bitwise_and,
    "or": lax.bitwise_or,
    "xor": lax.bitwise_xor,
    "shift_right": jnp.right_shift,
    "relu": lambda x: lax.max(x, jnp.zeros_like(x)),
    "reciprocal": jnp.reciprocal,
    "sigmoid": _in_float32(lax.logistic),
    "gelu": _in_float32(lambda x: 0.5 * x * (1 + lax.erf(x * math.sqrt(0.5)))),
    "gelu_tanh": _in_float32(_gelu_tanh),
    "zero_if_nan": lambda x: lax.select(lax.ne(x, x), jnp.zeros_like(x), x),
    "is_nan": lambda x: lax.ne(x, x),
    "mod": jnp.mod,
    "pow": _power,
    "clamp": lambda x, low, high: lax.min(lax.max(x, low), high),
    "convert": lambda x: x,
}
