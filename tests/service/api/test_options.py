import pytest

from eaves import InvalidOptionError, Options
from service.api.options import gather_options


def test_fields_and_json_make_one_set_of_options():
    fields = [
        ("input_shape", "a:0:batch,3"),
        ("input_shape", "scalar:"),
        ("skip_rules", "layout, fusion"),
        ("skip_rules", "reshape"),
        ("verify", "false"),
        ("tolerance", ""),
        ("target", "cpu"),
        ("options", '{"target": "cpu", "profile": "cpu", "constants": {"k": [1]}}'),
    ]
    assert Options(**gather_options(fields)) == Options(
        input_shapes={"a:0": ("batch", 3), "scalar": ()},
        skip_rules=("layout", "fusion", "reshape"),
        verify=False,
        profile="cpu",
        constants={"k": [1]},
    )


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ([("profile", "profiles/mine.toml")], "built-in"),
        ([("options", '{"profile": "mine.toml"}')], "built-in"),
        ([("sample_inputs", "inputs.npz")], "multipart"),
        ([("options", '{"constants": "constants.npz"}')], "constants"),
        ([("options", '{"progress": 1}')], "unknown option"),
        ([("options", "[]")], "JSON object"),
        ([("options", "[" * 100_000)], "not JSON"),
        ([("target", "cpu"), ("options", '{"target": "onnx"}')], "twice"),
        ([("input_shape", "1,3")], "colon"),
        ([("input_shape", "x:1"), ("input_shape", "x:2")], "two shapes"),
    ],
)
def test_refusals(fields, cause):
    with pytest.raises(InvalidOptionError, match=cause):
        gather_options(fields)
