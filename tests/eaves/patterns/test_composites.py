"""Composites: their constants, implementations and costs, and how each format holds them."""

import re
import runpy
import zipfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest

import eaves
from eaves import patterns as p
from eaves.patterns import Constant, PatternError, UnsoundPatternError
from tests.eaves.models import assert_matches, normal, parse, reference
from tests.eaves.patterns.results import op_types, optimized

TESTS = Path(__file__).parents[2]
WEIGHTS = {"w": normal(40, 40, seed=1) / 6, "b": normal(40, seed=2), "v": normal(40, 40, seed=3) / 6}
INPUTS = {"x": normal(3, 40)}


def dense(x, w: Constant, b: Constant):
    return p.tanh(x @ w + b)


def kernel(x, w, b):
    """Its expm1 gives it away in a module."""
    grown = jnp.expm1(jnp.clip(2 * (x @ w + b), -40, 40))
    return grown / (grown + 2)


def two_layers(batch="3"):
    body = "m = MatMul(x, w) a = Add(m, b) h = Tanh(a) g = Gemm<transB=1>(h, v, b) y = Tanh(g)"
    return parse(f"(float[{batch},40] x) => (float[{batch},40] y) {{ {body} }}", **WEIGHTS)


@pytest.fixture(scope="module")
def implemented():
    return optimized(two_layers(), p.composite(dense, domain="com.example", implementation=kernel), target="cpu")


