"""All that a model says about itself, and all that Eaves does not understand, comes through."""

import numpy as np
import onnx
import pytest

from eaves.frontends.onnx.load import load_onnx
from eaves.frontends.onnx.reader import read_onnx
from eaves.frontends.onnx_runtime import Session
from eaves.targets.onnx.read import convert_or_pass
from eaves.targets.onnx.write.model import SerializedModel, write_onnx
from tests.eaves.targets.onnx.writing import checked, feeds, model, ops, rewritten

LINEAR = "(float[batch,?,40] x) => (float[batch,?,50] y) { [matmul] p = MatMul(x, w)  [act] y = Relu(p) }"


def test_names_types_and_metadata_are_kept():
    original = model(LINEAR, 15, w=(40, 50))
    original.producer_name, original.doc_string, original.model_version = "maker", "about the model", 7
    original.graph.doc_string, original.graph.node[1].doc_string = "about the graph", "about the node"
    original.graph.input[0].doc_string = "about the input"
    onnx.helper.set_model_props(original, {"labels": "cat,dog"})
    result = rewritten(original)
    for node in original.graph.node:
        node.ClearField("domain")
    for field in ("ir_version", "opset_import", "producer_name", "doc_string", "model_version", "metadata_props"):
        assert getattr(result, field) == getattr(original, field)
    for field in ("name", "doc_string", "input", "output", "node", "initializer"):
        assert getattr(result.graph, field) == getattr(original.graph, field)


def test_fixed_shapes_reach_the_outputs():
    (output,) = rewritten(model(LINEAR, w=(40, 50)), input_shapes={"x": (2, "time", 40)}).graph.output
    assert onnx.helper.printable_type(output.type) == "FLOAT, 2xtimex50"


def test_a_fused_node_takes_the_name_of_its_main_part():
    text = "(float[1,2,4] x) => (float[1,3,3] y) { [conv] c = Conv(x, w)  [scale] s = Mul(c, k)  y = Add(s, k) }"
    assert [node.name for node in checked(model(text, w=(3, 2, 2), k=(3, 1))).graph.node] == ["conv"]


def test_an_initializer_is_feedable_only_from_ir_version_4():
    text = "(float[2] x, float[2] k = {1.0, 2.0}) => (float[2] y) { y = Mul(x, k) }"
    assert [value.name for value in checked(model(text, 9, 4)).graph.input] == ["x", "k"]
    assert [value.name for value in checked(model(text, 9, 3)).graph.input] == ["x"]


def test_a_custom_op_passes_through_while_its_surroundings_shrink():
    text = """(float[2,3] x) => (float[2,3] y) { a = Transpose(x)  b = Transpose(a)
        [mine] c, "", d = local.Mystery<level = 3, mode = "odd">(b, "", x)  y = Identity(d) }"""
    (node,) = rewritten(model(text)).graph.node
    assert (node.name, node.domain, node.input, node.output) == ("mine", "local", ["x", "", "x"], ["c", "", "y"])
    assert node.attribute == model(text).graph.node[2].attribute


def test_functions_and_settled_branches_are_inlined():
    text = """(float[2] x) => (float[2] y) <bool yes = {1}> { y = If(yes) <
        then_branch = a () => (float[2] t) { t = local.Twice(x) }, else_branch = b () => (float[2] e) { e = Neg(x) }> }
        <domain: "local", opset_import: ["" : 18]> Twice (v) => (w) { w = Add(v, v) }"""
    result = checked(model(text))
    assert (ops(result), list(result.functions)) == ({"Add": 1}, [])


def test_a_branch_may_give_an_outer_value_or_a_constant():
    text = """(float[2] x, bool c) => (float[2] y, float[2] z) { y, z = If(c) <
        then_branch = a () => (float[2] p, float[2] q) { p = Identity(x)  q = Identity(x) },
        else_branch = b () => (float[2] r, float[2] s) { r = Neg(k)  s = Neg(k) }> }"""
    original = model(text, k=np.array([1, 2], np.float32))
    session, x = Session(rewritten(original).SerializeToString()), np.array([3, 4], np.float32)
    for flag, wanted in ((True, [3, 4]), (False, [-1, -2])):
        assert [value.tolist() for value in session({"x": x, "c": np.array(flag)}).values()] == [wanted, wanted]


