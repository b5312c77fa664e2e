"""Evaluating a graph that no runtime here can run, with a stand-in for each opaque op.

A stand-in is a fixed function of the op's operands. Two graphs that agree with stand-ins feed their opaque ops
the same values, and do the same with the results.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from eaves.frontends.source import CannotRunError
from eaves.verify.samples import given_sizes
from tensor_ir import build
from tensor_ir.binding import bind_graph, symbols_in
from tensor_ir.errors import TypeRuleError
from tensor_ir.evaluate import MAX_EVALUATED_BYTES, evaluated_bytes, run
from tensor_ir.fold import compact_weight
from tensor_ir.graph import Graph, Node
from tensor_ir.ops.control import GetTupleElement, Opaque
from tensor_ir.ops.indexing import Gather
from tensor_ir.types import FLOAT32, TensorType, Type

_UNKNOWN_SIZE = 2
"""For a dim that only running an opaque op would reveal."""


def evaluate_with_stand_ins(graph: Graph, inputs: Mapping[str, Any]) -> dict[str, Any]:
    if not all(isinstance(type_, TensorType) for type_ in graph.input_types.values()):
        raise CannotRunError("an input is not a numeric tensor")
    arrays = {name: inputs[name] if name in inputs else graph.defaults[name].load() for name in graph.input_types}
    unknown = dict.fromkeys(symbols_in(tuple({node.type for node in graph.all_nodes()})), _UNKNOWN_SIZE)
    try:
        runnable = bind_graph(graph, unknown | given_sizes(graph, arrays)).rebuild(_replaced)
    except TypeRuleError as error:
        raise CannotRunError(str(error)) from None
    if evaluated_bytes(runnable) > MAX_EVALUATED_BYTES:
        raise CannotRunError(f"evaluating it in NumPy would take over {MAX_EVALUATED_BYTES >> 30} GB")
    return dict(zip(graph.output_names, run(runnable, list(arrays.values())), strict=True))


def _replaced(node: Node, operands: list[Node]) -> Node:
    op = node.op
    if isinstance(op, Opaque):
        if op.pointwise:
            return build.convert(operands[0], node.dtype)
        variable = [x for x in operands if compact_weight(x) is None and x.tensor.size]
        flat = [build.convert(build.reshape(x, [x.tensor.size]), FLOAT32) for x in variable]
        return _shaped(build.concat(flat or [build.constant([1], FLOAT32)], 0), node.type)
    if isinstance(op, GetTupleElement) and isinstance(node.inputs[0].op, Opaque):
        return _shaped(operands[0], node.type)
    return Node(op.with_regions([region.rebuild(_replaced) for region in op.regions]), operands)


def _shaped(flat: Node, type_: Type) -> Node:
    """Elements from all over a vector, as a tensor of this type. Any other kind of value stays the vector."""
    if not isinstance(type_, TensorType):
        return flat
    positions = np.linspace(0, flat.tensor.size - 1, type_.size).astype(np.int64)
    picked = build.apply(Gather(0), flat, build.constant(positions))
    return build.convert(build.reshape(picked, type_.shape), type_.dtype)
