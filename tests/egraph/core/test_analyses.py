"""Facts follow their classes through merges, and equations know what they were derived from."""

import math

import numpy as np
import pytest

from egraph.core.analyses import CONSTANT, FEEDS_ROUNDING
from egraph.core.magnitude import BOUND, MASKED
from egraph.core.rule import Family
from egraph.core.saturate import saturate
from egraph.core.sketch import Sketch
from egraph.core.terms import Terms
from tensor_ir import build
from tensor_ir.build import add, call, mul
from tensor_ir.ops.composite import RmsNorm, Softmax
from tensor_ir.types import FLOAT32, TensorType
from tensor_ir.weights import Weight


@pytest.fixture
def s():
    return Sketch({}, np.random.default_rng(0))


def test_a_merge_keeps_what_is_known_of_either_class(s):
    terms, x, zeros = Terms(), s.x("3"), build.full((3,), 0, FLOAT32)
    older, newer = terms.add(build.sub(x, x)), terms.add(zeros)
    terms.learn(FEEDS_ROUNDING, newer, True)
    assert (terms.fact(CONSTANT, older), terms.fact(FEEDS_ROUNDING, older)) == (None, False)
    assert (terms.fact(BOUND, older), terms.fact(BOUND, newer)) == (math.inf, 0)
    terms.union(older, newer)
    assert [terms.fact(each, older) for each in (CONSTANT, FEEDS_ROUNDING, BOUND)] == [zeros, True, 0]
    assert terms.value(older) is zeros


def test_a_class_that_reads_itself_has_a_bound(s):
    terms, normed = Terms(), build.apply(RmsNorm((0,), 1e-5), s.x("4"))
    terms.union(terms.add(normed), terms.add(again := mul(normed, 1)))
    assert terms.fact(BOUND, terms.add(mul(again, 3))) == 6


def test_a_mask_reaches_as_far_as_the_softmax(s):
    terms, x = Terms(), s.x("4")
    masked = mul(add(x, -1e9), 2)
    values = x, masked, build.apply(Softmax((0,)), masked)
    assert [terms.fact(MASKED, terms.add(value)) for value in values] == [False, True, False]


def test_a_weight_is_read_only_for_a_fact_that_is_asked_for():
    reads = []
    weight = Weight.lazy(TensorType(FLOAT32, (2000,)), lambda: reads.append(1) or np.full(2000, -3, FLOAT32))
    terms = Terms()
    number = terms.add(build.constant(weight))
    assert not reads
    assert (terms.fact(BOUND, number), terms.fact(BOUND, number), len(reads)) == (3, 3, 1)


@pytest.mark.parametrize("pattern", ["(add (neg x) y)", "(elementwise *operands (neg x))"])
def test_an_equation_records_the_e_nodes_that_matched(s, pattern):
    x, y = s.x("3"), s.x("3")
    root = add(y, negated := call("neg", x))
    rule = Family("test").rule(pattern, exact=True, fires=lambda s: root)(lambda: build.sub(y, x))
    terms = saturate(s.graph([root, call("neg", y)]), [rule], premises=True).terms
    (equation,) = terms.equations
    assert sorted(equation.premises) == [terms.number(negated), terms.number(root)]
