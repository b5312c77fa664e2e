import numpy as np
import onnx
import pytest

import eaves
from tests.eaves.models import normal, parse, reference
from tests.eaves.verify.test_verifier import TARGETS, drop_tanh, outputs, run_with

DRAWS = {
    "normal": "d = RandomNormalLike<mean = 2.0, scale = 0.5>(t)",
    "uniform": "d = RandomUniform<shape = [1, 6], low = -3.0, high = 5.0>()",
    "double": "w = RandomUniformLike<dtype = 11>(t)  d = Cast<to = 1>(w)",
    "scalar": "s = ReduceMax<keepdims = 0>(t)  d = RandomNormalLike(s)",
    "bernoulli": "p = Sigmoid(t)  d = Bernoulli(p)",
    "multinomial": "k = Multinomial<sample_size = 6>(t)  d = Cast<to = 1>(k)",
    "dropout": "a, kept = Dropout(t, ratio, yes)  b = Cast<to = 1>(kept)  d = Add(a, b)",
    "default ratio": "d = Dropout(t, , yes)",
    "branch": """s = ReduceMax<keepdims = 0>(t)  c = Greater(s, ratio)
        d = If(c) <then_branch = a () => (float[n,6] u) { u = RandomUniformLike(t) },
                   else_branch = b () => (float[n,6] v) { v = RandomNormalLike(t) }>""",
    "loop": """d = Loop(three, yes, t) <body = b (int64 i, bool c, float[n,6] u) => (bool more, float[n,6] v) {
        more = Identity(c)  e = RandomNormalLike(u)  v = Add(u, e) }>""",
}


def noisy(draw, opset=18):
    model = parse(f"(float[n,6] x) => (float[n,6] y) {{ t = Tanh(x)  {draw}  y = Mul(t, d) }}", opset)
    constants = {"ratio": np.float32(0.25), "yes": np.True_, "three": np.int64(3)}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in constants.items())
    return model


@TARGETS
@pytest.mark.parametrize("draw", DRAWS)
def test_an_output_of_random_ops_is_compared_and_stays_random(target, draw):
    result = eaves.optimize(noisy(DRAWS[draw]), target, input_shapes={"x": ("n", 6)}, strict=True, compare=False)
    assert result.report.verification.max_error < 1e-5
    if target == "cpu":
        first, second = (outputs(result, {"x": normal(50, 6)})["y"] for _ in range(2))
        assert (first != second).any()
    else:
        assert "NonZero" not in onnx.printer.to_text(result.to_onnx())


@TARGETS
@pytest.mark.parametrize("opset", [9, 18])
def test_a_wrong_rule_before_a_draw_is_caught(target, opset):
    report = run_with(drop_tanh, noisy(DRAWS["normal"], opset), target, input_shapes={"x": (4, 6)}).report
    assert report.verification.status == "passed"
    assert report.fallback.startswith("used exact rules only: with all rules, output 'y' is off by")


@TARGETS
def test_a_draw_inside_a_function_is_fed(target):
    model = noisy("d = custom.Noise<spread = 3.0>(t)")
    model.functions.append(
        onnx.parser.parse_function("""<domain: "custom", opset_import: ["" : 18]>
            Noise <spread> (a) => (b) { b = RandomNormalLike<scale: float = @spread>(a) }""")
    )
    assert eaves.optimize(model, target, input_shapes={"x": (4, 6)}).report.verification.status == "passed"


@TARGETS
@pytest.mark.parametrize(
    ("draw", "text"), [("d = RandomNormalLike<seed = 7.0>(t)", "seed"), (DRAWS["bernoulli"], "1 - p")]
)
def test_xla_warns_where_its_draws_are_not_the_runtimes(target, draw, text):
    report = eaves.optimize(noisy(draw), target, input_shapes={"x": (4, 6)}, compare=False).report
    assert [text in warning for warning in report.warnings] == [True] * (target == "cpu")


def test_the_runtimes_bernoulli_is_still_reversed():
    model = parse("(float[8] p) => (float[8] y) { y = Bernoulli(p) }")
    assert not reference(model, {"p": np.ones(8, np.float32)})["y"].any()
