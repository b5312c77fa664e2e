from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

from lowering.runtime.program import Program
from lowering.to_jax.compile import compile_graph
from tensor_ir import build
from tensor_ir.dims import symbol
from tensor_ir.errors import InvalidInputError
from tensor_ir.graph import Graph
from tensor_ir.ops.leaves import Random
from tensor_ir.types import BFLOAT16, FLOAT32, FLOAT64, INT64, TensorType
from tensor_ir.weights import Weight

N = symbol("n")


def parameter(name, *shape, dtype=FLOAT32):
    return build.parameter(name, TensorType(dtype, shape))


def adder(size, **extra):
    x, bias = parameter("x", size), parameter("bias", size)
    return Graph((x, bias), (build.add(x, bias),), ("y",), **extra)


def ones(size):
    return np.ones(size, np.float32)


@pytest.fixture(scope="module")
def program():
    return Program(adder(3, defaults={"bias": Weight.of(ones(3))}))


def test_a_default_may_be_left_out_or_fed(program):
    assert list(program.inputs) == ["x", "bias"]
    assert program({"x": ones(3)})["y"].tolist() == [2, 2, 2]
    assert program({"x": ones(3), "bias": [1, 2, 3]})["y"].tolist() == [2, 3, 4]


@pytest.mark.parametrize("x", [np.arange(6, dtype="f")[::2], np.array([0, 2, 4], ">f4"), jax.numpy.array([0.0, 2, 4])])
def test_arrays_of_any_layout(program, x):
    assert program({"x": x})["y"].tolist() == [1, 3, 5]


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({}, r"input 'x' is missing: it must be float32\[3\]"),
        ({"x": ones(3), "bais": ones(3)}, "Did you mean 'bias'"),
        ({"x": np.ones(3)}, "must be float32, but is float64"),
        ({"x": ones(4)}, r"must be float32\[3\], but has shape \[4\]"),
        ({"x": ones((1, 3))}, "has shape"),
        ({"x": [[1], [1, 2]]}, "is not an array"),
        ({"x": None}, "must be float32"),
        ([ones(3)], "takes a mapping"),
    ],
)
def test_bad_inputs_are_named(program, inputs, message):
    with pytest.raises(InvalidInputError, match=message):
        program(inputs)


def test_on_device_takes_and_gives_jax_arrays(program):
    result = program.on_device({"x": program.on_device({"x": ones(3)})["y"]})["y"]
    assert isinstance(result, jax.Array) and result.tolist() == [3, 3, 3]


@pytest.mark.parametrize(("dtype", "value"), [(INT64, 2**60 + 1), (FLOAT64, 1 + 2**-40), (BFLOAT16, 3)])
def test_types_are_kept_without_a_global_setting(dtype, value):
    x, weight = parameter("x", 20_000, dtype=dtype), np.full(20_000, value, dtype)
    result = Program(Graph((x,), (build.add(x, build.constant(weight)),), ("y",)))({"x": weight})["y"]
    assert result.dtype == dtype and (result == 2 * weight).all()
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize("size", [4, 100_000])
def test_results_belong_to_the_caller(size):
    x, values = parameter("x", size), ones(size)
    weight, double = build.constant(values), build.add(x, x)
    program = Program(Graph((x,), (x, weight, double, double), ("x", "weight", "a", "b")))
    fed = np.asarray(jax.numpy.ones(size))  # Aligned, so that XLA reads it in place.
    first = program({"x": fed})
    values[:] = 7
    for position, result in enumerate(first.values()):
        result += 10 * position + 10
    assert [result[-1] for result in program({"x": fed}).values()] == [1, 1, 2, 2]
    assert [result[-1] for result in first.values()] == [11, 21, 32, 42]


def test_each_call_draws_afresh():
    program = Program(Graph((), (build.apply(Random("uniform", (8,), FLOAT32, 0)),), ("y",)))
    assert len({program({})["y"].tobytes() for _ in range(3)}) == 3


def counting(compiled):
    def compiler(graph):
        compiled.append(graph.inputs[0].shape[0])
        return compile_graph(graph)

    return compiler


def test_each_shape_compiles_once_and_the_stalest_is_dropped(monkeypatch):
    monkeypatch.setattr("lowering.runtime.executor.MAX_CACHED_SHAPES", 2)
    program = Program(adder(N), counting(compiled := []))
    for size in (1, 0, 1, 2, 1, 0):
        assert program({"x": ones(size), "bias": ones(size)})["y"].tolist() == [2] * size
    assert compiled == [1, 0, 2, 0]


def test_threads_share_one_program():
    program = Program(adder(N), counting(compiled := []))

    def run(k):
        return program({"x": k * ones(1 + k % 2), "bias": ones(1 + k % 2)})["y"][0]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run, range(100))) == list(range(1, 101))
    assert sorted(compiled) == [1, 2]


def test_sizes_that_the_model_cannot_take():
    with pytest.raises(InvalidInputError, match="makes dim 'n' 3, but it is 2 elsewhere"):
        Program(adder(N))({"x": ones(2), "bias": ones(3)})
    x = parameter("x", N)
    with pytest.raises(InvalidInputError, match="cannot run at n=3"):
        Program(Graph((x,), (build.reshape(x, (N // 2, 2)),), ("y",)))({"x": ones(3)})
