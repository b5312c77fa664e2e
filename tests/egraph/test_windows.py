"""The rules that clip windows and split transposed convolutions, over random attributes."""

import numpy as np
import pytest

from egraph.rules.phases import transposed_conv_by_phases, transposed_conv_phase_by_phase
from egraph.rules.transpose import channels_last
from egraph.rules.windows import clip_conv_window, clip_pool_window
from tensor_ir import build
from tensor_ir.dims import symbol
from tensor_ir.evaluate import evaluate
from tensor_ir.graph import Graph, Node
from tensor_ir.ops.window import Conv, Pool, Sweep
from tensor_ir.types import FLOAT16, FLOAT32, TensorType


def rewritten(rule, op, *arrays, shapes=()):
    """The rule's result, once its values are checked. `shapes` stand in for those of the first arrays."""
    shapes = [*shapes, *(array.shape for array in arrays[len(shapes) :])]
    inputs = tuple(build.parameter(str(n), TensorType(arrays[0].dtype, shape)) for n, shape in enumerate(shapes))
    root = Node(op, inputs)
    result = rule.apply({"root": root, "op": op} | dict(zip(("x", "kernel"), inputs, strict=False)))
    if result is not None:
        assert result.type == root.type
        wanted, found = evaluate(Graph(inputs, (root, result)), arrays)
        np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=1e-5, err_msg=str(op))
    return result


def draw(random, *bounds):
    return [int(random.integers(low, high + 1)) for low, high in bounds]


def wide_sweep(random):
    return Sweep(*draw(random, (1, 8), (1, 5), (0, 12), (0, 12), (1, 3)))


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("reducer", ["max", "sum", "mean", "mean_inside"])
def test_a_clipped_pool_keeps_its_values(reducer):
    random, fired = np.random.default_rng(0), 0
    for _ in range(200):
        x = random.standard_normal(draw(random, (1, 5), (1, 5)), np.float32)
        fired += bool(rewritten(clip_pool_window, Pool(reducer, (wide_sweep(random), wide_sweep(random))), x))
    assert fired > 50


def test_a_clipped_mean_does_not_overflow_in_half_precision():
    op = Pool("mean", (Sweep(100_000, 1, 0, 99_997),))
    assert rewritten(clip_pool_window, op, np.full(3, 60_000, FLOAT16)).dtype == FLOAT16


def test_a_clipped_convolution_keeps_its_values():
    random, fired = np.random.default_rng(0), 0
    for _ in range(200):
        sweeps = wide_sweep(random), wide_sweep(random)
        x = random.standard_normal((2, *draw(random, (1, 5), (1, 5)), 4), np.float32)
        kernel = random.standard_normal((*(sweep.size for sweep in sweeps), 2, 6), np.float32)
        op = Conv(sweeps, 2, channels_last(4), (3, 2, 0, 1))
        if 0 not in op.infer(TensorType(FLOAT32, x.shape), TensorType(FLOAT32, kernel.shape)).shape:
            fired += bool(rewritten(clip_conv_window, op, x, kernel))
    assert fired > 50


@pytest.mark.parametrize("symbolic", [False, True], ids=["static", "symbolic"])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_every_transposed_convolution_becomes_plain_ones(rank, symbolic):
    random, checked = np.random.default_rng(rank), 0
    for _ in range(100):
        groups, depth, width, most_dilation = draw(random, (1, 3), (1, 2), (1, 2), (1, 4))
        bounds = (1, 5), (1, 1), (0, 8), (0, 8), (1, most_dilation)
        sweeps = tuple(Sweep(*draw(random, *bounds)) for _ in range(rank))
        spread, lengths = draw(random, *[(1, 4)] * rank), draw(random, *[(1, 4)] * rank)
        op = Conv(sweeps, groups, channels_last(rank + 2), tuple(range(rank + 2)), tuple(spread))
        x = random.standard_normal((2, *lengths, groups * depth), np.float32)
        kernel = random.standard_normal((groups * width, depth, *(sweep.size for sweep in sweeps)), np.float32)
        if 0 in op.infer(TensorType(FLOAT32, x.shape), TensorType(FLOAT32, kernel.shape)).shape:
            continue
        shapes = [(symbol("b"), symbol("n"), *x.shape[2:])] * symbolic
        rules = transposed_conv_by_phases, transposed_conv_phase_by_phase
        results = tuple(filter(None, (rewritten(rule, op, x, kernel, shapes=shapes) for rule in rules)))
        assert results
        assert not any(isinstance(node.op, Conv) and node.op.spread for node in Graph((), results).nodes)
        checked += 1
    assert checked > 50
