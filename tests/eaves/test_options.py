import json

import numpy as np
import pytest

import eaves
from tests.eaves.models import assert_matches, layer, normal, parse, reference

PAIR = parse("(float[batch,seq] a, float[batch,seq] b) => (float[batch,seq] y) { y = Add(a, b) }")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"input_shape": {}}, "Did you mean 'input_shapes'"),
        ({"target": "onx"}, "Did you mean 'onnx'"),
        ({"target": "fpga"}, "targets are: 'cpu', 'onnx'"),
        ({"numerics": "fast"}, "numerics.*'exact'"),
        ({"tolerance": -1}, "tolerance"),
        ({"tolerance": float("nan")}, "tolerance"),
        ({"strict": True, "verify": False}, "either strict or verify=False"),
        ({"max_growth": "lots"}, "max_growth"),
        ({"input_shapes": {"x": (-1, 64)}}, "a name such as 'batch'"),
        ({"input_shapes": {"x": (2.5, 64)}}, "a dim is a size"),
        ({"input_shapes": {"xx": (2, 64)}}, "Did you mean 'x'"),
        ({"input_shapes": {"x": (2, 63)}}, "64"),
        ({"input_shapes": {"x": (2,)}}, "2 dims"),
        ({"sample_inputs": {"x": normal(2, 63)}}, r"sample_inputs: input 'x' is \[2,64\], not \[2,63\]"),
        ({"constants": {"x": "text"}}, "constants: input 'x' must be float32"),
        ({"skip_rules": ["transpos"]}, "Did you mean 'transpose'"),
        ({"target": "onnx", "profile": "cpu"}, "leave it out"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(eaves.InvalidOptionError, match=message):
        eaves.optimize(layer(), **options)


def test_growth_defaults_by_target():
    limits = [eaves.Options(**given).growth_limit for given in ({}, {"target": "onnx"}, {"max_growth": 0})]
    assert limits == [0.5, 0.04, 0]


def test_options_have_a_json_form():
    options = eaves.Options(input_shapes={"x": ["batch", "64", np.int64(3)]}, constants={"k": np.arange(2)})
    assert options.input_shapes == {"x": ("batch", 64, 3)}
    assert json.loads(options.model_dump_json())["constants"] == {"k": [0, 1]}
    assert set(eaves.Options.model_json_schema()["properties"]) == set(eaves.Options.model_fields)


def test_dynamic_dims_must_be_mentioned_for_xla():
    with pytest.raises(eaves.InvalidOptionError) as refusal:
        eaves.optimize(PAIR)
    for part in ("a: [batch,seq]", "b: [batch,seq]", "--input-shape a:1,128", "--input-shape a:batch,128"):
        assert part in str(refusal.value)


@pytest.mark.parametrize(
    ("options", "type_"),
    [
        ({"input_shapes": {"a": (2, 3)}}, "float32[2,3]"),
        ({"sample_inputs": {"b": normal(2, 3).astype(np.float64)}}, "float32[2,3]"),
        ({"input_shapes": {"a": ("n", 3)}, "sample_inputs": {"a": normal(2, 3), "b": normal(2, 3)}}, "float32[n,3]"),
        ({"target": "onnx", "sample_inputs": {"a": normal(2, 3)}}, "float32[batch,seq]"),
    ],
)
def test_what_is_said_of_a_named_dim_holds_for_every_input(options, type_):
    report = eaves.optimize(PAIR, **options).report
    assert report.inputs == {"a": type_, "b": type_}
    assert report.verification.status == "passed"


def test_samples_must_fit_the_shapes_asked_for():
    with pytest.raises(eaves.InvalidOptionError, match="sample_inputs: input 'a' must be float32"):
        eaves.optimize(PAIR, input_shapes={"a": (2, 3)}, sample_inputs={"a": normal(4, 3)})


def test_constants_fold_and_are_copied():
    a, b = normal(40, 40), normal(40, 40, seed=1)
    expected = reference(PAIR, {"a": a, "b": b})
    results = [eaves.optimize(PAIR, target, constants={"b": b}) for target in ("cpu", "onnx")]
    b[:] = 0
    assert [(list(each.report.inputs), each.report.verification.status) for each in results] == [(["a"], "passed")] * 2
    assert_matches(results[0].compile()({"a": a}), expected)
    assert_matches(reference(results[1].to_onnx(), {"a": a}), expected)
