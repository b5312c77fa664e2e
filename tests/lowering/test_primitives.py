"""Each op's lowering against its NumPy reference."""

import numpy as np
import pytest

from lowering.runtime.program import Program
from lowering.to_jax.elementwise import JAX_FUNCTIONS
from lowering.to_jax.primitives import LOWERINGS
from tensor_ir import build
from tensor_ir.dims import symbol
from tensor_ir.evaluate import evaluate
from tensor_ir.graph import Graph, Node
from tensor_ir.ops.attention import Attention
from tensor_ir.ops.byte_dot import ByteDot
from tensor_ir.ops.call import NamedCall
from tensor_ir.ops.composite import Composite, LayerNorm, RmsNorm, Softmax
from tensor_ir.ops.control import GetTupleElement, If, Opaque, Store, While
from tensor_ir.ops.dot import Dot
from tensor_ir.ops.elementwise import FUNCTIONS, Bitcast, Elementwise
from tensor_ir.ops.foreign import Foreign
from tensor_ir.ops.fourier import Fourier
from tensor_ir.ops.indexing import DynamicSlice, Gather, GatherElements, GatherNd, Scatter
from tensor_ir.ops.leaves import ConstantOp, DimValues, Iota, Parameter, Random
from tensor_ir.ops.movement import Broadcast, Concat, Pad, Reshape, Slice, Transpose
from tensor_ir.ops.reduction import ArgReduce, ArgSort, Cumulative, Reduce, TopK
from tensor_ir.ops.table import OP_TABLE
from tensor_ir.ops.window import Conv, Pool, Sweep
from tensor_ir.types import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, INT32, INT64, TensorType, is_float
from tests.eaves.models import normal

TRACED = {NamedCall, Parameter, ConstantOp, Random, If, While}
"""The tracer handles these itself."""
X = normal(2, 3, 4)
TIES = np.float32([[1, 3, 3, 0, 1], [2, 2, 2, 2, 2]])
EMPTY = normal(2, 0, 4)
WINDOW = (Sweep(), Sweep(2, 2, 1, 0), Sweep(2, 1, 1, 1, 2))
FAR_WINDOW = (Sweep(9, 9, 0, 7), Sweep(3, 1, 3, 4, 4), Sweep(9, 2, 4, 5))
EXAMPLES = [
    (DimValues((2, 5), TensorType(INT64, (2,))),),
    (Iota(5, FLOAT32),),
    (Store(), X),
    (ByteDot(Dot.of("ik", "jk", "ij")), np.full((2, 300), -128, np.int8), np.full((3, 300), 127, np.int8)),
    (Conv((Sweep(5, 1, 2, 3),), 1, (0, 2, 1), (0, 1, 2)), X, normal(2, 4, 5)),
    (Bitcast(INT32), X),
    (Elementwise("convert", np.dtype(np.uint8)), np.float32([-1.5, 0.9, 300])),
    (Elementwise("convert", np.dtype(bool)), np.float32([0, -0.5, np.nan])),
    (Fourier(1), normal(2, 5, 2)),
    (Fourier(0, inverse=True), normal(4, 2)),
    (Transpose((2, 0, 1)), X),
    (Reshape((4, 6)), X),
    (Broadcast((2, 3, 4)), normal(2, 1, 4)),
    (Slice((1, 2, 0), (1, 2, 2), (1, -2, 3)), X),
    (Slice((0, 0, 0), (2, 0, 4), (1, 1, 1)), X),
    (Concat(1), X, EMPTY, normal(2, 1, 4)),
    (Pad((0, 1, 2), (1, 0, 0)), X, np.array(7, np.float32)),
    (Gather(1), X, np.int64([[-1, 0], [9, -9]])),
    *((Gather(0), normal(3, 2, 40), np.array(place)) for place in (-1, [9])),
    (GatherElements(2), X, np.int32([[[3, -1]], [[0, 1]]])),
    (GatherNd(1), X, np.int64([[[2], [-3]], [[0], [1]]])),
    (GatherNd(), X, np.zeros((2, 0), np.int64)),
    (Scatter(), X, np.int64([[1, -1], [0, 0]]), normal(2, 4)),
    *((Scatter(), X, np.int32([place]), normal(1, 4)) for place in ([1, -1], [9, -9])),
    (Scatter(), X, np.uint8([1]), normal(3, 4, seed=1)),
    (Scatter("add"), X, np.zeros((2, 0), np.int64), normal(2, 2, 3, 4)),
    (Scatter("add"), X > 0, np.int64([[1], [1]]), X < 0),
    *((Scatter(how), X, np.int64([[1], [1]]), normal(2, 3, 4, seed=1)) for how in ("add", "mul", "max", "min")),
    (DynamicSlice((1, 2, 2)), X, np.int64([1, 2, -3])),
    *((Reduce(how, (1, 2)), x) for how in ("sum", "prod", "max", "min", "mean") for x in (X, EMPTY)),
    (Reduce("sum", (0,)), np.int8([100, 100])),
    (Reduce("max", (1,)), X > 1),
    *((ArgReduce(how, 1), TIES) for how in ("max", "min")),
    *((Cumulative(how, 1), X) for how in ("sum", "prod", "max", "min")),
    *((ArgSort(1, descending), TIES) for descending in (False, True)),
    *((TopK(1, 3, descending), TIES) for descending in (False, True)),
    (Dot.of("bik", "jbk", "jib"), X, normal(5, 2, 4)),
    (Dot.of("bki", "kj", "bij"), EMPTY, normal(0, 3)),
    (Conv(WINDOW[1:], 2, (0, 3, 1, 2), (3, 2, 0, 1)), normal(2, 5, 6, 4), normal(2, 2, 2, 6)),
    (Conv(WINDOW[2:], 1, (0, 1, 2), (0, 1, 2), spread=(2,)), X, normal(5, 3, 2)),
    *((Pool(how, WINDOW), X) for how in ("max", "sum", "mean", "mean_inside")),
    *((Pool(how, FAR_WINDOW), X) for how in ("max", "sum", "mean", "mean_inside")),
    *((op, X) for op in (Softmax((1,)), LayerNorm((1, 2), 1e-5), RmsNorm((2,), 1e-5))),
]

