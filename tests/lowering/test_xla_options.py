"""XLA's heap is split only where it has nothing to warn about."""

import pytest

from lowering.devices import ON_CPU
from lowering.to_jax.compile import compile_graph, xla_options
from tensor_ir import build
from tensor_ir.graph import Graph, Node
from tensor_ir.ops.control import Store
from tensor_ir.types import FLOAT32, TensorType


@pytest.mark.parametrize(("megabytes", "split"), [(20, True), (40, False)])
def test_a_large_temporary_compiles_quietly(capfd, megabytes, split):
    x = build.parameter("x", TensorType(FLOAT32, (megabytes, 1 << 18)))
    graph = Graph((x,), (build.reduce("max", Node(Store(), [build.call("tanh", x)]), [1]),), ("y",))
    assert bool(xla_options(graph, ON_CPU)) == split
    compile_graph(graph)
    assert "heap" not in capfd.readouterr().err
