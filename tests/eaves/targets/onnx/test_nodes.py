"""What the reader takes apart, the writer puts back in as few nodes, at every opset."""

from dataclasses import replace

import numpy as np
import onnx
import pytest

from eaves.frontends.onnx.declared import count_ops
from eaves.frontends.onnx.load import load_onnx
from eaves.frontends.onnx.reader import read_onnx
from eaves.frontends.onnx_runtime import onnxruntime
from eaves.targets.onnx.read import convert_or_pass
from eaves.targets.onnx.write.model import write_onnx
from eaves.targets.onnx.write.support import Opset
from tests.eaves.targets.onnx.writing import checked, model, ops, rewritten

OPSETS = [7, 9, 11, 13, 18, 23]
VARIANCE = np.array([0.5, 1.0, 2.0], np.float32)

ONE_NODE = {
    "conv": (
        "(float[N,4,5,6] x) => (float[N,6,3,5] y) { y = Conv<group=2, strides=[2,1], pads=[1,0,1,1]>(x, w, b) }",
        {"w": (6, 2, 3, 3), "b": (6,)},
    ),
    "conv with fed weights": (
        "(float[N,2,5] x, float[3,2,2] w, float[3] b) => (float[N,3,3] y) { y = Conv<dilations=[2]>(x, w, b) }",
        {},
    ),
    "transposed conv": (
        """(float[N,4,3] x) => (float[N,6,9] y)
        { y = ConvTranspose<group=2, strides=[3], pads=[1,0], output_padding=[1]>(x, w, b) }""",
        {"w": (4, 3, 3), "b": (6,)},
    ),
    "gemm": (
        "(float[3,N] x, float[4,3] w, float[4] b) => (float[N,4] y) { y = Gemm<transA=1, transB=1>(x, w, b) }",
        {},
    ),
    "scaled gemm": (
        "(float[N,3] x, float[3,4] w, float[4] b) => (float[N,4] y) { y = Gemm<alpha=2.0, beta=3.0>(x, w, b) }",
        {},
    ),
    "broadcast batches": ("(float[N,1,2,3] x, float[1,5,3,4] w) => (float[N,5,2,4] y) { y = MatMul(x, w) }", {}),
    "vector times matrices": ("(float[3] x, float[N,3,4] w) => (float[N,4] y) { y = MatMul(x, w) }", {}),
    "matrices times vector": ("(float[N,2,3] x, float[3] w) => (float[N,2] y) { y = MatMul(x, w) }", {}),
    "batch norm": (
        "(float[N,3,4] x) => (float[N,3,4] y) { y = BatchNormalization(x, g, b, m, v) }",
        {"g": (3,), "b": (3,), "m": (3,), "v": VARIANCE},
    ),
    "outer sum": ("(float[N,1] x, float[3] z) => (float[N,3] y) { y = Add(x, z) }", {}),
    "rank from a constant": ("(float[N] x) => (float[1,1,N] y) { y = Add(x, c) }", {"c": (1, 1, 1)}),
    "softmax": ("(float[N,3,4] x) => (float[N,3,4] y) { y = Softmax<axis=1>(x) }", {}),
    "mean": ("(float[N,3,4] x) => (float y) { y = ReduceMean<keepdims=0>(x) }", {}),
    "global pool": ("(float[N,3,4,5] x) => (float[N,3,1,1] y) { y = GlobalAveragePool(x) }", {}),
    "row": ("(float[3,N,4] x) => (float[3,4] y) <int64 i = {-1}> { y = Gather<axis=1>(x, i) }", {}),
    "split": ("(float[N,6] x) => (float[N,3] y, float[N,3] z) { y, z = Split<axis=1>(x) }", {}),
    "flatten": ("(float[N,3,N] x) => (float[a,b] y) { y = Flatten<axis=2>(x) }", {}),
    "sum of three": ("(float[N] x, float[N] z) => (float[N] y) { y = Sum(x, z, x) }", {}),
}


@pytest.mark.parametrize("opset", OPSETS)
@pytest.mark.parametrize("name", ONE_NODE)
def test_one_node_stays_one(name, opset):
    text, weights = ONE_NODE[name]
    if opset >= 18:
        text = text.replace("Split<", "Split<num_outputs=2, ")
    original = model(text, opset, 10, **weights)
    assert ops(checked(original, rules=False, N=[1, 2])) == ops(original)


@pytest.mark.parametrize("opset", [7, 10])
@pytest.mark.parametrize("node", ["Clip<min=-0.5, max=0.25>(x)", "Pad<pads=[0,1,2,0], value=2.0>(x)"])
def test_old_attribute_forms(node, opset):
    original = model(f"(float[N,3] x) => (float[a,b] y) {{ y = {node} }}", opset)
    assert ops(checked(original, N=[1, 2])) == ops(original)


@pytest.mark.parametrize(
    ("equation", "a", "b", "result"),
    [
        ("bhqd,bhkd->bhqk", "N,2,3,4", "N,2,5,4", "N,2,3,5"),
        ("bqhd,bkhd->bhqk", "N,3,2,4", "N,5,2,4", "N,2,3,5"),
        ("ijk,kjl->li", "N,3,4", "4,3,5", "5,N"),
        ("i,j->ji", "N", "3", "3,N"),
        ("ij,ij->", "N,3", "N,3", ""),
        ("bij,bj->bi", "N,3,4", "N,4", "N,3"),
        ("abk,kcd->acbd", "N,2,3", "3,4,5", "N,4,2,5"),
    ],
)
def test_any_contraction_becomes_a_matmul(equation, a, b, result):
    output = f"float[{result}]" if result else "float"
    text = f'(float[{a}] a, float[{b}] b) => ({output} y) {{ y = Einsum<equation="{equation}">(a, b) }}'
    written = ops(checked(model(text), N=[1, 3]))
    assert written.get("MatMul", 0) + written.get("Gemm", 0) == 1


