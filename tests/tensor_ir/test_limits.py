import pytest

from tensor_ir import build
from tensor_ir.graph import Graph
from tensor_ir.limits import peak_bytes
from tensor_ir.types import FLOAT32, TensorType


def test_a_chain_holds_its_input_and_two_values():
    x = y = build.parameter("x", TensorType(FLOAT32, (1000,)))
    for _ in range(10):
        y = build.call("exp", y)
    assert peak_bytes(Graph((x,), (y,)), lambda type_: type_, stores_broadcasts=True) == 3 * 4000


@pytest.mark.parametrize(("stored", "elements"), [(True, 1 + 1000 + 1), (False, 1 + 1 + 1)])
def test_a_broadcast_counts_in_full_only_where_it_is_stored(stored, elements):
    x = build.parameter("x", TensorType(FLOAT32, (1,)))
    y = build.reduce("max", build.broadcast(x, (1000,)), [0])
    assert peak_bytes(Graph((x,), (y,)), lambda type_: type_, stores_broadcasts=stored) == 4 * elements
