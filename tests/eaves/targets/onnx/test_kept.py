"""Maps, local functions, annotations and metadata come through the whole pipeline."""

import numpy as np
import onnx
import pytest

import eaves
from tests.eaves.models import assert_matches, normal, reference
from tests.eaves.targets.onnx.writing import model, ops

FAMILIES = sorted({rule.family for rule in eaves.rules()})


def optimized(original, **options):
    written = eaves.optimize(original, "onnx", strict=True, **options).to_onnx()
    onnx.checker.check_model(written, full_check=True)
    return written


def classifier(text):
    proto = model(text, w=(5, 2))
    proto.opset_import.add(domain="ai.onnx.ml", version=1)
    return proto


@pytest.mark.parametrize("skipped", [[], FAMILIES], ids=["rules", "none"])
@pytest.mark.parametrize(("key", "labels"), [("int64", "int64s = [3, 7]"), ("string", 'strings = ["a", "b"]')])
def test_a_map_output(key, labels, skipped):
    original = classifier(f"""(float[N,5] x) => (seq(map({key}, float)) y) {{
        t = Transpose(x)  u = Transpose(t)  p = MatMul(u, w)  y = ai.onnx.ml.ZipMap<classlabels_{labels}>(p) }}""")
    written, inputs = optimized(original, skip_rules=skipped), {"x": normal(2, 5)}
    assert written.graph.output == original.graph.output
    assert ("Transpose" in ops(written)) == bool(skipped)
    assert reference(written, inputs)["y"] == [pytest.approx(row) for row in reference(original, inputs)["y"]]


def test_a_map_input(tmp_path):
    original = classifier("""(map(int64, float) x) => (float[1,2] y) {
        v = ai.onnx.ml.DictVectorizer<int64_vocabulary = [0, 1, 2, 3, 4]>(x)  y = MatMul(v, w) }""")
    assert optimized(original).graph.input == original.graph.input
    onnx.save(original, tmp_path / "in.onnx")
    assert eaves.describe(tmp_path / "in.onnx").inputs == {"x": "Map(INT64, FLOAT)"}
    with pytest.raises(eaves.UnsupportedModelError, match="arget onnx"):
        eaves.optimize(original)


def repeated(steps):
    """A function of 12 calls of another, called 12 times after two transposes that cancel."""
    calls = " ".join(f"x{n + 1} = local.Block(x{n})" for n in range(12))
    body = " ".join(f"v{n + 1} = local.Step<slope = 0.5>(v{n})" for n in range(12))
    return model(f"""(float[N,3] x) => (float[N,3] x12) {{ t = Transpose(x)  x0 = Transpose(t)  {calls} }}
        <domain: "local", opset_import: ["" : 18, "local" : 1]> Block (v0) => (v12) {{ {body} }}
        <domain: "local", opset_import: ["" : 18]> Step <slope> (a) => (c) {{ {steps} }}""")


def test_functions_stay_where_inlining_would_multiply_the_file():
    original, inputs = repeated("b = Sin(a)  c = LeakyRelu<alpha: float = @slope>(b)"), {"x": normal(2, 3)}
    written = optimized(original)
    assert ops(written) == {"Block": 12}
    assert written.ByteSize() < 2 * original.ByteSize()
    assert_matches(reference(written, inputs), reference(original, inputs))


def test_functions_whose_copies_simplify_are_still_inlined():
    written = optimized(repeated("b = Transpose(a)  c = Transpose(b)"))
    assert (ops(written), list(written.functions)) == ({"Identity": 1}, [])


def test_annotated_tensors_stay_as_they_are_with_their_scales():
    original = model(
        """(float[2,4] x) => (float[2,3] y) {
            t = Transpose(x)  u = Transpose(t)  p = MatMul(u, w)  m = Mul(p, gain)  s = Add(m, w2)  y = Add(s, w3) }""",
        w=(4, 3),
        gain=np.float32(3),
        w2=np.ones(3, np.float32),
        w3=np.ones(3, np.float32),
        scale=np.float32(3),
        zero=np.uint8(0),
    )
    for name in ("x", "w", "p", "w2", "w3", "y"):
        annotation = original.graph.quantization_annotation.add(tensor_name=name)
        annotation.quant_parameter_tensor_names.add(key="SCALE_TENSOR", value="scale")
        annotation.quant_parameter_tensor_names.add(key="ZERO_POINT_TENSOR", value="zero")
    written = optimized(original)
    for field, key in (("quantization_annotation", "tensor_name"), ("initializer", "name")):
        before, after = ({getattr(x, key): x for x in getattr(each.graph, field)} for each in (original, written))
        assert after == before


@pytest.mark.parametrize("skipped", [[], FAMILIES], ids=["rules", "none"])
def test_initializers_and_values_keep_their_metadata(skipped, tmp_path):
    original = model("(float[2,40] x) => (float[2,50] y) { p = MatMul(x, w)  y = Tanh(p) }", ir_version=10, w=(40, 50))
    value = original.graph.value_info.add(name="p")
    for each in (original.graph.initializer[0], value):
        each.doc_string = f"about {each.name}"
        each.metadata_props.add(key="origin", value=each.name)
    onnx.save(original, tmp_path / "in.onnx", save_as_external_data=True)
    graph = optimized(tmp_path / "in.onnx", skip_rules=skipped).graph
    kept = [graph.initializer[0], *(each for each in graph.value_info if each.name == "p")]
    assert [(x.doc_string, x.metadata_props[0].value) for x in kept] == [("about w", "w"), ("about p", "p")]
