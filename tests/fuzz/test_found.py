"""The faults that random graphs have shown, each cut down to its cause."""

import numpy as np
import onnx
import pytest

import eaves
from tensor_ir import build
from tensor_ir.evaluate import evaluate
from tensor_ir.graph import Graph
from tensor_ir.ops.attention import Attention
from tensor_ir.ops.dot import Dot
from tensor_ir.types import FLOAT32, TensorType
from tests.eaves.models import assert_matches, normal, parse, reference


@pytest.mark.parametrize("zeroed", ["Mul(x, zeros)", "MatMul(x, zeros)"])
def test_a_scale_of_zeros_saturates(zeroed):
    model = parse(
        f"(float[3,3] x) => (float[3,3] y) {{ nothing = {zeroed} y = Mul(nothing, c) }}",
        zeros=np.zeros((3, 3), np.float32),
        c=np.float32(1.001),
    )
    assert eaves.optimize(model, "onnx").report.stop_reason == "saturated"


def test_attention_over_no_keys_gives_zeros():
    inputs = [normal(2, 4), normal(0, 4), normal(0, 3)]
    operands = [build.parameter(name, TensorType(FLOAT32, x.shape)) for name, x in zip("qkv", inputs, strict=True)]
    op = Attention(Dot.of("ik", "jk", "ij"), Dot.of("ij", "jd", "id"))
    (result,) = evaluate(Graph(tuple(operands), (op.expand(*operands),)), inputs)
    np.testing.assert_array_equal(result, np.zeros((2, 3)))


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_norm_over_a_dynamic_axis_runs_at_size_0(dtype):
    name = "float" if dtype == np.float32 else "float16"
    model = parse(
        f"""({name}[2,n] x) => ({name}[2,n] y) {{
            mean = ReduceMean(x, last)
            centred = Sub(x, mean)
            squares = Mul(centred, centred)
            variance = ReduceMean(squares, last)
            raised = Add(variance, epsilon)
            spread = Sqrt(raised)
            y = Div(centred, spread)
        }}""",
        last=np.array([-1]),
        epsilon=dtype(0.25),
    )
    optimized = eaves.optimize(model, "onnx", verify=False).to_onnx()
    for length in (0, 1, 5):
        inputs = {"x": normal(2, length).astype(dtype)}
        assert_matches(reference(optimized, inputs), reference(model, inputs))


def test_a_cut_dim_is_not_taken_for_the_whole_one_at_opset_10():
    model = parse(
        "(float[n,2] x) => (float[m,2] y) { rest = Slice(x, start, end) y = Neg(rest) }",
        opset=10,
        start=np.array([1]),
        end=np.array([2**63 - 1]),
    )
    inferred = onnx.shape_inference.infer_shapes(eaves.optimize(model, "onnx", verify=False).to_onnx())
    (rest,) = (value for value in inferred.graph.value_info if value.name == "rest")
    assert rest.type.tensor_type.shape.dim[0].dim_param != "n"
