import numpy as np
import pytest

from tensor_ir.errors import UnsupportedModelError
from tests.eaves.frontends.onnx.reading import check_on_xla, read
from tests.eaves.models import normal, parse


def count(graph, kind):
    return sum(node.op.kind == kind for node in graph.all_nodes())


def test_an_if_inside_a_loop_reads_values_from_both_levels():
    model = parse(
        """(float[3] x, int64 trips) => (float[3] y) <int64 two = {2}, int64 zero = {0}> {
            outer = Tanh(x)
            y = Loop(trips, "", x) <body = step (int64 i, bool go, float[3] s) => (bool again, float[3] next) {
                again = Identity(go)
                rest = Mod(i, two)
                even = Equal(rest, zero)
                next = If(even) <
                    then_branch = yes () => (float[3] a) { a = Add(s, outer) },
                    else_branch = no () => (float[3] b) { b = Mul(s, x) }
                >
            }>
        }"""
    )
    graph = check_on_xla(model, *({"x": normal(3), "trips": np.array(trips)} for trips in (-1, 0, 1, 4)))
    assert (count(graph, "while"), count(graph, "if")) == (1, 1)


def test_a_loop_stops_on_its_own_condition():
    model = parse(
        """(float x, bool start) => (float y) <float limit = {100}> {
            y = Loop("", start, x) <body = step (int64 i, bool go, float s) => (bool again, float next) {
                next = Add(s, s)
                again = Less(next, limit)
            }>
        }"""
    )
    check_on_xla(model, *({"x": np.array(3, np.float32), "start": np.array(start)} for start in (True, False)))


def test_a_loop_over_a_symbolic_dim_stacks_its_items():
    model = parse(
        """(float[n,2] x) => (float[n,2] y) <int64 zero = {0}> {
            shape = Shape(x)
            n = Gather(shape, zero)
            y = Loop(n, "") <body = step (int64 i, bool go) => (bool again, float[2] item) {
                again = Identity(go)
                row = Gather(x, i)
                item = Neg(row)
            }>
        }"""
    )
    assert count(check_on_xla(model, *({"x": normal(n, 2)} for n in (0, 1, 3))), "while") == 1


GROWING = """(float[1] x) => (float[?] y) <int64 trips = {%d}> {
    y = Loop(trips, "", x) <body = step (int64 i, bool go, float[?] s) => (bool again, float[?] next) {
        again = Identity(go)
        next = Concat<axis = 0>(s, x)
    }>
}"""


def test_a_loop_whose_state_grows_is_unrolled_up_to_a_limit():
    assert check_on_xla(parse(GROWING % 3), {"x": normal(1)}).outputs[0].shape == (4,)
    with pytest.raises(UnsupportedModelError, match=r"changes from float32\[1\] to float32\[2\]"):
        read(parse(GROWING % 10**12))


def test_a_sequence_filled_by_a_loop_dissolves():
    model = parse(
        """(float[3,2] x) => (float[2,3] y) {
            rows = SplitToSequence<keepdims = 0>(x)
            n = SequenceLength(rows)
            empty = SequenceEmpty()
            full = Loop(n, "", empty) <body = step (int64 i, bool go, seq(float) s) => (bool again, seq(float) next) {
                again = Identity(go)
                row = SequenceAt(rows, i)
                item = Exp(row)
                next = SequenceInsert(s, item)
            }>
            y = ConcatFromSequence<axis = 1, new_axis = 1>(full)
        }"""
    )
    check_on_xla(model, {"x": normal(3, 2)})


def test_scan_honours_axes_and_directions():
    model = parse(
        """(float[2] first, float[2,n] x) => (float[2] last, float[2,n] y) {
            last, y = Scan(first, x) <
                num_scan_inputs = 1, scan_input_axes = [-1], scan_input_directions = [1],
                scan_output_axes = [1], scan_output_directions = [1],
                body = step (float[2] s, float[2] column) => (float[2] next, float[2] item) {
                    next = Add(s, column)
                    item = Mul(next, first)
                }
            >
        }"""
    )
    check_on_xla(model, *({"first": normal(2), "x": normal(2, n, seed=1)} for n in (1, 4)))


def test_branches_of_different_shapes_need_a_constant_condition():
    model = parse(
        """(float[2] x, bool flag) => (float[?] y) {
            y = If(flag) <
                then_branch = yes () => (float[4] a) { a = Concat<axis = 0>(x, x) },
                else_branch = no () => (float[2] b) { b = Neg(x) }
            >
        }"""
    )
    with pytest.raises(UnsupportedModelError, match="'flag', which `constants` can bind"):
        read(model)
    assert read(model, constants={"flag": np.array(True)}).outputs[0].shape == (4,)
