import numpy as np
import pytest

from tensor_ir import build
from tensor_ir.dims import symbol
from tensor_ir.errors import InvalidInputError
from tensor_ir.evaluate import evaluate
from tensor_ir.graph import Graph
from tensor_ir.types import FLOAT16, FLOAT32, INT64, TensorType


def test_symbols_take_their_sizes_from_the_inputs():
    a, b = (build.parameter(name, TensorType(FLOAT32, (symbol("n"), 2))) for name in "ab")
    graph = Graph((a, b), (build.reshape(build.concat([a, b], 0), [4 * symbol("n")]),))
    for size in (0, 1, 3):
        x = np.arange(2 * size, dtype=np.float32).reshape(size, 2)
        assert evaluate(graph, [x, -x])[0].tolist() == [*x.flat, *(-x).flat]
    with pytest.raises(InvalidInputError, match="makes dim 'n' 1, but it is 3"):
        evaluate(graph, [x, x[:1]])


def test_integer_division_truncates_and_keeps_every_bit():
    x = build.parameter("x", TensorType(INT64, (3,)))
    (result,) = evaluate(Graph((x,), (build.div(x, 2),)), [np.int64([-7, 7, 2**62 + 3])])
    assert result.tolist() == [-3, 3, 2**61 + 1]


def test_narrow_floats_are_summed_in_full_precision():
    x = build.parameter("x", TensorType(FLOAT16, (4096,)))
    (result,) = evaluate(Graph((x,), (build.reduce("mean", x, [0]),)), [np.full(4096, 100, np.float16)])
    assert (result.dtype, result.tolist()) == (FLOAT16, [100])
