"""Users' composites as the model's local functions."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

import onnx
import onnx_ir as ir

from eaves.targets.onnx.write.assemble import Assembly
from eaves.targets.onnx.write.builder import Builder
from eaves.targets.onnx.write.support import MAX_INLINE_BYTES, Opset
from eaves.targets.onnx.write.translate import translate
from egraph.cost.model import Offer
from tensor_ir.errors import UnsupportedModelError
from tensor_ir.graph import Graph, Node
from tensor_ir.ops.call import NamedCall
from tensor_ir.ops.control import Opaque

_PENDING = "eaves.pending"
"""The domain of a call while the graph is written. Its op type is then the number of its function."""
_IR_VERSION_WITH_FUNCTIONS, _IR_VERSION_WITH_OVERLOADS = 8, 10


class LocalFunctions:
    """Calls with one name but other constants or shapes are overloads of one function."""

    def __init__(self, graph: Graph, offers: Mapping[Node, Offer]) -> None:
        self.offers = dict(offers)
        self._calls = list(dict.fromkeys(node.op for node in graph.all_nodes() if isinstance(node.op, NamedCall)))
        self._numbers = {op: number for number, op in enumerate(self._calls)}
        self.graph = graph.rebuild(self._as_opaque) if self._calls else graph
        """What to write: each call is an op that passes through."""
        if (size := sum(weight.type.nbytes for op in self._calls for weight in op.body.weights())) > MAX_INLINE_BYTES:
            raise UnsupportedModelError(
                f"the composites hold {size:,} bytes of constants, and ONNX functions can hold {MAX_INLINE_BYTES:,}: "
                "declare the large ones as Tensor, not as Constant, so that they are passed in"
            )

    def _as_opaque(self, node: Node, operands: list[Node]) -> Node:
        op = node.op
        if not isinstance(op, NamedCall):
            copy = Node(op.with_regions([region.rebuild(self._as_opaque) for region in op.regions]), operands)
            if node in self.offers:
                self.offers[copy] = self.offers[node]
            return copy
        proto = onnx.helper.make_node(str(self._numbers[op]), list(op.body.input_types), _results(op), domain=_PENDING)
        return Node(Opaque(f"{op.domain}.{op.label}", proto.SerializeToString(), node.type), operands, sources=())

    def added_to(self, model: ir.Model, opset: Opset) -> ir.Model:
        """The model that `graph` was written as, with the functions that it calls."""
        totals, seen = Counter((op.domain, op.label) for op in self._calls), Counter[tuple[str, str]]()
        functions = []
        for op in self._calls:
            name = op.domain, op.label
            overload = str(seen[name]) if totals[name] > 1 else ""
            seen[name] += 1
            functions.append(ir.Function(*name, overload, graph=_function_body(op, opset), attributes=[]))
            model.functions[functions[-1].identifier()] = functions[-1]
            model.opset_imports.setdefault(op.domain, 1)
            model.opset_imports.setdefault("", opset.version)
            needed = _IR_VERSION_WITH_OVERLOADS if overload else _IR_VERSION_WITH_FUNCTIONS
            model.ir_version = max(model.ir_version, needed)
        for node in model.graph.all_nodes():
            if node.domain == _PENDING:
                node.domain, node.op_type, node.overload = functions[int(node.op_type)].identifier()
        return model


def _results(op: NamedCall) -> list[str]:
    return [f"result.{position}" for position in range(len(op.body.outputs))]


def _function_body(op: NamedCall, opset: Opset) -> ir.Graph:
    inputs, outputs = ([ir.Value(name=name) for name in names] for names in (op.body.input_types, _results(op)))
    declared = ir.Model(ir.Graph(inputs, outputs, nodes=[]), ir_version=_IR_VERSION_WITH_FUNCTIONS)
    body = opset.plan(replace(op.body, output_names=tuple(_results(op))))
    graph = Assembly(translate(body.graph, Builder(opset), body.offers), body.graph, declared).graph
    graph.opset_imports[""] = opset.version
    # A function has no initializers.
    for name, value in list(graph.initializers.items()):
        del graph.initializers[name]
        constant = ir.node("Constant", [], {"value": value.const_value}, outputs=[value], name=f"{name}_constant")
        graph.insert_before(graph[0], constant)
    return graph
