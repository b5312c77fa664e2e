"""The source's local functions. They are inlined, unless that would multiply the size of the file."""

from collections import Counter
from collections.abc import Callable, Sequence

import onnx_ir as ir

from eaves.frontends.onnx.expand import inline_local_function
from eaves.frontends.onnx.opaque import RANDOM_OPS, opaque, with_unknown_sizes
from eaves.frontends.onnx.scope import Call
from eaves.frontends.onnx.structure import graph_attributes, inner_graphs
from tensor_ir.binding import symbols_in
from tensor_ir.graph import Node
from tensor_ir.types import TensorType, Type
from tensor_ir.walk import post_order

_NODE_BYTES = 100
"""About what a written node takes, with its names and its result's type."""


def functions_to_keep(model: ir.Model, spare_bytes: int, optimized_nodes: Callable[[], int]) -> set[ir.Function]:
    """Those that are called more than once, if their copies outgrow `spare_bytes` even after a search."""

    def inside(graph: ir.Graph) -> list[ir.Graph]:
        return [inner for node in graph for inner in inner_graphs(node, model)]

    graphs, copies = post_order([model.graph], inside), Counter([model.graph])
    for graph in reversed(graphs):
        for inner in inside(graph):
            copies[inner] += copies[graph]
    most = sum(map(len, graphs)) + spare_bytes // _NODE_BYTES
    if sum(copies[graph] * len(graph) for graph in graphs) <= most or optimized_nodes() <= most:
        return set()

    def draws(function: ir.Function) -> bool:
        """Verification has to see such a node."""
        return any(node.op_type in RANDOM_OPS for graph in post_order([function.graph], inside) for node in graph)

    return {function for function in model.functions.values() if copies[function.graph] > 1 and not draws(function)}


def keep_call(call: Call) -> Sequence[Node | None]:
    """A call that passes through. Its body is read only for the types of its results."""
    results = inline_local_function(call)
    assert results is not None
    if graph_attributes(call.node):
        return results
    context = call.scope.context
    known = context.input_symbols | symbols_in(tuple(operand.type for operand in call.operands))

    def seen_outside(type_: Type) -> Type:
        dims = type_.shape if isinstance(type_, TensorType) else ()
        return with_unknown_sizes(type_, context, [axis for axis, dim in enumerate(dims) if symbols_in(dim) - known])

    return opaque(call, [seen_outside(result.type) for result in results])


def called_functions(graph: ir.Graph, source: ir.Model) -> list[ir.Function]:
    """Those of the source that a written graph calls, however indirectly, each after those that it calls."""

    def callees(body: ir.Graph) -> list[ir.Function]:
        called = (node.op_identifier() for node in body.all_nodes())
        return [source.functions[each] for each in called if each in source.functions]

    return post_order(callees(graph), lambda function: callees(function.graph))
