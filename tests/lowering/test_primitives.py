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
from tensor_ir.ops.call import NamedCall
from tensor_ir.ops.composite import Composite
from tensor_ir.ops.control import GetTupleElement, If, Opaque, Store, While
from tensor_ir.ops.dot import Dot
from tensor_ir.ops.elementwise import FUNCTIONS
from tensor_ir.ops.foreign import Foreign
from tensor_ir.ops.leaves import ConstantOp, Parameter, Random
from tensor_ir.ops.table import OP_TABLE
from tensor_ir.ops.window import Pool, Sweep
from tensor_ir.types import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, INT64, TensorType, is_float
from tests.eaves.models import normal
from tests.op_examples import EXAMPLES

TRACED = {NamedCall, Parameter, ConstantOp, Random, If, While}
"""The tracer handles these itself."""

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
    assert primitives - {GetTupleElement} <= {type(op) for op, *_ in EXAMPLES}, "add one to tests/op_examples.py"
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
