"""Patterns with several results, above all the decoder layer of examples/decoder_layer.py."""

import runpy
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest

import eaves
from eaves import patterns as p
from eaves.patterns import Constant
from tests.eaves.models import normal, parse

EXAMPLE = str(Path(__file__).parents[3] / "examples" / "decoder_layer.py")


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(EXAMPLE)


def optimized(model, *patterns, target="onnx", **options):
    result = eaves.optimize(model, target, patterns=patterns, **options)
    assert (result.report.verification.status, result.report.fallback) == ("passed", None)
    return result


def op_types(result):
    model = result.to_onnx()
    onnx.checker.check_model(model, full_check=True)
    return [node.op_type for node in model.graph.node]


def test_the_example_makes_each_layer_one_op_with_nothing_after_it(capsys):
    runpy.run_path(EXAMPLE, run_name="__main__")
    assert capsys.readouterr().out.splitlines() == [
        "decoder_layer_output_0, key_0, value_0 = eaves.decoder_layer(x_0, past_key_0, past_value_0, mask)",
        "x_2, key_1, value_1 = eaves.decoder_layer(decoder_layer_output_0, past_key_1, past_value_1, mask)",
        "Verification: passed",
    ]


def test_on_xla_the_graph_is_the_calls_alone(example):
    report = optimized(example["small_gpt"](3), example["decoder_layer"], target="cpu").report
    assert report.after.ops == {"decoder_layer": 3}
    assert report.patterns["decoder_layer"].matches == 3


@pytest.mark.parametrize("target", ["onnx", "cpu"])
def test_the_cache_may_have_a_dynamic_length(example, target):
    model = example["small_gpt"](1, "past", "total")
    inputs = {"x_0": normal(2, 3, 32), "mask": normal(2, 1, 3, 9)}
    inputs |= {"past_key_0": normal(2, 4, 6, 8), "past_value_0": normal(2, 4, 6, 8, seed=1)}
    shapes = {"past_key_0": (2, 4, "past", 8), "past_value_0": (2, 4, "past", 8), "mask": (2, 1, 3, "total")}
    result = optimized(model, example["decoder_layer"], target=target, sample_inputs=inputs, input_shapes=shapes)
    assert "past" in str(p.composite_calls(result)[0].parameters["past_key"])


@pytest.mark.parametrize("target", ["onnx", "cpu"])
def test_layers_match_inside_a_loop(example, target):
    nodes, weights = example["layers_and_weights"](2)
    caches = [f"{kind}_{layer}" for layer in (0, 1) for kind in ("key", "value")]
    model = parse(
        f"""(float[2,3,32] x, float[2,1,3,8] mask, {", ".join(f"float[2,4,5,8] past_{name}" for name in caches)})
            => (float[2,3,32] y, {", ".join(f"float[3,2,4,8,8] {name}s" for name in caches)}) {{
            y, {", ".join(f"{name}s" for name in caches)} = Loop<body = step (int64 i, bool go, float[2,3,32] x_0)
                => (bool again, float[2,3,32] x_2, {", ".join(f"float[2,4,8,8] {name}" for name in caches)}) {{
                again = Identity(go)
                {nodes}
            }}>(trips, yes, x)
        }}""",
        opset=20,
        trips=np.array(3),
        yes=np.array(True),
    )
    model.graph.initializer.extend(weights)
    result = optimized(model, example["decoder_layer"], target=target)
    assert len(p.composite_calls(result)) == 2
    if target == "onnx":
        (loop,) = result.to_onnx().graph.node
        inside = [node for node in loop.attribute[0].g.node if node.input[:1] != [loop.attribute[0].g.input[1].name]]
        assert Counter(node.op_type for node in inside) == {"decoder_layer": 2}


def test_an_inner_value_that_is_used_outside_stays_right(example):
    model = example["small_gpt"](1)
    model.graph.output.append(onnx.helper.make_tensor_value_info("weights_0", onnx.TensorProto.FLOAT, (2, 4, 3, 8)))
    counts = Counter(op_types(optimized(model, example["decoder_layer"])))
    assert (counts["decoder_layer"], counts["Softmax"], counts["Concat"], counts["Identity"]) == (1, 1, 0, 0)


def test_a_layer_that_differs_in_one_op_is_explained(example):
    model = example["small_gpt"](1)
    gelu = next(node for node in model.graph.node if node.op_type == "Gelu")
    gelu.attribute[0].s = b"none"
    message = r"found 25 of its 26 ops up to node 'x_1', but at decoder_layer.py:\d+ .* gelu_tanh, .* has gelu \(node"
    with pytest.raises(p.PatternError, match=message):
        optimized(model, example["decoder_layer"])


def test_results_that_only_share_an_operand_are_found_together():
    def both(x, a: Constant, b: Constant):
        return p.tanh(x @ a), p.sin(x @ b)

    model = parse(
        """(float[4,8] x, float[4,8] z) => (float[4,8] t, float[4,8] s, float[4,8] other) {
            u = MatMul(z, b)  other = Sin(u)  l = MatMul(x, a)  t = Tanh(l)  r = MatMul(x, b)  s = Sin(r)
        }""",
        a=normal(8, 8),
        b=normal(8, 8, seed=1),
    )
    for pattern in (p.composite(both), p.composite(both, cost=0)):
        assert sorted(op_types(optimized(model, pattern))) == ["MatMul", "Sin", "both"]


def test_fusing_never_makes_a_cycle():
    def around(x, y):
        inner = p.sin(x)
        return inner, inner + y

    model = parse("(float[4] x) => (float[4] y) { s = Sin(x) t = Tanh(s) y = Add(s, t) }")
    for pattern in (p.composite(around), p.composite(around, cost=0)):
        result = optimized(model, pattern)
        assert op_types(result) == ["Sin", "Tanh", "Add"]
        assert "would make a cycle" in result.report.patterns["around"].reason


def test_of_two_matches_that_need_each_other_one_is_fused():
    @p.composite
    def crossed(x, y):
        return p.sin(x), x * y

    model = parse(
        """(float[4] a, float[4] b) => (float[4] l, float[4] r) {
            sa = Sin(a)  sb = Sin(b)  l = Mul(a, sb)  r = Mul(b, sa)
        }"""
    )
    assert sorted(op_types(optimized(model, crossed))) == ["Mul", "Sin", "crossed"]
