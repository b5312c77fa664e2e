"""What guards ask about fixed values."""

import math

import numpy as np

from tensor_ir import build
from tensor_ir.fold import compact_weight
from tensor_ir.graph import Node
from tensor_ir.types import FLOAT32, FLOAT64, Array, is_float, widened

_MAX_INSPECTED_ELEMENTS = 1 << 20
_MODERATE = 2.0**24


def compact(value: Node) -> Node:
    """A fixed value without its broadcast."""
    weight = compact_weight(value)
    assert weight is not None
    return build.constant(weight)


def elements(value: Node) -> Array | None:
    """The distinct elements of a fixed value, unless there are too many to read during the search."""
    weight = compact_weight(value)
    return widened(weight.load()) if weight and 0 < weight.type.size <= _MAX_INSPECTED_ELEMENTS else None


def uniform(value: Node) -> float | None:
    """The one number that fills a fixed value."""
    array = elements(value)
    if array is None or array.flat[0] != array.flat[-1] or (array != array.flat[0]).any():
        return None
    number: float = array.flat[0].item()
    return number


def is_about(value: Node | float | None, wanted: float) -> bool:
    """Whether a number is `wanted` as exporters write it: rounded to float32, or to six or so digits."""
    number = uniform(value) if isinstance(value, Node) else value
    return number is not None and math.isclose(number, wanted, rel_tol=2e-6)


def may_reassociate(value: Node) -> bool:
    """Integers would change their results, and half-precision floats could newly overflow."""
    return value.dtype in (FLOAT32, FLOAT64)


def is_moderate(value: Node) -> bool:
    """Whether a fixed factor or term can move without an overflow or an underflow. A mask's cannot."""
    array = elements(value)
    if array is None or not is_float(value.dtype) or not may_reassociate(value):
        return False
    largest = np.abs(array).max()
    return bool(largest == 0 or 1 / _MODERATE <= largest <= _MODERATE)
