"""What happens when the original's runtime disagrees with the rule-free graph, or has no kernel for a node."""

import ml_dtypes
import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import eaves
from eaves.frontends.onnx.ops import CONVERTERS
from tensor_ir import build
from tests.eaves.models import assert_matches, normal, parse, reference

TARGETS = pytest.mark.parametrize("target", ["cpu", "onnx"])
WAVES = """(float[2,3] x) => (float[2,3] y) {
    t = Transpose(x)  u = Transpose(t)  [first] a = Sin(u)  b = Tanh(a)  [second] c = Sin(b)  y = Neg(c)
}"""
BRANCH = """(float[2,3] x, bool go) => (float[2,3] y) {
    t = Tanh(x)
    [first] y = If(go) <then_branch = a () => (float[2,3] s) { s = Sin(t) },
        else_branch = b () => (float[2,3] n) { n = Neg(t) }>
}"""


@pytest.fixture
def misread(monkeypatch):
    monkeypatch.setitem(CONVERTERS, "Sin", lambda call: build.call("cos", call[0]))


@pytest.mark.parametrize("options", [{}, {"layouts": {"x": "NC->CN", "y": "NC->CN"}}])
def test_onnx_passes_the_faulty_nodes_through_and_optimizes_the_rest(misread, options, monkeypatch):
    monkeypatch.setattr("eaves.verify.translation.MAX_EXPOSED_BYTES", 50)
    report = eaves.optimize(parse(WAVES), "onnx", strict=True, **options).report
    assert report.notes == [
        "These nodes are left untouched, since Eaves would compute them otherwise: 'first', 'second'."
    ]
    assert report.after.ops["Sin"] == 2
    assert options or "Transpose" not in report.after.ops


def test_onnx_passes_through_the_node_that_holds_the_faulty_one(misread):
    result, inputs = eaves.optimize(parse(BRANCH), "onnx", strict=True), {"x": normal(2, 3), "go": np.array(True)}
    assert "'first'" in result.report.notes[0]
    assert_matches(reference(result.to_onnx(), inputs), reference(parse(BRANCH), inputs))


def test_onnx_forgets_the_sizes_that_it_got_wrong(monkeypatch):
    monkeypatch.setitem(CONVERTERS, "Tile", lambda call: build.concat([call[0]] * 3, 0))
    model = parse("(float[2] x) => (int64[1] y) { t = Tile(x, twice)  y = Shape(t) }", twice=np.array([2]))
    assert reference(eaves.optimize(model, "onnx", strict=True).to_onnx(), {"x": normal(2)})["y"] == [4]


def test_onnx_leaves_alone_all_that_leads_to_a_node_which_magnifies_rounding(monkeypatch):
    monkeypatch.setitem(CONVERTERS, "Add", lambda call: build.add(call[0], build.mul(call[1], 1 + 1e-6)))
    model = parse(
        """(float[4,4] x) => (float[4,4] y) {
            e = Add(x, one)  m = Mul(e, large)  [wave] s = Sin(m)  t = Transpose(s)  y = Transpose(t)
        }""",
        one=np.float32(1),
        large=np.float32(1e5),
    )
    report = eaves.optimize(model, "onnx", strict=True).report
    assert report.notes[0].startswith("Node 'wave' (Sin) magnifies rounding errors, so it and the 2 float nodes")
    assert report.after.ops == {"Add": 1, "Mul": 1, "Sin": 1}
    with pytest.raises(eaves.VerificationError, match=r"The cause is node 'wave' \(Sin\)"):
        eaves.optimize(model)


@pytest.mark.parametrize("text", [WAVES, BRANCH], ids=["plain", "branch"])
def test_xla_fails_and_names_the_node_if_the_reference_does_not_side_with_it(misread, text):
    with pytest.raises(eaves.VerificationError, match=r"even with no rules.*The cause is node 'first'"):
        eaves.optimize(parse(text))


def test_xla_goes_on_with_a_warning_if_the_reference_sides_with_it():
    model = parse("""(float[1,1,6,6] x) => (float[1,1,?,?] y) {
        [pool] p = MaxPool<kernel_shape = [2, 2], dilations = [2, 2], auto_pad = "SAME_UPPER">(x)  y = Tanh(p)
    }""")
    inputs = {"x": normal(1, 1, 6, 6)}
    if reference(model, inputs)["y"].shape == (1, 1, 6, 6):
        pytest.skip("this ONNX Runtime pads a dilated window as the standard says")
    result = eaves.optimize(model, strict=True)
    assert "sides with Eaves on node 'pool'" in result.report.warnings[0]
    assert "onnx.reference" in result.report.verification.reference
    assert_matches(result.compile()(inputs), {"y": ReferenceEvaluator(model).run(None, inputs)[0]})


@TARGETS
def test_the_reference_runs_the_nodes_without_a_kernel(target):
    model = parse(
        "(bfloat16[2,600] x) => (bfloat16[2,1] y) { p = Mul(x, x)  s = ReduceSum(p, last)  y = Add(s, w) }",
        last=np.array([1]),
        w=np.ones(1, ml_dtypes.bfloat16),
    )
    report = eaves.optimize(model, target, strict=True).report
    assert "onnx.reference" in report.verification.reference
    assert "does not load it" in report.notes[0]


def test_a_faulty_node_without_a_kernel_is_found_too(monkeypatch):
    monkeypatch.setitem(CONVERTERS, "Neg", lambda call: call[0])
    model = parse("(bfloat16[4] x) => (bfloat16[4] y) { s = Mul(x, x)  [minus] y = Neg(s) }")
    assert "'minus'" in eaves.optimize(model, "onnx", strict=True).report.notes[1]
    with pytest.raises(eaves.VerificationError, match="node 'minus'"):
        eaves.optimize(model)


def test_a_loop_that_never_ends_under_the_reference_is_stopped(monkeypatch):
    monkeypatch.setattr("eaves.verify.verifier.LOOP_SECONDS", 0.2)
    model = parse("""(bfloat16[1] x) => (bfloat16[1] y) <bool go = {1}> {
        y = Loop("", go, x) <body = step (int64 i, bool c, bfloat16[1] v) => (bool again, bfloat16[1] next) {
            again = Identity(c)  next = Mul(v, v)
        }>
    }""")
    assert "had not ended" in eaves.optimize(model).report.verification.reason