ON_INTEGERS_ONLY = {"not", "and", "or", "xor", "shift_left", "shift_right"}
ON_INTEGERS_TOO = {"neg", "abs", "sign", "relu", "add", "sub", "mul", "div", "rem", "mod", "pow", "max", "min"}
ON_INTEGERS_TOO |= {"eq", "lt", "le", "gt", "ge", "select", "clamp"}
FLOATS = [-np.inf, -30, -2.5, -1, -0.5, 0, 0.25, 1, 1.5, 2.5, 30, np.inf, np.nan]
INTEGERS = [-128, -7, -2, -1, 1, 2, 3, 7, 70, 127]
TOLERANCES = {FLOAT64: 1e-9, FLOAT32: 1e-4, FLOAT16: 1e-2, BFLOAT16: 5e-2}


def check(make, *arrays):
    parameters = tuple(build.parameter(str(n), TensorType(x.dtype, x.shape)) for n, x in enumerate(arrays))
    outputs = tuple(make(*parameters))
    graph = Graph(parameters, outputs, tuple(f"{node.op.name} {n}" for n, node in enumerate(outputs)))
    results = Program(graph)(dict(zip(graph.input_types, arrays, strict=True)))
    for (name, got), wanted in zip(results.items(), evaluate(graph, arrays), strict=True):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), name
        if is_float(got.dtype):
            limit = TOLERANCES[got.dtype]
            np.testing.assert_allclose(got.astype(float), wanted.astype(float), limit, limit / 10, err_msg=name)
        else:
            np.testing.assert_array_equal(got, wanted, err_msg=name)
    return list(results.values())


def test_every_op_has_a_lowering_and_an_example():
    primitives = {op for op in OP_TABLE.values() if not issubclass(op, Composite)} - TRACED - {Opaque, Foreign}
    assert primitives <= LOWERINGS.keys()
    assert primitives - {GetTupleElement} <= {type(op) for op, *_ in EXAMPLES}
    assert FUNCTIONS.keys() == JAX_FUNCTIONS.keys()


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example[0].name)
def test_an_op_matches_its_reference(example):
    op, *arrays = example
    check(lambda *operands: [Node(op, operands)], *arrays)


@pytest.mark.parametrize("dtype", [*TOLERANCES, INT64, np.dtype(np.int8), np.dtype(np.uint8)], ids=str)
def test_every_function_matches_its_reference(dtype):
    names = FUNCTIONS.keys() - ON_INTEGERS_ONLY - {"convert"} if is_float(dtype) else ON_INTEGERS_ONLY | ON_INTEGERS_TOO
    values = np.array(FLOATS if is_float(dtype) else INTEGERS).astype(dtype)

    def all_functions(a, b):
        special = {"select": (build.call("lt", a, b), a, b), "clamp": (a, b, 2)}
        return [build.call(name, *special.get(name, (a, b)[: FUNCTIONS[name].arity])) for name in sorted(names)]

    check(all_functions, *np.meshgrid(values, values))


def test_a_quotient_that_is_rounded_is_exact():
    whole = np.arange(200, dtype=np.float32)
    assert check(lambda x: [build.call("floor", build.div(x, 41))], whole * 41)[0].tolist() == whole.tolist()


@pytest.mark.parametrize(("wide", "narrow"), [(FLOAT64, FLOAT32), (FLOAT32, FLOAT16), (FLOAT32, BFLOAT16)], ids=str)
def test_a_cast_down_and_back_still_rounds(wide, narrow):
    x = np.array([1 + np.finfo(wide).eps], wide)
    assert check(lambda x: [build.convert(build.convert(x, narrow), wide)], x)[0].tolist() == [1]


def test_a_window_is_clipped_to_a_size_that_is_known_late():
    x = build.parameter("x", TensorType(FLOAT32, (symbol("n"),)))
    program = Program(Graph((x,), (Node(Pool("max", (Sweep(10**6, 10**6, 0, 10**6),)), [x]),), ("y",)))
    assert program({"x": np.float32([1, 3, 2])})["y"].tolist() == [3]
    assert "1000000" not in program.executables[0].compiled.as_text()


def test_a_store_keeps_xla_from_fusing():
    def kernels(between):
        x = build.parameter("x", TensorType(FLOAT32, (64, 64)))
        graph = Graph((x,), (build.mul(between(build.add(x, 1)), x),), ("y",))
        return Program(graph).executables[0].compiled.as_text().count(" fusion(")

    assert (kernels(lambda x: x), kernels(lambda x: Node(Store(), [x]))) == (1, 2)


@pytest.mark.parametrize("looped", [0, 1, 2])
def test_attention_matches_its_reference_with_a_shared_mask(looped):
    op = Attention(Dot.of("bhik", "bhjk", "bhij"), Dot.of("bhij", "bhjd", "bhid"), -np.inf, guarded=True, looped=looped)
    keep = np.array([[True, False, True, True], [False] * 4]).reshape(2, 1, 1, 4)
    q, k, v = (normal(2, 3, 4, 5, seed=seed) for seed in range(3))
    (result,) = check(lambda *operands: [Node(op, operands)], q, k, v, keep)
    assert result[0].all()
    assert not result[1].any()
