"""Checks of a model's wiring, strings and local functions, made before anything is built from it."""

import graphlib
from collections.abc import Iterator
from typing import Any

import onnx
import onnx_ir as ir

from tensor_ir.errors import InvalidModelError
from tensor_ir.limits import check_node_count, check_unfolding

Body = onnx.GraphProto | onnx.FunctionProto


def subgraphs(body: Body) -> list[onnx.GraphProto]:
    attributes = [attribute for node in body.node for attribute in node.attribute]
    return [graph for each in attributes for graph in ([each.g] if each.HasField("g") else each.graphs)]


def bodies(model: onnx.ModelProto) -> Iterator[Body]:
    """The main graph, the functions, and every graph inside them."""
    waiting: list[Body] = [model.graph, *model.functions]
    while waiting:
        yield (body := waiting.pop())
        waiting += subgraphs(body)


def check_structure(model: onnx.ModelProto) -> None:
    if not model.HasField("graph"):
        raise InvalidModelError("the file holds no graph: it is not an ONNX model, or it is cut short")
    if not model.opset_import and model.ir_version != 1 and model.ir_version != 2:
        raise InvalidModelError("the model imports no opset: it is not an ONNX model, or it is cut short")
    if not model.graph.output:
        raise InvalidModelError("the model has no outputs")
    check_node_count(sum(len(body.node) for body in bodies(model)))
    mend_text(model)
    waiting: list[tuple[Body, list[set[str]]]] = [(body, []) for body in (model.graph, *model.functions)]
    while waiting:
        body, outer = waiting.pop()
        scopes = [_defined_names(body), *outer]
        for node in body.node:
            for name in node.input:
                if name and not any(name in scope for scope in scopes):
                    raise InvalidModelError(f"node {node.name or node.op_type!r} reads {name!r}, which nothing defines")
        for output in body.output:
            if (name := output if isinstance(output, str) else output.name) not in scopes[0]:
                raise InvalidModelError(f"nothing in graph {body.name!r} produces its output {name!r}")
        waiting += [(graph, scopes) for graph in subgraphs(body)]


def _defined_names(body: Body) -> set[str]:
    inputs = [each if isinstance(each, str) else each.name for each in body.input]
    stored = set()
    if isinstance(body, onnx.GraphProto):
        stored = {tensor.name for tensor in (*body.initializer, *(sparse.values for sparse in body.sparse_initializer))}
    names: set[str] = set()
    for name in (*inputs, *stored.difference(inputs), *(name for node in body.node for name in node.output if name)):
        if name in names:
            raise InvalidModelError(f"graph {body.name!r} defines {name!r} twice")
        names.add(name)
    return names


_REMARKS = frozenset({"doc_string", "producer_name", "producer_version", "denotation", "key", "value"})
"""Nothing computes with these, and some exporters write them in the system's own encoding."""


def mend_text(model: onnx.ModelProto) -> None:
    """Replace what cannot be read of a remark, and refuse a name that cannot be read."""
    waiting: list[Any] = [model]
    while waiting:
        for field, value in _fields(message := waiting.pop()):
            if field.type == field.TYPE_MESSAGE:
                waiting += [value] if hasattr(value, "ListFields") else value
            elif field.type == field.TYPE_STRING and not isinstance(value, str):
                if field.name in _REMARKS:
                    setattr(message, field.name, value.decode(errors="replace"))
                elif bad := [x for x in ([value] if isinstance(value, bytes) else value) if isinstance(x, bytes)]:
                    raise InvalidModelError(f"the model is damaged: the name {bad[0]!r:.200} is not text")


def _fields(message: Any) -> Any:
    if not isinstance(message, onnx.TensorProto):
        return message.ListFields()
    # Listing a tensor's fields would copy its data.
    names = ("name", "doc_string", "external_data", "metadata_props")
    return [(message.DESCRIPTOR.fields_by_name[name], getattr(message, name)) for name in names]


def graph_attributes(node: ir.Node) -> list[ir.Graph]:
    graphs: list[ir.Graph] = []
    for attribute in node.attributes.values():
        if attribute.type in (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS) and not attribute.is_ref():
            graphs += [attribute.value] if attribute.type == ir.AttributeType.GRAPH else attribute.value
    return graphs


def source_name(node: ir.Node) -> str:
    """What the reader calls a node."""
    return node.name or next((value.name for value in node.outputs if value.name), "")


def captured_values(node: ir.Node) -> list[ir.Value]:
    """What the node's subgraphs read from outside it."""
    inside = [graph for body in graph_attributes(node) for graph in (body, *body.subgraphs())]
    read = (value for graph in inside for each in graph for value in each.inputs)
    return list(dict.fromkeys(value for value in read if value is not None and value.graph not in inside))


def inner_graphs(node: ir.Node, model: ir.Model) -> list[ir.Graph]:
    """The node's subgraphs, and the body of the function that it calls."""
    function = model.functions.get(node.op_identifier())
    return [*graph_attributes(node), *([] if function is None else [function.graph])]


def check_functions(model: ir.Model) -> None:
    """Refuse at once a few lines that would unfold without end, or into more than memory holds."""
    uses: dict[ir.Graph, list[ir.Graph]] = {}
    waiting = [model.graph]
    while waiting:
        if (graph := waiting.pop()) not in uses:
            uses[graph] = [inner for node in graph for inner in inner_graphs(node, model)]
            waiting += uses[graph]
    try:
        graphlib.TopologicalSorter(uses).prepare()
    except graphlib.CycleError as error:
        name = next(function.name for function in model.functions.values() if function.graph in error.args[1])
        raise InvalidModelError(f"function {name!r} calls itself") from None
    check_unfolding(model.graph, uses.__getitem__, len)
