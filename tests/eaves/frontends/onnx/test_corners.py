"""Where the standard leaves room, the reader gives ONNX Runtime's values. Verification is off, so it mends nothing."""

import numpy as np
import pytest

import eaves
from tensor_ir.errors import InvalidInputError
from tests.eaves.frontends.onnx.reading import check_on_xla, evaluated, one_node, read
from tests.eaves.models import assert_matches, normal, parse, reference

BYTES = np.random.default_rng(0).integers(0, 256, (1, 3, 23, 17), np.uint8)


def check(model, *feeds):
    """The meaning of the graph, and the model that target onnx writes."""
    graph, written = read(model), eaves.optimize(model, "onnx", verify=False).to_onnx()
    for inputs in feeds:
        assert_matches(evaluated(graph, inputs), reference(model, inputs))
        assert_matches(reference(written, inputs), reference(model, inputs))


def resized(x, scales, **attributes):
    return one_node("Resize", x, None, np.float32(scales), **attributes), {"x": x}


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("width", [1.1, 2])
def test_a_resize_by_a_scale_that_keeps_the_size(mode, width):
    check(*resized(normal(1, 1, 5, 5), [1, 1, 1.15, width], mode=mode, antialias=int(mode == "cubic")))


@pytest.mark.parametrize("scales", [(0.6, 0.3), (1.7, 0.5), (1, 0.7)])
@pytest.mark.parametrize(("mode", "antialias", "outside"), [("linear", 1, 0), ("cubic", 1, 1), ("linear", 0, 0)])
def test_resized_bytes_are_equal_to_the_last_bit(scales, mode, antialias, outside):
    attributes = {"mode": mode, "antialias": antialias, "exclude_outside": outside}
    check(*resized(BYTES, [1, 1, *scales], **attributes))
    check(*resized(BYTES.transpose(0, 2, 3, 1).copy(), [1, *scales, 1], **attributes))


@pytest.mark.parametrize("antialias", [0, 1])
def test_resized_bytes_on_xla(antialias):
    check_on_xla(*resized(BYTES, [1, 1, 1.7, 0.6], mode="linear", antialias=antialias))


def pooled(pool, dims="3,3"):
    return parse(
        f"(float[1,1,{dims}] x) => (float[a,b,c,d] y, int64[4] s) {{ p = {pool}(x) y = Neg(p) s = Shape(p) }}", 19
    )


@pytest.mark.parametrize(
    "pool", ["MaxPool<", "LpPool<", "AveragePool<", "AveragePool<count_include_pad=1,pads=[1,0,0,0],"]
)
def test_a_window_that_overhangs_by_less_than_a_stride_counts(pool):
    check(pooled(f"{pool}kernel_shape=[5,4],strides=[3,2]>"), {"x": normal(1, 1, 3, 3)})


def test_a_window_that_overhangs_a_dynamic_size():
    model, inputs = pooled("MaxPool<kernel_shape=[40,2],strides=[40,2]>", "h,w"), {"x": normal(1, 1, 3, 1)}
    assert_matches(reference(eaves.optimize(model, "onnx", verify=False).to_onnx(), inputs), reference(model, inputs))
    result = eaves.optimize(model, input_shapes={"x": (1, 1, "h", "w")}, strict=True)
    with pytest.raises(InvalidInputError, match="window is larger"):
        result.compile()(inputs)


def test_the_size_of_a_dilated_pool_with_auto_pad_is_left_to_the_runtime():
    model = pooled('MaxPool<kernel_shape=[2,2],dilations=[2,2],auto_pad="SAME_UPPER">', "6,6")
    inputs = {"x": normal(1, 1, 6, 6)}
    assert_matches(reference(eaves.optimize(model, "onnx", verify=False).to_onnx(), inputs), reference(model, inputs))


def test_the_declared_sizes_behind_an_unknown_op_may_be_stale():
    model = parse("""(float[3,4] x) => (float[3,4] y) <float[1,4] g> {
        g = com.microsoft.Gelu(x)  n = Shape<end = 1>(g)  count = Cast<to = 1>(n)  y = Div(g, count)
    }""")
    model.opset_import.add(domain="com.microsoft", version=1)
    inputs = {"x": normal(3, 4)}
    assert_matches(reference(eaves.optimize(model, "onnx", verify=False).to_onnx(), inputs), reference(model, inputs))


@pytest.mark.parametrize(
    ("base", "exponents"),
    [
        (np.float32, np.int64([2**24 + 1, -(2**24) - 1, 2**24, 3, -1, 0])),
        (np.float32, np.float64([2**24 + 1, 2**24, 3])),
        (np.float16, np.int32([2049, 70001, 3])),
        (np.int32, np.int64([2**32, 2**32 + 1, 3])),
    ],
)
def test_an_exponent_keeps_its_parity(base, exponents):
    x = np.array([[-1], [1], [0]], base)
    check(one_node("Pow", x, exponents), {"x": x})


@pytest.mark.parametrize("stopped", ["n = {0}, bool go = {1}", "n = {3}, bool go = {0}"])
@pytest.mark.parametrize(("state", "item"), [("2", "q"), ("q", "q"), ("q", "2"), ("", "")])
def test_the_scan_output_of_a_loop_that_never_runs(stopped, state, item):
    model = parse(f"""(float[2] x) => (float[2] y, float[] items) <int64 {stopped}> {{
        y, items = Loop(n, go, x) <body = step (int64 i, bool c, float[{state}] v)
            => (bool d, float[{state}] w, float[{item}] item) {{ d = Identity(c)  w = Tanh(v)  item = Neg(w) }}>
    }}""")
    check(model, {"x": normal(2)})


@pytest.mark.parametrize("skipped", [[], ["kernels"]])
def test_the_layer_norm_of_equal_values_is_zero(skipped):
    model = one_node(
        "LayerNormalization", x := np.repeat(normal(64, 1) * 9, 77, 1), np.ones(77, np.float32), epsilon=1e-12
    )
    program = eaves.optimize(model, verify=False, skip_rules=skipped).compile()
    np.testing.assert_allclose(program({"x": x})["y0"], 0, atol=1e-6)


def test_an_opset_below_1_is_refused():
    with pytest.raises(eaves.InvalidModelError, match="imports no version"):
        read(one_node("Slice", normal(3), [0], [1], opset=-1))
