"""Giving an ONNX model and a graph the same random draws, so that the two can be compared.

Each random op reads a fixed table from its start, and wraps around. So the draws need no size known beforehand, and
no op has to be paired with its counterpart.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import onnx.inliner
import onnx_ir as ir

from eaves.frontends.onnx.opaque import RANDOM_OPS
from eaves.frontends.onnx.structure import source_name
from eaves.frontends.source import CannotRunError
from tensor_ir import build
from tensor_ir.errors import listed
from tensor_ir.graph import Graph, Node
from tensor_ir.ops.indexing import Gather
from tensor_ir.ops.leaves import Iota, Random
from tensor_ir.types import FLOAT32, FLOAT64, INT64

_PERIOD = 1009
"""A prime, so that the rows of a tensor differ."""
_TABLES = {
    "uniform": np.random.default_rng(0).uniform(0.01, 0.99, _PERIOD).astype(FLOAT32),  # Half precision keeps 0 < u < 1.
    "normal": np.random.default_rng(1).standard_normal(_PERIOD, np.float32),
}


def with_fixed_draws(graph: Graph) -> Graph:
    def fixed(node: Node, operands: list[Node]) -> Node:
        if not isinstance(op := node.op, Random):
            return Node(op.with_regions([*map(with_fixed_draws, op.regions)]), operands)
        positions = build.call("rem", Node(Iota(math.prod(op.shape), INT64)), _PERIOD)
        table = build.constant(_TABLES[op.distribution], op.dtype)
        return build.reshape(build.apply(Gather(0), table, positions), op.shape)

    return graph.rebuild(fixed)


def onnx_with_fixed_draws(proto: onnx.ModelProto) -> onnx.ModelProto:
    """In subgraphs and functions too."""
    if not _random_nodes(ir.from_proto(proto)):
        return proto
    model = ir.from_proto(onnx.shape_inference.infer_shapes(onnx.inliner.inline_local_functions(proto)))
    for node in _random_nodes(model):
        steps = _Replacement(node)
        assert node.graph is not None
        ir.convenience.replace_nodes_and_values(node.graph, node, [node], steps.nodes, node.outputs, steps.results)
    return ir.to_proto(model)


def hidden_differences(model: ir.Model) -> list[str]:
    """Where translated random ops differ from ONNX Runtime's, which fixed draws do not show."""
    nodes = _random_nodes(model)
    seeded = [source_name(node) for node in nodes if "seed" in node.attributes]
    coins = [source_name(node) for node in nodes if node.op_type == "Bernoulli"]
    texts = {
        "the seed of node {} is ignored, and each run draws new numbers; target onnx keeps it": seeded,
        "node {} (Bernoulli) gives 1 with probability p, as the standard says; ONNX Runtime's is 1 - p": coins,
    }
    return [text.format(listed(names)) for text, names in texts.items() if names]


def _random_nodes(model: ir.Model) -> list[ir.Node]:
    graphs = (model.graph, *(function.graph for function in model.functions.values()))
    return [node for graph in graphs for node in graph.all_nodes() if _draws(node)]


def _draws(node: ir.Node) -> bool:
    may_train = len(node.inputs) == 3 and node.inputs[2] is not None
    return not node.domain and node.op_type in RANDOM_OPS and (may_train or node.op_type != "Dropout")


class _Replacement:
    """The nodes that compute a random node's results from the tables."""

    def __init__(self, node: ir.Node) -> None:
        self._node, self.nodes = node, list[ir.Node]()
        if (dtype := node.outputs[0].dtype) is None:
            raise CannotRunError(f"the result of a {node.op_type} has no known type")
        doubles = ir.DataType.DOUBLE in (dtype, *(x.dtype for x in node.inputs[:1] if x))
        self._wide = FLOAT64 if doubles else FLOAT32
        by_op: dict[str, Callable[..., list[ir.Value]]] = {
            "Bernoulli": self._bernoulli,
            "Multinomial": self._multinomial,
            "Dropout": self._dropout,
        }
        first, *rest = by_op.get(node.op_type, self._noise)(*node.inputs)
        self.results = [self._op("Cast", first, to=dtype), *rest][: len(node.outputs)]

    def _op(self, op_type: str, *operands: Any, **attributes: Any) -> ir.Value:
        inputs = [x if isinstance(x, ir.Value) else self._op("Constant", value=ir.tensor(x)) for x in operands]
        result = ir.Value(name=f"{self._node.outputs[0].name}/fixed draws/{len(self.nodes)}")
        self.nodes.append(ir.node(op_type, inputs, attributes, outputs=[result]))
        return result

    def _widened(self, x: Any) -> ir.Value:
        return self._op("Cast", x, to=ir.DataType.from_numpy(self._wide))

    def _attribute(self, name: str, default: float) -> Any:
        return np.array(self._node.attributes.get_float(name, default), self._wide)

    def _draw(self, shape: Any, distribution: str = "uniform") -> ir.Value:
        ones = self._op("ConstantOfShape", shape, value=ir.tensor(np.ones(1, FLOAT32)))
        counting = self._op("NonZero", self._op("Reshape", ones, np.array([-1])))  # Opset 9 has no Range or Mod.
        period = np.array(_PERIOD)
        positions = self._op("Sub", counting, self._op("Mul", self._op("Div", counting, period), period))
        return self._op("Reshape", self._op("Gather", _TABLES[distribution].astype(self._wide), positions), shape)

    def _noise(self, like: ir.Value | None = None) -> list[ir.Value]:
        shape = self._op("Shape", like) if like else np.array(self._node.attributes.get_ints("shape"), INT64)
        if "Normal" in self._node.op_type:
            draws, offset, scale = self._draw(shape, "normal"), self._attribute("mean", 0), self._attribute("scale", 1)
        else:
            draws, offset = self._draw(shape), self._attribute("low", 0)
            scale = np.asarray(self._attribute("high", 1) - offset)
        return [self._op("Add", self._op("Mul", draws, scale), offset)]

    def _bernoulli(self, chance: Any) -> list[ir.Value]:
        return [self._op("Less", self._draw(self._op("Shape", chance)), self._widened(chance))]

    def _multinomial(self, logits: Any) -> list[ir.Value]:
        """By Gumbel noise, as the reader does it."""
        repeats = np.array([1, self._node.attributes.get_int("sample_size", 1), 1])
        rows = self._op("Tile", self._op("Reshape", self._widened(logits), np.array([0, 1, -1])), repeats)
        noise = self._op("Log", self._op("Neg", self._op("Log", self._draw(self._op("Shape", rows)))))
        return [self._op("ArgMax", self._op("Sub", rows, noise), axis=2, keepdims=0)]

    def _dropout(self, x: Any, ratio: Any, training: Any) -> list[ir.Value]:
        ratio = self._op("Mul", self._widened(ratio or np.array(0.5)), self._widened(training))
        ratio = self._op("Reshape", ratio, np.zeros(0, INT64))
        kept = self._op("Not", self._op("Less", self._draw(self._op("Shape", x)), ratio))
        masked = self._op("Mul", self._widened(x), self._widened(kept))
        return [self._op("Div", masked, self._op("Sub", np.ones((), self._wide), ratio)), kept]
