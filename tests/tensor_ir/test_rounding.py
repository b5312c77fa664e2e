"""Which values only exact rules may rewrite."""

import numpy as np
import pytest

from egraph.core.sketch import Sketch
from tensor_ir import build
from tensor_ir.build import call
from tensor_ir.ops.reduction import ArgReduce
from tensor_ir.rounding import feeding_roundings
from tensor_ir.types import FLOAT32


@pytest.fixture
def s():
    return Sketch({}, np.random.default_rng(0))


def is_protected(s, x):
    quotient = build.div(x, 41)
    return quotient in feeding_roundings(s.graph([call("floor", quotient)]))


def test_learned_weights_leave_no_round_numbers(s):
    assert not is_protected(s, call("relu", build.matmul(s.x("2 8"), s.w("8 8"))))


def test_a_filter_of_whole_numbers_does(s):
    assert is_protected(s, build.matmul(s.x("2 8"), build.constant(np.arange(64).reshape(8, 8), FLOAT32)))


def test_so_does_a_product_of_two_inputs(s):
    assert is_protected(s, build.matmul(s.x("2 8"), s.x("8 8")))


@pytest.mark.parametrize("whole", [lambda x: call("round", x), lambda x: build.apply(ArgReduce("max", 1), x)])
def test_a_rounding_or_a_position_is_a_round_number_again(s, whole):
    assert is_protected(s, build.convert(whole(build.matmul(s.x("2 8"), s.w("8 8"))), FLOAT32))
