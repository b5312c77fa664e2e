"""Symbolic dims must agree with integers at every size."""

import operator

from hypothesis import given, settings
from hypothesis import strategies as st

from tensor_ir.dims import at_most, bounds, broadcast_dim, exact_quotient, maximum, minimum, substitute, symbol

seeded = settings(derandomize=True, deadline=None, max_examples=150, database=None)

OPERATIONS = [(operator.add,) * 2, (operator.sub,) * 2, (operator.mul,) * 2, (minimum, min), (maximum, max)]
DIVISIONS = [(operator.floordiv,) * 2, (operator.mod,) * 2]
trees = st.recursive(
    st.sampled_from("abc") | st.integers(-4, 9),
    lambda inner: (
        st.tuples(st.sampled_from(OPERATIONS), inner, inner)
        | st.tuples(st.sampled_from(DIVISIONS), inner, st.integers(1, 6))
    ),
    max_leaves=7,
)
sizes = st.fixed_dictionaries({name: st.integers(0, 7) for name in "abc"})


def compute(tree, sizes=None):
    """As a symbolic dim, or, given sizes, in plain integers."""
    if isinstance(tree, tuple):
        functions, a, b = tree
        return functions[sizes is not None](compute(a, sizes), compute(b, sizes))
    if isinstance(tree, str):
        return symbol(tree) if sizes is None else sizes[tree]
    return tree


@seeded
@given(trees, sizes)
def test_a_dim_has_its_value_and_keeps_to_its_bounds(tree, sizes):
    low, high = bounds(compute(tree))
    assert low <= substitute(compute(tree), sizes) == compute(tree, sizes) <= high


@seeded
@given(trees, trees, sizes)
def test_what_is_known_of_two_dims_holds(a, b, sizes):
    assert not at_most(compute(a), compute(b)) or compute(a, sizes) <= compute(b, sizes)
    if (quotient := exact_quotient(compute(a), compute(b))) is not None:
        assert substitute(quotient, sizes) * compute(b, sizes) == compute(a, sizes)


@seeded
@given(trees, trees, trees)
def test_equal_polynomials_have_one_form(a, b, c):
    a, b, c = map(compute, (a, b, c))
    assert (a + b) * c == c * b + a * c
    assert a + b - a == b


@seeded
@given(trees, trees)
def test_a_product_divides_by_its_factor(a, b):
    a, b = compute(a), compute(b)
    assert b == 0 or exact_quotient(a * b, b) == a


@seeded
@given(trees, trees, sizes)
def test_broadcasting_matches_numpy_wherever_it_is_legal(a, b, sizes):
    x, y = compute(a, sizes), compute(b, sizes)
    if min(x, y) >= 0 and (x == y or 1 in (x, y)):
        assert substitute(broadcast_dim(compute(a), compute(b)), sizes) == (y if x == 1 else x)
