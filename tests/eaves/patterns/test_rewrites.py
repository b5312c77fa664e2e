"""Pairs of a pattern and a replacement: what they match, when they win, and when they are refused."""

import numpy as np
import pytest

import eaves
from eaves import patterns as p
from eaves.patterns import Constant, PatternError, UnsoundPatternError
from tests.eaves.models import normal, parse
from tests.eaves.patterns.results import op_types, optimized


def chain(body, shape="4,8", result=None, **weights):
    return parse(f"(float[{shape}] x) => (float[{result or shape}] y) {{ {body} }}", **weights)


def number(value):
    return np.array(value, np.float32)


def logistic(x):
    return 1 / (1 + p.exp(-x))


def decomposed_logistic():
    return chain("n = Neg(x) e = Exp(n) d = Add(e, one) y = Div(one, d)", one=number(1))


@pytest.mark.parametrize(("target", "op"), [("onnx", "Sigmoid"), ("cpu", "sigmoid")])
def test_a_cheaper_replacement_wins(target, op):
    report = optimized(decomposed_logistic(), p.rewrite(logistic, lambda x: p.sigmoid(x)), target=target).report
    assert report.after.ops == {op: 1}
    assert report["patterns"] == {"logistic": {"matches": 1, "used": True, "reason": None}}
    assert "logistic" in report.rule_sources


def test_a_more_expensive_replacement_loses_unless_it_is_required():
    model, pair = chain("y = Sigmoid(x)"), (lambda x: p.sigmoid(x), logistic)
    offered = optimized(model, p.rewrite(*pair, name="split"))
    assert op_types(offered) == ["Sigmoid"]
    assert "not predicted to be faster" in offered.report.patterns["split"].reason
    assert op_types(optimized(model, p.rewrite(*pair, name="split", required=True))) == ["Neg", "Exp", "Add", "Div"]


def test_no_built_in_rule_undoes_a_required_replacement():
    halve = p.rewrite(lambda x: x * 0.5, lambda x: -(x / -2), name="halve", required=True)
    assert op_types(optimized(chain("y = Mul(x, c)", c=number(0.5)), halve)) == ["Div", "Neg"]


def test_a_replacement_may_be_a_parameter():
    result = optimized(
        chain("a = Sin(x) b = Max(a, a) y = Abs(b)"), p.rewrite(lambda x: p.maximum(x, x), lambda x: x, name="twice")
    )
    assert op_types(result) == ["Sin", "Abs"]
    assert result.report.patterns["twice"].used


def test_one_pattern_matches_what_another_gives():
    first = p.rewrite(logistic, lambda x: p.sigmoid(x))
    second = p.rewrite(lambda x: p.sigmoid(x * 2) * 2 - 1, lambda x: p.tanh(x), name="as_tanh")
    body = "t = Mul(x, two) n = Neg(t) e = Exp(n) d = Add(e, one) s = Div(one, d) m = Mul(two, s) y = Sub(m, one)"
    assert op_types(optimized(chain(body, one=number(1), two=number(2)), second, first)) == ["Tanh"]


SOFTMAX = "m = ReduceMax(x, last) s = Sub(x, m) e = Exp(s) t = ReduceSum(e, last) y = Div(e, t)"


def decomposed_softmax(x):
    raised = p.exp(x - x.max(-1, keepdims=True))
    return raised / raised.sum(-1, keepdims=True)


def decomposed_rms_norm(x):
    return x / p.sqrt((x**2).mean(-1, keepdims=True) + 1e-5)


@pytest.mark.parametrize(
    ("pattern", "body"),
    [
        (lambda x: p.tanh(x / 8), "s = Mul(eighth, x) y = Tanh(s)"),
        (lambda x: p.tanh(0.125 * x), "s = Div(x, eight) y = Tanh(s)"),
        (lambda x: p.tanh(x - 8), "s = Add(x, minus_eight) y = Tanh(s)"),
        (lambda x: p.tanh(x**2), "s = Mul(x, x) y = Tanh(s)"),
        (lambda x: p.relu(p.sin(x)), "s = Sin(x) y = Max(s, zero)"),
        (lambda x: p.tanh(p.sin(x)), "s = Sin(x) t = Transpose(s) n = Neg(t) m = Neg(n) u = Transpose(m) y = Tanh(u)"),
        (lambda x: p.softmax(x), SOFTMAX),
        (decomposed_softmax, "y = Softmax(x)"),
        (
            decomposed_rms_norm,
            "s = Mul(x, x) m = ReduceMean(s, last) a = Add(m, tiny) r = Sqrt(a) i = Reciprocal(r) y = Mul(x, i)",
        ),
    ],
)
def test_a_pattern_matches_equivalent_forms(pattern, body):
    numbers = {"eighth": 0.125, "eight": 8, "minus_eight": -8, "zero": 0, "tiny": 1e-5}
    model = chain(body, last=np.array([-1]), **{name: number(value) for name, value in numbers.items()})
    assert op_types(optimized(model, p.composite(pattern, name="fused"))) == ["fused"]


def test_a_pattern_matches_a_convolution_that_has_taken_in_its_batch_norm():
    @p.composite
    def conv_relu(x, w: Constant, b: Constant):
        return p.relu(p.conv(x, w) + b.reshape(-1, 1, 1))

    model = chain(
        "c = Conv<strides=[2,2], pads=[1,1,1,1]>(x, w, b) n = BatchNormalization(c, g, b, m, v) y = Relu(n)",
        "1,3,8,8",
        "1,4,4,4",
        w=normal(4, 3, 3, 3),
        v=1 + normal(4) ** 2,
        **{name: normal(4, seed=seed) for seed, name in enumerate("bgm")},
    )
    result = optimized(model, conv_relu)
    assert op_types(result) == ["conv_relu"]
    assert {name: x.shape for name, x in p.composite_calls(result)[0].constants.items()} == {
        "w": (4, 3, 3, 3),
        "b": (4,),
    }


