"""Dynamic dims stay dynamic, and the result is right at every size."""

import itertools
from dataclasses import replace

import numpy as np
import onnx_ir as ir
import pytest

from eaves.frontends.onnx.load import load_onnx
from eaves.frontends.onnx.ops.slicing import _span
from eaves.frontends.onnx.reader import read_onnx
from eaves.frontends.onnx_runtime import Session
from eaves.targets.onnx.read import convert_or_pass
from eaves.targets.onnx.write.model import write_onnx
from eaves.targets.onnx.write.sizes import literal_span, literal_target
from tensor_ir import build
from tensor_ir.dims import maximum, substitute, symbol
from tests.eaves.targets.onnx.writing import checked, model, ops

A, B = symbol("a"), symbol("b")


@pytest.mark.parametrize(
    ("source", "target", "literal"),
    [
        ((A, B, 6), (A, B, 2, 3), [0, 0, 2, 3]),
        ((A, B, 6), (A * B, 6), [-1, 6]),
        ((A, B, 6), (A, 6 * B), None),  # With a = 0, "the rest" could be anything.
        ((A * B, 6), (A, B, 6), None),
        ((4, 0), (0, 4), [-1, 4]),
    ],
)
def test_literal_targets(source, target, literal):
    assert literal_target(source, target) == literal


def test_a_literal_span_takes_the_same_elements_at_every_length():
    found = 0
    for start, end, step in itertools.product([0, 1, 3, -1, -3], [0, 2, -1, -2, 2**63 - 1], [1, 2]):
        first, size = _span(start, end, step, A)
        if literal := literal_span(first, size, step, A):
            found += 1
            for length in range(8):
                assert range(length)[slice(*literal, step)] == range(length)[start:end:step]
                assert substitute(size, {"a": length}) == len(range(length)[start:end:step])
    assert found >= 25


@pytest.mark.parametrize(
    ("start", "end", "step"), [(1, 99, 1), (0, -1, 1), (-2, 2**63 - 1, 1), (1, -1, 2), (-1, -99, -2)]
)
def test_a_slice_of_a_dynamic_axis_stays_one_node(start, end, step):
    bounds = {"s": [start], "e": [end], "a": [0], "t": [step]}
    original = model("(float[N,2] x) => (float[M,2] y) { y = Slice(x, s, e, a, t) }", **bounds)
    assert ops(checked(original, N=[0, 1, 2, 5, 120])) == {"Slice": 1}


def attention(opset):
    heads = "\n".join(
        f"""{name}p = MatMul(x, w{name})  {name}b = Add({name}p, b{name})  {name}s = Shape({name}b)
        {name}l = Gather({name}s, lead)  {name}t = Concat<axis=0>({name}l, split)
        {name}r = Reshape({name}b, {name}t)  {name} = Transpose<perm={perm}>({name}r)"""
        for name, perm in (("q", [0, 2, 1, 3]), ("k", [0, 2, 3, 1]), ("v", [0, 2, 1, 3]))
    )
    text = f"""(float[B,S,64] x) => (float[B,4,S,16] y) {{ {heads}
        scores = MatMul(q, k)  weights = Softmax<axis=3>(scores)  y = MatMul(weights, v) }}"""
    generator = np.random.default_rng(2)
    weights = {f"w{name}": generator.standard_normal((64, 64), np.float32) / 8 for name in "qkv"}
    return model(text, opset, lead=[0, 1], split=[4, 16], **weights, **{f"b{name}": (64,) for name in "qkv"})


@pytest.mark.parametrize("opset", [11, 18])
def test_projections_merge_and_shape_chains_vanish(opset):
    written = ops(checked(attention(opset), B=[0, 1, 2], S=[0, 1, 3]))
    assert written == {"MatMul": 3, "Add": 1, "Reshape": 1, "Transpose": 2, "Split": 1, "Softmax": 1}


def test_layers_share_one_computed_shape():
    layers = "\n".join(
        f"""s{i} = Shape(x{i})  f{i} = Flatten<axis=2>(x{i})  c{i} = CumSum(f{i}, zero)
        x{i + 1} = Reshape<allowzero=1>(c{i}, s{i})"""
        for i in range(3)
    )
    original = model(f"(float[A,B,4] x0) => (float[A,B,4] x3) <int64 zero = {{0}}> {{ {layers} }}")
    assert ops(checked(original, A=[0, 1, 2], B=[0, 1, 3]))["Shape"] == 1


