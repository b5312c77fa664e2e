"""The installed library, called by XLA."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest

from lowering.devices import CompileSettings
from lowering.kernels.calls import kernel_call
from lowering.kernels.ffi import call_kernel, kernels_are_loaded
from lowering.kernels.library import find_library
from lowering.runtime.program import Program
from tensor_ir import build
from tensor_ir.dims import symbol
from tensor_ir.graph import Graph, Node
from tensor_ir.ops.composite import Softmax
from tensor_ir.ops.kernels.attention import AttentionKernel
from tensor_ir.ops.kernels.matmul import ConvKernel, MatmulKernel
from tensor_ir.ops.kernels.rows import NormKernel, PlainKernel
from tensor_ir.ops.movement import Concat
from tensor_ir.ops.reduction import Reduce
from tensor_ir.ops.window import Pool, Sweep
from tensor_ir.types import FLOAT32, TensorType
from tests.lowering.kernels.cases import FAMILIES, Case, cases, same_bits


@pytest.fixture(autouse=True)
def _kernels():
    if not kernels_are_loaded():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"No kernels: {find_library().reason}")


def program_of(chosen, threads=None):
    """One program for all the cases, and a function that gives their results."""
    values = {node: array for case in chosen for node, array in case.values.items()}
    graph = Graph(tuple(values), tuple(case.node for case in chosen), tuple(case.name for case in chosen))
    program = Program(graph, settings=CompileSettings(threads=threads))
    return program, lambda: list(program(dict(zip(program.inputs, values.values(), strict=True))).values())


def kernel_count(program):
    return program.executables[-1].compiled.as_text().count('custom_call_target="eaves_kernel')


@pytest.mark.parametrize("family", FAMILIES)
def test_a_kernel_gives_its_expansion_on_any_number_of_threads(family):
    (program, alone), (_, together) = (program_of(cases(family), threads) for threads in (1, None))
    assert kernel_count(program) == len(cases(family))
    for case, first, second in zip(cases(family), alone(), together(), strict=True):
        case.check(first)
        assert same_bits(first, second), case.name


def test_the_avx2_library_on_a_processor_that_has_a_faster_one():
    if find_library().instruction_set != "avx512":
        pytest.skip("the other tests use this processor's only library")
    code = f"""
from tests.lowering.kernels.test_ffi import *
for family in FAMILIES:
    {test_a_kernel_gives_its_expansion_on_any_number_of_threads.__name__}(family)
print(find_library().instruction_set)
"""
    environment, root = os.environ | {"EAVES_KERNELS": "avx2"}, Path(__file__).parents[3]
    done = subprocess.run([sys.executable, "-c", code], cwd=root, env=environment, capture_output=True, text=True)
    assert done.stdout.split() == ["avx2"], done.stderr


def test_many_callers_at_once():
    _, run = program_of([case for family in ("conv", "winograd", "attention", "reduce") for case in cases(family)[:4]])
    expected = run()
    with ThreadPoolExecutor(8) as pool:
        for results in pool.map(lambda _: run(), range(48)):
            assert all(map(same_bits, results, expected))


EMPTY = {
    "no rows": (MatmulKernel(5), (0, 3), (1, 3, 16)),
    "no depth": (MatmulKernel(5), (2, 0), (1, 0, 16)),
    "only padding": (ConvKernel((Sweep(2, 1, 2, 2),), 1, 5), (1, 0, 3), (1, 6, 16)),
    "no window": (ConvKernel((Sweep(3),), 1, 5), (1, 2, 1), (1, 3, 16)),
    "no keys": (AttentionKernel((0, 1)), (3, 4), (0, 4), (0, 5)),
    "no queries": (AttentionKernel((0, 1)), (0, 4), (2, 4), (2, 5)),
    "norm": (NormKernel(True, 1e-5), (0, 4)),
    "softmax": (PlainKernel(Softmax((1,))), (3, 0)),
    "sum": (PlainKernel(Reduce("sum", (1,))), (3, 0)),
    "concat": (PlainKernel(Concat(1)), (3, 0), (3, 2)),
}


@pytest.mark.parametrize("name", EMPTY)
def test_empty_tensors(name):
    op, *shapes = EMPTY[name]
    case = Case(lambda c: Node(op, [c.floats(*shape) for shape in shapes]), 0)
    case.check(*program_of([case])[1]())


def test_a_dynamic_dim_may_be_zero_in_one_call_and_not_in_the_next():
    x = build.parameter("x", TensorType(FLOAT32, (symbol("n"), 4)))
    program = Program(Graph((x,), (Node(PlainKernel(Softmax((1,))), [x]),), ("y",)))
    for rows in (0, 3):
        np.testing.assert_array_equal(program({"x": np.ones((rows, 4), "f")})["y"], np.full((rows, 4), 0.25))
        assert kernel_count(program) == bool(rows)


@pytest.mark.parametrize("sweeps", [[Sweep(2, 2**30 + 1)], [Sweep(2**17, 1, 2**17 - 2)] * 3])
def test_a_window_that_the_kernel_would_refuse_is_left_to_the_expansion(sweeps):
    x = build.parameter("x", TensorType(FLOAT32, (1, *[2] * len(sweeps), 3)))
    assert kernel_call(Node(PlainKernel(Pool("max", (Sweep(), *sweeps, Sweep()))), [x])) is None


def test_a_refusal_reaches_the_caller():
    case = cases("softmax")[0]
    call = replace(case.call, sizes=[size + 1 for size in case.call.sizes])
    with pytest.raises(Exception, match="The kernel softmax refused its call: a buffer has the wrong size"):
        jax.block_until_ready(call_kernel(call, case.operands, case.node.tensor, None))
