"""Running totals, ArgMax and TopK against their references, at the sizes where the CPU has forms of its own."""

import numpy as np
import pytest

import eaves
from lowering.runtime.program import Program
from tensor_ir import build
from tensor_ir.errors import TypeRuleError
from tensor_ir.evaluate import evaluate
from tensor_ir.graph import Graph, Node
from tensor_ir.ops.reduction import ArgReduce, Cumulative, TopK
from tensor_ir.types import BFLOAT16, FLOAT32, TensorType
from tests.eaves.models import assert_matches, normal, parse, reference


def graph_of(ops, x):
    parameter = build.parameter("x", TensorType(x.dtype, x.shape))
    return Graph((parameter,), tuple(Node(op, [parameter]) for op in ops), tuple(map(str, ops)))


def check(ops, *arrays, tolerance=0):
    graph = graph_of(ops, arrays[0])
    program = Program(graph)
    for x in arrays:
        for (name, got), wanted in zip(program({"x": x}).items(), evaluate(graph, [x]), strict=True):
            assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), name
            if tolerance:
                np.testing.assert_allclose(got.astype(float), wanted.astype(float), tolerance, tolerance, err_msg=name)
            else:
                np.testing.assert_array_equal(got, wanted, err_msg=name)


def awkward(shape, dtype=FLOAT32):
    """Distinct values, then many ties, zeros of both signs, rows of one infinity, and a few NaNs of both signs."""
    x, random = normal(*shape), np.random.default_rng(1)
    zeros = np.copysign(0, x)
    infinities = np.copysign(np.inf, np.broadcast_to(x[..., :1], shape))
    spoilt = [np.where(random.random(shape) < 2e-3, np.copysign(np.nan, x), each) for each in (x, infinities)]
    return [each.astype(dtype) for each in (x, np.round(x), zeros, infinities, *spoilt)]


@pytest.mark.parametrize(
    ("shape", "axis"), [((4, 1031), 1), ((40_003,), 0), ((900, 5), 1), ((3, 70, 64), 1), ((2, 700, 3), 1)]
)
def test_running_totals(shape, axis):
    x = normal(*shape)
    spoilt = np.where(np.abs(x) > 3.3, np.copysign(np.inf, x), x)
    with np.errstate(invalid="ignore"):
        check([Cumulative("sum", axis)], x, spoilt, tolerance=2e-3)
    check([Cumulative("prod", axis)], 1 + x / 1000, tolerance=1e-3)
    check([Cumulative(how, axis) for how in ("max", "min")], *awkward(shape))
    check([Cumulative(how, axis) for how in ("sum", "prod", "max")], (100 * x).astype(np.int64).astype(np.int8) | 1)


@pytest.mark.parametrize("shape", [(5000, 1), (5000, 64)])
def test_a_running_sum_in_half_precision_keeps_growing(shape):
    check([Cumulative("sum", 0)], np.ones(shape, np.float16))


@pytest.mark.parametrize(("shape", "axis"), [((16, 1024), 1), ((5, 1031, 1), 1), ((5003,), 0), ((300, 20), 0)])
@pytest.mark.parametrize("dtype", [FLOAT32, BFLOAT16, np.dtype(np.float64)], ids=str)
def test_the_first_of_the_best_is_found(shape, axis, dtype):
    check([ArgReduce(how, axis) for how in ("max", "min")], *awkward(shape, dtype))


@pytest.mark.parametrize(
    ("shape", "axis"), [((6, 2048), 1), ((5003,), 0), ((2, 1801, 3), 1), ((600, 7), 1), ((200, 25), 1)]
)
@pytest.mark.parametrize("dtype", [FLOAT32, np.dtype(np.float16), np.dtype(np.float64)], ids=str)
def test_top_k_orders_ties_zeros_and_nans_as_a_sort_does(shape, axis, dtype):
    check([TopK(axis, count, down) for count in (0, 1, 7) for down in (True, False)], *awkward(shape, dtype))


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int32, np.int64, np.uint64])
def test_top_k_tells_apart_integers_that_float32_does_not(dtype):
    small, limits = np.random.default_rng(0).integers(100, size=(4, 1500)).astype(dtype), np.iinfo(dtype)
    ops = [TopK(1, count, down) for count in (1, 5) for down in (True, False)]
    check(ops, small, limits.max - small, limits.min + small)


def test_top_k_of_too_few_elements_is_refused():
    with pytest.raises(TypeRuleError, match="cannot take 4 elements"):
        TopK(0, 4).infer(TensorType(FLOAT32, (3,)))


@pytest.mark.parametrize("rows", [8, "n"])
@pytest.mark.parametrize("suffix", [".eaves", ".mlirbc"])
def test_they_are_saved_and_read_again(rows, suffix, tmp_path):
    model = parse(
        f"""(float[{rows},1024] x) => (float[{rows},3] v, int64[{rows},3] i, int64[{rows},1] a, float[{rows},1024] c)
        <int64[1] k = {{3}}, int64 first = {{0}}> {{
            v, i = TopK(x, k)
            a = ArgMax<axis = 1>(x)
            c = CumSum(x, first)
        }}"""
    )
    path, inputs = tmp_path / f"model{suffix}", {"x": normal(8, 1024)}
    eaves.optimize(model, input_shapes={"x": [rows, 1024]}).save(path)
    program = eaves.load(path) if suffix == ".eaves" else eaves.optimize(path, sample_inputs=inputs).compile()
    assert_matches(program(inputs), reference(model, inputs))