def test_a_merged_matmul_matches_separate_ones():
    @p.composite
    def gated(x, w: Constant):
        gate, up = p.split(x @ w, 2, -1)
        return p.tanh(gate) * up

    body = "g = MatMul(x, a) u = MatMul(x, b) t = Tanh(g) y = Mul(t, u)"
    assert op_types(optimized(chain(body, a=normal(8, 8), b=normal(8, 8, seed=1)), gated)) == ["gated"]


def test_a_pattern_of_moves_alone_matches_a_layout_change():
    @p.composite
    def pack(x):
        return p.layout_transform(x, "NCHW->NCHW4c")

    body = "s = Sin(x) r = Reshape(s, split) y = Transpose<perm=[0,1,3,4,2]>(r)"
    model = chain(body, "2,8,3,5", "2,2,3,5,4", split=np.array([2, 2, 4, 3, 5]))
    assert op_types(optimized(model, pack)) == ["Sin", "pack"]


def test_a_guard_sees_shapes_dtypes_and_values():
    def scaled(x, c: Constant):
        return p.tanh(x * c)

    def holds(x, c):
        return x.shape[-1] == 8 and x.dtype == np.float32 and c.value == -2

    rule = p.rewrite(scaled, lambda x: -p.tanh(x + x), where=holds, required=True)
    assert "Neg" in op_types(optimized(chain("s = Mul(x, c) y = Tanh(s)", c=number(-2)), rule))
    for shape, c in (("4,8", 3), ("4,7", -2)):
        with pytest.raises(PatternError, match="its guard refuses x: float32"):
            optimized(chain("s = Mul(x, c) y = Tanh(s)", shape, c=number(c)), rule)


@pytest.mark.parametrize(
    ("body", "pattern", "replacement"),
    [
        ("s = Mul(x, x) y = Sqrt(s)", lambda x: p.sqrt(x * x), lambda x: x),
        ("s = Relu(x) y = Min(s, hundred)", lambda x: p.minimum(p.relu(x), 100), lambda x: p.relu(x)),
        ("y = Div(x, x)", lambda x: x / x, lambda x: x * 0 + 1),
        ("y = Softmax(x)", lambda x: p.softmax(x), lambda x: p.exp(x) / p.exp(x).sum(-1, keepdims=True)),
        ("y = Softmax(x)", lambda x: p.softmax(x), lambda x: p.softmax(x, 0)),
    ],
    ids=["negative", "large", "zero", "overflow", "axis"],
)
def test_an_unsound_pair_is_refused_with_a_counterexample(body, pattern, replacement):
    rule = p.rewrite(pattern, replacement, name="wrong")
    with pytest.raises(UnsoundPatternError, match=r"'wrong'.* With x\[\d, \d\] = .*its replacement gives") as caught:
        eaves.optimize(chain(body, hundred=number(100)), "onnx", patterns=[rule], verify=False)
    assert caught.value.counterexample["x"].shape == (4, 8)


def test_rounding_in_half_precision_is_not_unsoundness():
    rule = p.rewrite(lambda x: p.tanh(x), lambda x: 2 * p.sigmoid(2 * x) - 1, name="by_sigmoid", required=True)
    assert "Sigmoid" in op_types(optimized(parse("(float16[4,8] x) => (float16[4,8] y) { y = Tanh(x) }"), rule))


def test_a_pair_is_checked_with_the_constants_of_each_match():
    def scaled(x, c: Constant):
        return p.sin(x) * c

    model = chain("a = Sin(x) b = Mul(a, two) c = Sin(b) y = Mul(c, three)", two=number(2), three=number(3))
    with pytest.raises(UnsoundPatternError, match=r"c = 3\.0"):
        optimized(model, p.rewrite(scaled, lambda x: p.sin(x) + p.sin(x)))


def test_a_pair_is_checked_at_dynamic_dims():
    rule = p.rewrite(lambda x: x.mean(0, keepdims=True), lambda x: x.sum(0, keepdims=True) / 3, name="third")
    with pytest.raises(UnsoundPatternError):
        optimized(chain("y = ReduceMean(x, first)", "n,8", "1,8", first=np.array([0])), rule)


def test_before_a_rounding_only_a_required_replacement_is_used():
    model, pair = chain("d = Div(x, c) y = Floor(d)", c=number(4)), (lambda x: x / 4, lambda x: x * 0.25)
    assert "reaches a rounding" in optimized(model, p.rewrite(*pair, name="quarter")).report.patterns["quarter"].reason
    assert op_types(optimized(model, p.rewrite(*pair, name="quarter", required=True))) == ["Mul", "Floor"]


def test_exact_numerics_keep_out_a_replacement_that_rounds_differently():
    rule = p.rewrite(lambda x: p.sigmoid(x), lambda x: p.tanh(x / 2) / 2 + 0.5, name="by_tanh")
    use = optimized(chain("y = Sigmoid(x)"), rule, numerics="exact").report.patterns["by_tanh"]
    assert not use.used and "numerics='exact'" in use.reason


@pytest.mark.parametrize(
    ("replacement", "message"),
    [
        (lambda x: x.T, r"gives \(float32\[4,8\]\) in this model, but its replacement gives \(float32\[8,4\]\)"),
        (lambda x: x @ x, r"its replacement fails at test_rewrites.py:\d+, cannot multiply"),
        (lambda x: None, "must return a Tensor"),
    ],
)
def test_a_faulty_replacement_is_named(replacement, message):
    with pytest.raises(PatternError, match=message):
        optimized(decomposed_logistic(), p.rewrite(logistic, replacement))