def test_the_example_runs(capsys):
    runpy.run_path(str(TESTS.parent / "examples" / "composite.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert "on XLA: passed" in printed and printed.count("holds w, of shape (64, 32)") == 1
    assert 'stablehlo.composite "com.example.dense_relu"' in printed and "ONNX function dense_relu(x)" in printed


def test_in_onnx_constants_live_inside_the_function():
    model = optimized(two_layers("n"), p.composite(dense, domain="com.example")).to_onnx()
    onnx.checker.check_model(model, full_check=True)
    assert [(x.domain, x.op_type, len(x.input)) for x in model.graph.node] == [("com.example", "dense", 1)] * 2
    assert not model.graph.initializer
    assert [[node.op_type for node in f.node].count("Constant") for f in model.functions] == [2, 2]
    assert_matches(reference(model, INPUTS), reference(two_layers(), INPUTS))
    assert_matches(
        optimized(model, target="cpu", sample_inputs=INPUTS).compile()(INPUTS), reference(two_layers(), INPUTS)
    )


def test_equal_calls_share_one_function():
    model = parse("(float[4] x) => (float[4] y) { a = Cos(x) b = Sin(a) c = Cos(b) y = Sin(c) }")
    written = optimized(model, p.composite(lambda x: p.sin(p.cos(x)), name="wave")).to_onnx()
    assert (len(written.graph.node), [(f.name, f.overload) for f in written.functions]) == (2, [("wave", "")])


def test_a_code_generator_is_handed_the_constants_as_the_pattern_takes_them(implemented):
    first, second = p.composite_calls(implemented)
    assert (first.domain, first.name, list(first.parameters)) == ("com.example", "dense", ["x"])
    assert (first.parameters["x"].shape, first.results[0].shape, first.sources) == ((3, 40), (3, 40), ("m", "a", "h"))
    assert_matches(first.constants, {"w": WEIGHTS["w"], "b": WEIGHTS["b"]})
    assert_matches(second.constants, {"w": WEIGHTS["v"].T, "b": WEIGHTS["b"]})


@pytest.mark.parametrize("has_default", [False, True])
def test_a_constant_never_matches_an_input_until_it_is_bound(has_default):
    stored = {name: WEIGHTS[name] for name in ("b", "w")[: 1 + has_default]}
    model = parse("(float[3,40] x, float[40,40] w) => (float[3,40] y) { g = Gemm(x, w, b) y = Tanh(g) }", **stored)
    assert op_types(optimized(model, p.composite(dense))) == ["Gemm", "Tanh"]
    (call,) = p.composite_calls(optimized(model, p.composite(dense), constants={"w": WEIGHTS["v"]}))
    assert list(call.parameters) == ["x"]
    np.testing.assert_array_equal(call.constants["w"], WEIGHTS["v"])


@pytest.mark.parametrize(
    ("wanted", "stored", "matches"),
    [
        (2, 2, True),
        (2, [2, 2, 2], True),
        (2, 2.001, False),
        (2, [2, 2, 3], False),
        (np.array([1, 2, 3]), [1, 2, 3], True),
        (np.array([1, 2, 3]), [1, 3, 2], False),
        (np.array([1, 2, 3]), [[1], [2], [3]], False),
    ],
)
def test_a_literal_matches_only_a_constant_of_its_value(wanted, stored, matches):
    model = parse("(float[3,3] x) => (float[3,3] y) { m = Mul(x, c) y = Sin(m) }", c=np.array(stored, np.float32))
    result = optimized(model, p.composite(lambda x: p.sin(x * wanted), name="wave"))
    assert result.report.patterns["wave"].used == matches


def test_in_stablehlo_it_is_a_composite_that_holds_its_constants(implemented, tmp_path):
    text = implemented.save(tmp_path / "model.mlir")[0].read_text()
    assert len(re.findall(r'stablehlo.composite "com.example.dense" %\w+ \{', text)) == 2
    assert len(re.findall(r"stablehlo.constant .* : tensor<40x40xf32>", text)) == 2
    assert "exponential_minus_one" in text and "stablehlo.tanh" not in text


def test_the_implementation_is_what_runs(implemented):
    assert "exponential-minus-one" in implemented.compile().executables[0].compiled.as_text()


@pytest.mark.parametrize(
    ("implementation", "error", "message"),
    [
        (lambda x, w: jnp.tanh(x @ w), UnsoundPatternError, "its implementation gives"),
        (lambda x, w, b: (x @ w + b).T, PatternError, r"its implementation gives \(float32\[40,3\]\)"),
        (lambda x: x.nothing, PatternError, r"its implementation fails at test_composites.py:\d+, AttributeError"),
    ],
)
def test_a_wrong_implementation_is_refused(implementation, error, message):
    with pytest.raises(error, match=message):
        eaves.optimize(two_layers(), patterns=[p.composite(dense, implementation=implementation)], verify=False)


@pytest.mark.parametrize("trust", [False, True])
def test_a_bundle_runs_the_implementation_without_its_code(implemented, tmp_path, trust):
    (path,) = implemented.save(tmp_path / "model.eaves")
    with zipfile.ZipFile(path) as archive:
        assert b"implementation" not in archive.read("graph.json")
    program = eaves.load(path, trust=trust)
    assert_matches(program(INPUTS), reference(two_layers(), INPUTS))
    assert trust or "exponential-minus-one" in program.executables[0].compiled.as_text()
    assert [list(call.constants) for call in p.composite_calls(program)] == [["w", "b"]] * 2


def test_a_bundle_with_dynamic_dims_runs_the_body(tmp_path):
    result = optimized(
        two_layers("n"), p.composite(dense, implementation=kernel), target="cpu", input_shapes={"x": ("n", 40)}
    )
    program = eaves.load(result.save(tmp_path / "model.eaves")[0])
    assert_matches(program(INPUTS), reference(two_layers(), INPUTS))


def test_a_bundle_runs_the_body_in_place_of_a_call_to_the_host(tmp_path):
    def on_host(x, w, b):
        return jax.pure_callback(np.tanh, jax.ShapeDtypeStruct(x.shape, x.dtype), x @ w + b)

    result = optimized(two_layers(), p.composite(dense, implementation=on_host), target="cpu")
    assert "stablehlo.tanh" in result.save(tmp_path / "model.mlir")[0].read_text()
    program = eaves.load(result.save(tmp_path / "model.eaves")[0], trust=True)
    assert_matches(program(INPUTS), reference(two_layers(), INPUTS))


def test_a_stored_bundle_with_composites_still_loads():
    program = eaves.load(TESTS / "data" / "composites_1.eaves")
    assert_matches(program(INPUTS), reference(two_layers(), INPUTS))
    assert [call.name for call in p.composite_calls(program)] == ["dense"] * 2


@pytest.mark.parametrize("target", ["onnx", "cpu"])
def test_a_composite_with_a_cost_is_used_where_it_pays(target):
    def cost(w):
        return 1e-9 if np.array_equal(w.value, WEIGHTS["w"]) else 1.0

    result = optimized(two_layers(), p.composite(dense, cost=cost), target=target)
    assert [call.sources for call in p.composite_calls(result)] == [("m", "a", "h")]
    forced = optimized(two_layers(), p.composite(dense, cost=1.0, required=True), target=target)
    assert forced.report.after.predicted_seconds == pytest.approx(2)


def test_of_overlapping_patterns_the_first_given_wins():
    def matmul(x, w: Constant, b: Constant):
        return x @ w + b

    def squash(x, b: Constant):
        return p.tanh(x + b)

    matmul, squash = p.composite(matmul), p.composite(squash)
    assert op_types(optimized(two_layers(), matmul, squash)) == ["matmul", "Tanh"] * 2
    assert op_types(optimized(two_layers(), squash, matmul)) == ["MatMul", "squash"] * 2