LAYER_NORM = """(float[N,3,8] x) => (float[N,3,8] y) <float two = {2.0}, float tiny = {0.001}> {
    mean = ReduceMean<axes=[-1]>(x)  centred = Sub(x, mean)  square = Pow(centred, two)
    variance = ReduceMean<axes=[-1]>(square)  safe = Add(variance, tiny)  spread = Sqrt(safe)
    unit = Div(centred, spread)  scaled = Mul(unit, g)  y = Add(scaled, b) }"""
GELU = """(float[N,8] x) => (float[N,8] y) <float root = {1.4142135}, float one = {1.0}, float half = {0.5}> {
    a = Div(x, root)  b = Erf(a)  c = Add(b, one)  d = Mul(x, c)  y = Mul(d, half) }"""


def test_composites_take_one_node_where_the_opset_has_it():
    assert ops(checked(model(LAYER_NORM, 17, g=(8,), b=(8,)), N=[2])) == {"LayerNormalization": 1}
    assert ops(checked(model(GELU, 20, 9), N=[2])) == {"Gelu": 1}


@pytest.mark.parametrize(
    ("text", "fused"), [(LAYER_NORM, "LayerNormalization"), (GELU, "Gelu")], ids=["layer norm", "gelu"]
)
def test_onnx_runtime_still_fuses_what_an_old_opset_decomposes(text, fused, tmp_path):
    weights = {"g": (8,), "b": (8,)} if text is LAYER_NORM else {}
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    onnxruntime.InferenceSession(checked(model(text, 13, **weights), N=[2]).SerializeToString(), options)
    assert ops(onnx.load(options.optimized_model_filepath)) == {fused: 1}


def test_no_op_is_written_for_a_dtype_that_onnx_runtime_lacks():
    text = "(int64[4] x) => (int64[4] y) <int64 zero = {0}> { y = Max(x, zero) }"
    assert ops(checked(model(text))) == {"Max": 1}


def test_a_matmul_that_is_also_an_output_is_computed_once():
    text = "(float[2,3] x) => (float[2,4] p, float[2,4] y) { p = MatMul(x, w)  y = Add(p, b) }"
    assert ops(checked(model(text, w=(3, 4), b=(4,)))) == {"MatMul": 1, "Add": 1}


def test_a_large_mask_that_hides_nothing_is_dropped():
    text = """(float[2,40,40] x) => (float[2,40,40] y) <float zero = {0.0}, float low = {-1e38}> {
        mask = Where(seen, zero, low)  masked = Add(x, mask)  y = Softmax(masked) }"""
    assert ops(checked(model(text, seen=np.ones((1, 40, 40), bool)))) == {"Softmax": 1}


def test_a_half_precision_norm_gains_no_casts():
    halves = {"g": np.ones(8, np.float16) / 2, "b": np.ones(8, np.float16)}
    text = LAYER_NORM.replace("float", "float16").replace("{2.0}", "{16384}").replace("{0.001}", "{5145}")
    original = model(text, 13, **halves)
    assert ops(rewritten(original)) == ops(original)


def test_an_inference_dropout_goes_even_if_it_names_its_mask():
    text = "(float[3] x) => (float[3] y) { kept, mask = Dropout(x)  y = Relu(kept) }"
    assert ops(checked(model(text, 9))) == {"Relu": 1}


def test_an_infinite_scale_stays_out_of_a_batch_norm():
    text = "(float[2,3,4] x) => (float[2,3,4] y) { m = Mul(x, scale)  y = Add(m, bias) }"
    assert ops(checked(model(text, scale=(3, 1), bias=(3, 1)))) == {"BatchNormalization": 1}
    checked(model(text, scale=np.array([[1], [-np.inf], [2]], np.float32), bias=(3, 1)))


def test_a_bfloat16_einsum_stays_whole():
    text = '(bfloat16[2,3] a, bfloat16[3,4] b) => (bfloat16[2,4] y) { y = Einsum<equation="ik,kj->ij">(a, b) }'
    assert ops(rewritten(model(text, 28, 13))) == {"Einsum": 1}


def test_the_writer_leaves_moves_to_the_rules():
    text = """(float[2,3,4] x) => (float[24] y) <int64[2] a = {6, 4}, int64[1] b = {24}> {
        p = Transpose<perm=[1,0,2]>(x)  q = Transpose<perm=[1,0,2]>(p)  r = Reshape(q, a)  y = Reshape(r, b) }"""
    assert ops(checked(model(text), rules=False)) == {"Transpose": 2, "Reshape": 2}
    assert ops(checked(model(text))) == {"Reshape": 1}


def test_the_writer_fuses_only_what_its_offers_say():
    source = load_onnx(model("(float[2,3] x) => (float[2,4] y) { p = MatMul(x, w)  y = Add(p, b) }", w=(3, 4), b=(4,)))
    planned = Opset.of(source.model).plan(read_onnx(source, convert=convert_or_pass))
    assert count_ops(write_onnx(planned.graph, source, planned.offers)) == {"Gemm": 1}
    apart = {node: replace(offer, fuses=None) for node, offer in planned.offers.items()}
    assert count_ops(write_onnx(planned.graph, source, apart)) == {"MatMul": 1, "Add": 1}


def test_the_keys_of_attention_are_transposed_once():
    text = """(float[1,200,6,64] q, float[1,200,6,64] k) => (float[1,6,200,200] y) {
        a = Transpose<perm=[0,2,1,3]>(q)  b = Transpose<perm=[0,2,3,1]>(k)  y = MatMul(a, b) }"""
    assert ops(checked(model(text))) == {"Transpose": 2, "MatMul": 1}