@pytest.mark.parametrize("opset", [11, 18])
def test_arithmetic_on_dims(opset):
    text = """(float[A] x, float[B] z) => (int64[1] y, int64[1] both) <int64[1] three = {3}, int64[1] five = {5}> {
        a = Shape(x)  b = Shape(z)  less = Sub(a, five)  third = Div(less, three)  rest = Mod(less, three)
        scaled = Mul(third, b)  y = Add(scaled, rest)  sum = Add(x, z)  both = Shape(sum) }"""
    checked(model(text, opset), A=[0, 1, 2, 9], B=[1])
    checked(model(text, opset), A=[1], B=[0, 4])


def test_unnamed_dims_are_not_assumed_equal():
    text = "(float[A] x, float[B] z) => (float[?] y) { s = Shape(z)  y = Expand(x, s) }"
    checked(model(text), A=[1, 3], B=[1, 3])


@pytest.mark.parametrize(
    "use",
    [
        "s = Shape(found)  y = ConstantOfShape(s)",
        "c = Cast<to=1>(found)  t = Transpose(c)  s = Shape(t)  r = Reshape(c, s)  y = Add(r, t)",
        "c = Cast<to=1>(found)  y = Where(no, c, one)",
    ],
    ids=["filled", "reshaped", "only the size matters"],
)
def test_a_size_that_the_data_decides(use):
    text = f"""(bool[N,2] x) => (float[a,b] y) <bool no = {{0}}, float one = {{1.0}}> {{ found = NonZero(x)  {use} }}"""
    checked(model(text), N=[1, 3, 6])


def test_dims_reach_into_a_loop():
    text = """(float[N,2] x) => (float[a,b] y) <int64 trips = {3}, bool go = {1}> {
        y = Loop(trips, go, x) <body = step (int64 i, bool on, float[?,2] rows) => (bool more, float[?,2] longer) {
            more = Identity(on)  outer = Shape(x)  ones = ConstantOfShape<value = float[1] {1.0}>(outer)
            own = Size(rows)  count = Cast<to=1>(own)  added = Mul(ones, count)  longer = Concat<axis=0>(rows, added)
        }> }"""
    checked(model(text), N=[0, 1, 3])


def test_moving_an_axis_of_size_1_holds_on_empty_tensors_before_opset_14():
    text = """(float[a,1,b] x) => (float[1,a,b] y) {
        first = Transpose<perm = [1, 2, 0]>(x)
        y = Transpose<perm = [0, 2, 1]>(first)
    }"""
    source = load_onnx(model(text, opset=13))
    graph = read_onnx(source, convert=convert_or_pass)
    as_reshape = replace(graph, outputs=(build.reshape(graph.inputs[0], graph.outputs[0].shape),))
    run = Session(ir.serde.serialize_model(write_onnx(as_reshape, source)).SerializeToString())
    for a, b in itertools.product([0, 1, 3], repeat=2):
        assert run({"x": np.ones((a, 1, b), np.float32)})["y"].shape == (1, a, b)


@pytest.mark.parametrize("opset", [9, 13])
def test_a_computed_target_holds_on_empty_tensors_before_opset_14(opset):
    source = load_onnx(model("(float[a,b,2] x) => (float[b,2,1,a] y) { y = Neg(x) }", opset=opset))
    graph = read_onnx(source, convert=convert_or_pass)
    a, b, _ = graph.inputs[0].shape
    reshaped = replace(graph, outputs=(build.reshape(graph.inputs[0], (b, 2, 1, a)),))
    run = Session(ir.serde.serialize_model(write_onnx(reshaped, source)).SerializeToString())
    for rows, columns in itertools.product([0, 1, 3], repeat=2):
        x = np.arange(rows * columns * 2, dtype=np.float32).reshape(rows, columns, 2)
        np.testing.assert_array_equal(run({"x": x})["y"], x.reshape(columns, 2, 1, rows), strict=True)


def test_a_backward_slice_that_is_empty_at_one_size_stays_empty():
    source = load_onnx(model("(float[a] x) => (float[?] y) { y = Neg(x) }"))
    graph = read_onnx(source, convert=convert_or_pass)
    (a,) = graph.inputs[0].shape
    cut = replace(graph, outputs=(build.slice_axis(graph.inputs[0], 0, a - 2, maximum(a - 1, 0), -1),))
    run = Session(ir.serde.serialize_model(write_onnx(cut, source)).SerializeToString())
    for length in range(4):
        x = np.arange(length, dtype=np.float32)
        np.testing.assert_array_equal(run({"x": x})["y"], x[::-1][1:], strict=True)