def test_quantized_ops_keep_their_pairs_and_small_weights():
    text = """(float[1,5,5,2] x) => (float[1,3,4,4] y) <float s = {0.05}, int8 z = {0}, float two = {2.0}> {
        t = Transpose<perm=[0,3,1,2]>(x)  q = QuantizeLinear(t, s, z)  d = DequantizeLinear(q, s, z)
        w = DequantizeLinear(packed, s, z)  c = Conv(d, w)  m = Mul(c, two)  r = Relu(m)
        p = QuantizeLinear(r, s, z)  y = DequantizeLinear(p, s, z) }"""
    original = model(text, packed=np.arange(24, dtype=np.int8).reshape(3, 2, 2, 2))
    result = checked(original)
    wiring = [{(node.op_type, node.input[0], *node.output) for node in each.graph.node} for each in (original, result)]
    assert wiring[0] == wiring[1]
    assert [tensor.data_type for tensor in result.graph.initializer if tensor.dims] == [onnx.TensorProto.INT8]


@pytest.mark.parametrize(
    "head",
    [
        "t = Transpose(table)  y = MatMul(n, t)",
        "y = Gemm<transB=1>(n, table)",
        "t = Transpose(table)  u = Neg(t)  y = MatMul(n, u)",
    ],
)
def test_a_tied_weight_is_stored_once(head):
    text = f"(int64[N] ids) => (float[N,600] y) {{ e = Gather(table, ids)  n = Mul(e, gain)  {head} }}"
    original = model(text, table=(600, 32), gain=(32,))
    assert checked(original, N=[2]).ByteSize() < 1.02 * original.ByteSize()


@pytest.mark.parametrize(("limit", "names"), [(10**6, ["out.onnx"]), (1000, ["out.onnx", "out.onnx.data"])])
def test_weights_go_outside_only_when_they_must(tmp_path, limit, names):
    original = model("(float[2,40] x) => (float[2,50] y) { y = MatMul(x, w) }", w=(40, 50))
    inputs, path = feeds(original, {}), tmp_path / "out.onnx"
    wanted = Session(original.SerializeToString())(inputs)["y"]
    for source in (original, path):  # The second round overwrites the very files that it reads.
        loaded = load_onnx(source)
        files = SerializedModel(write_onnx(read_onnx(loaded, convert=convert_or_pass), loaded), limit).save(path)
        assert [file.name for file in files] == sorted(file.name for file in tmp_path.iterdir()) == names
        np.testing.assert_array_equal(Session(str(path))(inputs)["y"], wanted)


def test_a_failed_save_leaves_the_old_file(tmp_path):
    loaded, path = load_onnx(model(LINEAR, w=(40, 50))), tmp_path / "out.onnx"
    written = SerializedModel(write_onnx(read_onnx(loaded, convert=convert_or_pass), loaded), max_inline_bytes=0)
    path.write_bytes(b"old")
    (tmp_path / "out.onnx.data").mkdir()
    with pytest.raises(OSError, match=r"out\.onnx\.data"):
        written.save(path)
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir() if file.is_file()} == {"out.onnx": b"old"}


def test_an_attribute_kept_in_external_data_comes_along(tmp_path):
    original, table = model("(float[2] x) => (float[2] y) { y = local.Lookup(x) }"), np.arange(500.0)
    original.graph.node[0].attribute.append(onnx.helper.make_attribute("table", onnx.numpy_helper.from_array(table)))
    onnx.save(original, tmp_path / "in.onnx", save_as_external_data=True, convert_attribute=True)
    (node,) = rewritten(tmp_path / "in.onnx").graph.node
    np.testing.assert_array_equal(onnx.numpy_helper.to_array(node.attribute[0].t), table)


def test_inner_dims_are_named_only_if_the_source_names_them():
    bare = model(LINEAR, w=(40, 50))
    for original, name in ((bare, ""), (onnx.shape_inference.infer_shapes(bare), "batch")):
        result = next(value for value in rewritten(original).graph.value_info if value.name == "p")
        assert result.type.tensor_type.shape.dim[0].dim_param == name


@pytest.mark.parametrize("trips", [0, 3])
def test_a_loop_with_no_condition_stacks_items_of_the_declared_shape(trips):
    proto = model("""(int64 trips, float[5] x) => (float[?,1] items) {
        items = Loop(trips, "") <body = step (int64 iteration, bool go) => (bool again, float[1] item) {
            again = Identity(go)
            axes = Constant<value_ints = [0]>()
            one = Constant<value_ints = [1]>()
            start = Unsqueeze(iteration, axes)
            end = Add(start, one)
            item = Slice(x, start, end)
        }>
    }""")
    x = np.arange(5, dtype=np.float32)
    items = Session(rewritten(proto).SerializeToString())({"trips": np.array(trips), "x": x})["items"]
    np.testing.assert_array_equal(items, x[:trips, None], strict=True)
