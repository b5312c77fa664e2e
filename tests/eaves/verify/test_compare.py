import math

import numpy as np
import pytest

from eaves.verify.compare import Comparison
from tensor_ir.types import BFLOAT16

INF, NAN = math.inf, math.nan


def floats(*values):
    return np.array(values, np.float32)


def compare(actual, expected):
    return Comparison(1e-4)({"y": actual}, {"y": expected})


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        (floats(1000, 0.05), floats(1000, 0)),
        (floats(1e-7), floats(0)),
        (floats(NAN, INF, -INF, 1), floats(NAN, INF, -INF, 1)),
        (floats(), floats()),
        (floats(1, NAN).astype(BFLOAT16), floats(1, NAN).astype(BFLOAT16)),
        ([floats(1), floats(2)], [floats(1), floats(2)]),
        ([{"cat": 0.5}], [{"cat": 0.500001}]),
        (np.array(["a"], object), np.array(["a"], object)),
        (None, None),
    ],
)
def test_what_agrees(actual, expected):
    assert compare(actual, expected).problem is None


@pytest.mark.parametrize(
    ("actual", "expected", "problem"),
    [
        (floats(1000, 0.2), floats(1000, 0), "off by 0.0002"),
        (floats(INF, 2), floats(INF, 1), "off by 1 "),
        (floats(1e-5), floats(0), "off by"),
        (np.array([1.7e308]), np.array([-1.7e308]), "off by"),
        (floats(NAN, 1), floats(1, NAN), "NaN or infinity in 2 of 2"),
        (floats(-INF), floats(INF), "NaN or infinity"),
        (floats(3e38), floats(INF), "NaN or infinity"),
        (np.array([2**60 + 1]), np.array([2**60]), "differs in 1 of 1"),
        (floats(1, 1), floats(1), "float32[2], not float32[1]"),
        (np.ones(1), floats(1), "float64[1], not float32[1]"),
        ([floats(1)], [floats(1), floats(1)], "a list of 1, not a list of 2"),
        (floats(1), None, "not None"),
    ],
)
def test_what_differs(actual, expected, problem):
    difference = compare(actual, expected)
    assert problem in difference.problem
    assert math.isfinite(difference.error)


def test_the_order_of_outputs_counts():
    assert Comparison(1e-4)({"a": floats(), "b": floats()}, {"b": floats(), "a": floats()}).problem
