import runpy
from pathlib import Path

import jax
import numpy as np
import onnx
import pytest

import eaves
from eaves.frontends import layouts
from tensor_ir import build
from tests.eaves.models import assert_matches, normal, parse, reference

ROOT = Path(__file__).parents[3]
TARGETS = pytest.mark.parametrize("target", ["cpu", "onnx"])
LAST, BLOCKED = "NCHW->NHWC", "NCHW->NCHW4c"


def last(x):
    return x.transpose(0, 2, 3, 1)


def blocked(x):
    return np.stack([x[:, lane::4] for lane in range(4)], -1)


def unblocked(x):
    return np.stack([x[:, channel // 4, ..., channel % 4] for channel in range(4 * x.shape[1])], 1)


def optimized(model, target="cpu", **options):
    result = eaves.optimize(model, target, **options)
    assert (result.report.verification.status, result.report.fallback) == ("passed", None)
    if target == "onnx":
        onnx.checker.check_model(result.to_onnx(), full_check=True)
    return result


def run(result, inputs):
    return reference(result.to_onnx(), inputs) if result.report.target == "onnx" else result.compile()(inputs)


def transposes(result):
    return sum(count for op, count in result.report.after.ops.items() if op.lower() == "transpose")


def conv(x="1,8,5,6", y="1,12,5,6"):
    text = f"(float[{x}] x) => (float[{y}] y) {{ c = Conv<pads=[1,1,1,1]>(x, w) \n y = Relu(c) }}"
    return parse(text, w=normal(12, 8, 3, 3))


@TARGETS
@pytest.mark.parametrize(("change", "convert"), [(LAST, last), (BLOCKED, blocked)])
def test_input_and_output_with_dims_kept(target, change, convert):
    model, shapes = conv("n,8,?,w", "n,12,?,w"), {"x": ("n", "h", "w", 8) if change == LAST else ("n", 2, "h", "w", 4)}
    result = optimized(
        model, target, layouts={"x": change, "y": change}, input_shapes=shapes if target == "cpu" else {}
    )
    x = normal(2, 8, 3, 7)
    assert_matches(run(result, {"x": convert(x)}), {"y": convert(reference(model, {"x": x})["y"])})


def test_onnx_declares_the_callers_shapes():
    graph = optimized(conv("n,8,?,w", "n,12,rows,w"), "onnx", layouts={"x": LAST, "y": BLOCKED}).to_onnx().graph
    dims = [[d.dim_param or d.dim_value for d in x.type.tensor_type.shape.dim] for x in (*graph.input, *graph.output)]
    assert dims == [["n", 0, "w", 8], ["n", 3, "rows", "w", 4]]


def test_a_bundle_keeps_the_callers_layout_and_no_conversion_is_left(tmp_path):
    model, x = conv("1,8,16,16", "1,12,16,16"), normal(1, 8, 16, 16)
    result = optimized(model, layouts={"x": LAST, "y": LAST})
    assert transposes(result) == 0
    result.save(tmp_path / "m.eaves")
    assert_matches(eaves.load(tmp_path / "m.eaves")({"x": last(x)}), {"y": last(reference(model, {"x": x})["y"])})


@TARGETS
def test_blocks_dissolve_through_slices_pads_concats_and_reductions(target):
    model = parse(
        """(float[1,16,6,6] x, float[1,4,6,6] z) => (float[1,16,1,6] y)
        <int64[1] start = {4}, int64[1] stop = {12}, int64[1] channels = {1}, int64[1] rows = {2},
         int64[8] pads = {0,4,0,0,0,0,0,0}>
        {
            cut = Slice(x, start, stop, channels)
            joined = Concat<axis = 1>(cut, z)
            shifted = Add(joined, bias)
            padded = Pad(shifted, pads)
            y = ReduceMean(padded, rows)
        }""",
        bias=normal(12, 1, 1),
    )
    result = optimized(model, target, layouts=dict.fromkeys("xzy", BLOCKED))
    inputs = {"x": normal(1, 16, 6, 6), "z": normal(1, 4, 6, 6, seed=1)}
    found = run(result, {name: blocked(x) for name, x in inputs.items()})
    assert_matches(found, {"y": blocked(reference(model, inputs)["y"])})
    assert transposes(result) == 0


def test_blocks_dissolve_through_a_pool():
    model = parse("(float[1,8,6,6] x) => (float[1,8,3,3] y) { y = MaxPool<kernel_shape = [2,2], strides = [2,2]>(x) }")
    ops = optimized(model, layouts={"x": BLOCKED, "y": BLOCKED}).report.after.ops
    assert ops in ({"pool_max": 1}, {"shifted_max": 1})


@TARGETS
@pytest.mark.parametrize("blocks", [9, 11])
def test_a_strided_slice_of_blocks_keeps_its_meaning(target, blocks):
    path = ROOT / "tests/data/cases" / f"blocked_layout_slice_{blocks}_blocks.onnxtxt"
    result = optimized(path, target, layouts={"x": "NCHW4c->NCHW", "w": "OIHW4i4o->OIHW", "y": "NCHW4c->NCHW"})
    x, w = normal(1, 8, 5, 6), normal(4 * blocks, 8, 3, 3, seed=1)
    w_blocked = np.stack([blocked(w[lane::4]) for lane in range(4)], -1)
    wanted = reference(onnx.parser.parse_model(path.read_text()), {"x": blocked(x), "w": w_blocked})["y"]
    assert_matches(run(result, {"x": x, "w": w}), {"y": unblocked(wanted)})
    assert target == "cpu" or transposes(result) == 0


@TARGETS
def test_samples_constants_and_defaults_are_in_the_callers_layout(target):
    text = """(float[n,8,2,3] x, float[1,8,2,3] bound, float[1,8,2,3] usual) => (float[n,8,2,3] y)
        { s = Sub(x, bound) \n y = Mul(s, usual) }"""
    x, bound, usual = (normal(1, 8, 2, 3, seed=seed) for seed in range(3))
    result = optimized(
        parse(text, usual=usual),
        target,
        layouts={"x": LAST, "bound": BLOCKED, "usual": BLOCKED},
        sample_inputs={"x": last(x)},
        constants={"bound": blocked(bound)},
    )
    assert result.report.verification.samples[0]["x"] == [1, 2, 3, 8]
    assert_matches(run(result, {"x": last(x)}), {"y": (x - bound) * usual})
    assert_matches(run(result, {"x": last(x), "usual": blocked(bound)}), {"y": (x - bound) * bound})


@TARGETS
def test_a_stablehlo_model(target):
    exported = jax.export.export(jax.jit(lambda x: -x[:, 4:]))(jax.ShapeDtypeStruct((2, 12, 3, 5), "float32"))
    result, x = optimized(exported, target, layouts={"x": LAST, "result": BLOCKED}), normal(2, 12, 3, 5)
    assert_matches(run(result, {"x": last(x)}), {"result": blocked(-x[:, 4:])})


def test_a_dynamic_axis_can_be_blocked_once_it_is_fixed():
    model = parse("(float[n,c] x) => (float[n,c] y) { y = Softmax(x) }")
    result = optimized(model, "onnx", layouts={"x": "NC->NC4c", "y": "NC->NC2c"}, input_shapes={"x": ("n", 3, 4)})
    assert result.report.outputs == {"y": "float32[n,6,2]"}


def test_verification_does_not_rely_on_the_graphs_conversions(monkeypatch):
    monkeypatch.setattr(layouts, "layout_transform", lambda x, change: build.reshape(x, change.shape(x.shape)))
    with pytest.raises(eaves.VerificationError, match="even with no rules"):
        eaves.optimize(conv(), "onnx", layouts={"x": LAST})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layouts": {"x": "NCHW->NCHW3c"}}, "'x' cannot change .* size 8, which the block of 3"),
        ({"layouts": {"y": "NCHW->NCHW8c"}}, "'y' cannot change .* size 12, which the block of 8"),
        ({"layouts": {"x": "NCHW->NCHW2w"}}, "dynamic size w, .* blocks of 2: fix that size with input_shapes"),
        ({"layouts": {"y": "NCHW->NCHW2n"}}, "dynamic size n, which the block of 2 .* input_shapes"),
        ({"layouts": {"x": "NCW->NWC"}}, "NCW has 3 axes, but the tensor has 4"),
        ({"layouts": {"x": "NHWC"}}, "option layouts.x: 'NHWC' is not a change of layout"),
        ({"layouts": {"c": LAST}}, "unknown input or output name 'c'.* 'x', 'y'"),
        (
            {"layouts": {"x": LAST}, "input_shapes": {"x": (1, 8, 5, 6)}},
            r"is \[n,5,w,8\] in NHWC, not \[1,8,5,6\]. That fits the model's own NCHW",
        ),
        ({"layouts": {"x": BLOCKED}, "sample_inputs": {"x": normal(1, 8, 5, 6)}}, "sample_inputs: .* caller's layout"),
        ({"layouts": {"x": LAST}, "constants": {"x": normal(1, 8, 5, 6).tolist()}}, "constants: .* caller's layout"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(eaves.InvalidOptionError, match=message):
        eaves.optimize(conv("n,8,5,w", "n,12,5,w"), "onnx", **options)


def test_missing_shapes_are_asked_for_in_the_callers_layout():
    with pytest.raises(eaves.InvalidOptionError, match=r"x: \[n,5,6,8\]"):
        eaves.optimize(conv("n,8,5,6", "n,12,5,6"), layouts={"x": LAST})


def test_the_example(capsys):
    runpy.run_path(str(ROOT / "examples/layouts.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert "NCHW->NHWC: (1, 32, 32, 3) -> (1, 32, 32, 16), transposes 2 -> 0" in printed
    assert "-> (1, 4, 32, 32, 4)" in printed
    assert printed.count("verification passed") == 2
    assert "size 3, which the block of 4" in printed
