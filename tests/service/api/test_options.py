import json
import math

import pytest

from eaves import InvalidOptionError, Options
from service.api.options import gather_options
from service.jobs.folder import Order


def test_fields_and_json_make_one_set_of_options():
    fields = [
        ("input_shape", "a:0:batch,3"),
        ("input_shape", "scalar:"),
        ("skip_rules", "layout, fusion"),
        ("skip_rules", "reshape"),
        ("layout", "a:0:NC->CN"),
        ("verify", "false"),
        ("tolerance", ""),
        ("target", "cpu"),
        ("options", '{"target": "cpu", "profile": "cpu", "constants": {"k": [1]}}'),
    ]
    assert Options(**gather_options(fields)) == Options(
        input_shapes={"a:0": ("batch", 3), "scalar": ()},
        skip_rules=("layout", "fusion", "reshape"),
        layouts={"a:0": "NC->CN"},
        verify=False,
        profile="cpu",
        constants={"k": [1]},
    )


@pytest.mark.parametrize("carry", ["present.*=past.*", '{"present.*": "past.*"}'])
def test_dims_and_carry_are_pairs_or_json(carry):
    options = Options(**gather_options([("dim", "a=b=1..8"), ("dim", "batch=4,1"), ("carry", carry)]))
    assert (options.dims, options.carry) == ({"a=b": "1..8", "batch": (1, 4)}, {"present.*": "past.*"})


def test_infinities_reach_the_worker(tmp_path):
    Order("model", gather_options([("constants", '{"mask": [0, -Infinity]}')]), "").write(tmp_path)
    assert Order.read(tmp_path).options == {"constants": {"mask": [0, -math.inf]}}


def test_patterns_are_names_among_those_offered(tmp_path):
    assert gather_options([("patterns", "a, b")], ["a", "b"]) == {"patterns": ["a", "b"]}
    (file := tmp_path / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    for given in ([str(file)], str(file), [["a"]], {"a": 1}):
        with pytest.raises(InvalidOptionError, match="EAVES_PATTERNS"):
            gather_options([("options", json.dumps({"patterns": given}))], ["a"])
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ([("profile", "profiles/mine.toml")], "built-in"),
        ([("options", '{"profile": "mine.toml"}')], "built-in"),
        ([("sample_inputs", "inputs.npz")], "multipart"),
        ([("options", '{"constants": "constants.npz"}')], "constants"),
        ([("options", '{"progress": 1}')], "unknown option"),
        ([("trust", "true")], "unknown option"),
        ([("dump", "folder")], "unknown option"),
        ([("options", "[]")], "JSON object"),
        ([("constants", '{"x": ' + "[" * 400 + "]" * 400 + "}")], "not JSON"),
        ([("options", r'{"skip_rules": ["\ud800"]}')], "not JSON"),
        ([("target", "cpu"), ("options", '{"target": "onnx"}')], "twice"),
        ([("input_shape", "1,3")], "colon"),
        ([("input_shape", "x:1"), ("input_shape", "x:2")], "two shapes"),
    ],
)
def test_refusals(fields, cause):
    with pytest.raises(InvalidOptionError, match=cause):
        gather_options(fields)
