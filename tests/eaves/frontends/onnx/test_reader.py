import numpy as np
import pytest

import eaves
from eaves.targets.onnx.read import convert_or_pass
from tensor_ir.errors import InvalidModelError, InvalidOptionError, UnsupportedModelError
from tests.eaves.frontends.onnx.reading import check_on_xla, evaluated, read
from tests.eaves.models import normal, parse

PAIR = parse("(float[n,3] a, float[n,3] b) => (float[n,3] y) { y = Add(a, b) }")


def kinds(graph):
    return [node.op.name for node in graph.nodes if node.inputs]


def test_shape_arithmetic_folds_to_dims():
    model = parse(
        """(float[b,s,6] x) => (float[?,?] y) <int64[1] zero = {0}, int64[1] one = {1}, int64[1] rest = {-1}> {
            shape = Shape(x)
            b = Gather(shape, zero)
            s = Gather(shape, one)
            rows = Mul(b, s)
            unset = Equal(rows, rest)
            chosen = Where(unset, one, rows)
            target = Concat<axis = 0>(chosen, rest)
            y = Reshape(x, target)
        }"""
    )
    graph = read(model)
    assert (kinds(graph), str(graph.outputs[0].type)) == (["reshape"], "float32[b*s,6]")


def test_a_bound_of_unknown_sign_is_right_at_every_size():
    model = parse(
        """(float[n] x, float[m] other) => (float[?] y) <int64[1] two = {2}, int64[1] end = {9223372036854775807}> {
            m = Shape(other)
            start = Sub(m, two)
            y = Slice(x, start, end)
        }"""
    )
    check_on_xla(model, *({"x": normal(n), "other": normal(m)} for n in (0, 1, 4) for m in (0, 1, 3)))


def test_unnamed_dims_are_not_assumed_equal():
    model = parse("(float[?] a, float[?] b) => (float[?] y) { y = Add(a, b) }")
    check_on_xla(model, {"a": normal(1), "b": normal(3)}, {"a": normal(3), "b": normal(1)})


def test_a_named_dim_is_fixed_everywhere():
    assert [str(type_) for type_ in read(PAIR, input_shapes={"a": (5, 3)}).input_types.values()] == ["float32[5,3]"] * 2


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"input_shapes": {"c": (1, 3)}}, r"names 'c', but the model's inputs are \['a', 'b'\]"),
        ({"input_shapes": {"a": (3,)}}, "needs 2 dims"),
        ({"input_shapes": {"a": (1, 4)}}, "fixes dim 1 at 3"),
        ({"input_shapes": {"a": (-1, 3)}}, "from 0 up"),
        ({"constants": {"a": np.array([["x"] * 3])}}, "do not fit its type"),
    ],
)
def test_options_that_do_not_fit_are_refused(options, cause):
    with pytest.raises(InvalidOptionError, match=cause):
        read(PAIR, **options)


def test_constants_fold_and_leave_the_inputs():
    graph = read(PAIR, constants={"a": np.ones((1, 3)), "b": np.ones((1, 3))})
    assert (graph.inputs, kinds(graph)) == ((), [])
    assert evaluated(graph, {})["y"].tolist() == [[2, 2, 2]]


@pytest.mark.parametrize(("ir_version", "inputs"), [(3, ["x"]), (4, ["x", "k"])])
def test_an_initializer_is_feedable_from_ir_version_4(ir_version, inputs):
    model = parse("(float[2] x, float[2] k = {3, 4}) => (float[2] y) { y = Mul(x, k) }", opset=8)
    model.ir_version = ir_version
    graph = read(model)
    assert (list(graph.input_types), list(graph.defaults)) == (inputs, inputs[1:])


def test_a_default_that_decides_a_shape_is_bound_for_xla_only():
    model = parse(
        """(float[6] x, int64[2] s = {2, 3}, int64[2] t = {3, 2}, float k = {2}) => (float[3,2] y) {
            a = Reshape(x, s)
            b = Reshape(a, t)
            y = Mul(b, k)
        }"""
    )
    assert list(read(model, convert=convert_or_pass).input_types) == ["x", "s", "t", "k"]
    result = eaves.optimize(model)
    assert list(result.compile().inputs) == ["x", "k"]
    assert any("s, t" in note.replace("'", "") and "shape" in note for note in result.report.notes)


