"""With every rule family skipped, target onnx gives back the nodes that it was given."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import eaves
from eaves.frontends.onnx_runtime import Session
from tests.eaves.targets.onnx.writing import model

FAMILIES = sorted({rule.family for rule in eaves.rules()})
CASES = sorted((Path(__file__).parents[3] / "data").glob("*/*.onnxtxt"))

WASTEFUL = """(float[N,3] x, float[3] shift) => (float[N,4] y) {
    a = Transpose(x)  b = Transpose(a)  c = Identity(b)  d = Relu(c)  e = Relu(c)  unused = Neg(e)
    one = Constant<value = float {1.0}>()  two = Add(one, one)
    f = local.twice(d)  g = Sum(f, e, shift, two)  h = MatMul(g, w)  y = Add(h, bias) }
    <domain: "local", opset_import: ["" : 18]> twice(p) => (q) { q = Add(p, p) }"""


def plain(source, **options):
    result = eaves.optimize(source, "onnx", skip_rules=FAMILIES, **options)
    assert result.report.before.ops == result.report.after.ops
    return result


def nodes(proto):
    return [(node.domain, node.op_type, list(node.input), list(node.output)) for node in proto.graph.node]


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_the_cases_and_the_traps(path):
    assert nodes(plain(path, verify=False).to_onnx()) == nodes(onnx.parser.parse_model(path.read_text()))


def test_nothing_is_cancelled_merged_folded_or_inlined():
    original = model(WASTEFUL, w=(3, 4), bias=(4,))
    result = plain(original)
    assert result.report.verification.status == "passed"
    assert nodes(result.to_onnx()) == nodes(original)
    assert [function.name for function in result.to_onnx().functions] == ["twice"]


def test_shapes_and_constants_still_apply():
    original = model(WASTEFUL, w=(3, 4), bias=(4,))
    result = plain(original, input_shapes={"x": (5, 3)}, constants={"shift": np.ones(3, np.float32)})
    written = result.to_onnx()
    onnx.checker.check_model(written, full_check=True)
    assert result.report.verification.status == "passed"
    assert nodes(written) == nodes(original)
    assert [onnx.printer.to_text(written).count(end) for end in ("(float[5,3] x) =>", "(float[5,4] y)")] == [1, 1]


def test_the_result_does_not_need_the_data_file_of_its_source(tmp_path):
    original, path = model(WASTEFUL, w=(3, 4), bias=(4,)), tmp_path / "model.onnx"
    inputs = {"x": np.ones((2, 3), np.float32), "shift": np.ones(3, np.float32)}
    wanted = Session(original.SerializeToString())(inputs)["y"]
    constant = next(node for node in original.graph.node if node.op_type == "Constant")
    constant.attribute[0].t.CopyFrom(onnx.numpy_helper.from_array(np.float32(1), "one"))
    onnx.save(original, path, save_as_external_data=True, location="data", size_threshold=0, convert_attribute=True)
    plain(path).save(tmp_path / "plain.onnx")
    (tmp_path / "data").unlink()
    np.testing.assert_array_equal(Session(str(tmp_path / "plain.onnx"))(inputs)["y"], wanted)