def test_equal_weights_become_one():
    weight = normal(64, 64)
    other = weight.copy()
    other[-1, -1] += 1
    model = parse("(float[64,64] x) => (float[64,64] y) { y = Sum(x, a, b, c) }", a=weight, b=weight.copy(), c=other)
    assert [each.name for each in read(model).weights()] == ["a", "c"]


def test_one_error_lists_every_op_that_xla_cannot_run():
    model = parse(
        """(float[4] x, int64[1] size) => (float[?] y) {
            [first] a = custom.Alpha(x)
            [second] b = custom.Beta(a)
            [third] c = Reshape(x, size)
            unused = custom.Gamma(x)
            y = Add(b, c)
        }"""
    )
    with pytest.raises(UnsupportedModelError) as refusal:
        read(model)
    message = str(refusal.value)
    for part in ("custom.Alpha (node 'first')", "custom.Beta (node 'second')", "'size', which `constants`", "onnx"):
        assert part in message
    assert "Gamma" not in message
    assert kinds(read(model, convert=convert_or_pass)).count("custom.Alpha") == 1


@pytest.mark.parametrize(
    ("node", "cause"),
    [
        ("y = Transpose<perm = [0, 0]>(x)", "does not permute"),
        ("y = Softmax<axis = 5>(x)", "axis 5 is outside"),
        ('y = Softmax<axis = "last">(x)', "'axis' must be INT"),
        ("y = Softmax<axes = 1>(x)", "no attribute 'axes'"),
        ("y = Concat(x, x)", "'axis' is missing"),
        ("y = Add(x)", "input 'B' is missing"),
        ("y = Not(x)", "cannot be float32"),
        ("y = MatMul(x, x)", "cannot multiply"),
    ],
)
def test_an_invalid_node_is_named(node, cause):
    with pytest.raises(InvalidModelError, match=f"node 'culprit' .* is invalid: .*{cause}"):
        read(parse(f"(float[2,3] x) => (float[2,3] y) {{ [culprit] {node} }}"))


def test_a_clip_with_one_limit_still_stops_an_infinity():
    model = parse('(float[3] x) => (float[3] y) <float top = {1}> { y = Clip(x, "", top) }')
    check_on_xla(model, {"x": np.float32([-np.inf, 0.5, np.inf])})


def test_a_newer_opset_is_refused_for_xla():
    with pytest.raises(UnsupportedModelError, match="opset 999 is newer"):
        read(parse("(float[2] x) => (float[2] y) { y = Relu(x) }", opset=999))


def test_huge_constants_are_not_written_out():
    model = parse(
        """(float x) => (float y) <int64[2] size = {100000, 100000}, float[1,1,1] dot = {1}> {
            ones = ConstantOfShape<value = float[1] {1}>(size)
            running = Tanh(ones)
            total = ReduceSum<keepdims = 0>(running)
            far = MaxPool<kernel_shape = [2000000000], pads = [1999999999, 0]>(dot)
            y = Sum(x, total, far)
        }"""
    )
    assert sum(weight.type.nbytes for weight in read(model).weights()) < 100


def test_a_long_chain_needs_no_recursion():
    body = " ".join(f"v{n + 1} = Neg(v{n})" for n in range(3000))
    assert kinds(read(parse(f"(float[2] v0) => (float[2] v3000) {{ {body} }}"))) == ["neg"] * 3000


def test_local_functions_take_attributes_and_defaults():
    model = parse(
        """(float[4] x) => (float[4] y) {
            a = custom.leak<slope = 0.5>(x)
            y = custom.leak(a)
        }
        <domain: "custom", opset_import: ["" : 18]>
        leak <slope: float = 0.25> (a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }"""
    )
    graph = check_on_xla(model, {"x": normal(4)})
    assert {node.sources for node in graph.nodes if node.op.name == "select"} == {("a/b",), ("y/b",)}
