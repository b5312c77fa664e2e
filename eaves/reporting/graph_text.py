"""A graph as text, one value a line. It is for reading, and nothing parses it."""

from dataclasses import fields, is_dataclass

import numpy as np

from tensor_ir.dims import SymbolicDim
from tensor_ir.graph import Graph, Node
from tensor_ir.ops.base import Op
from tensor_ir.ops.leaves import ConstantOp, Parameter
from tensor_ir.walk import post_order
from tensor_ir.weights import Weight

_MAX_SHOWN_ELEMENTS = 8
_UNSHOWN_FIELDS = ("bodies", "implementation", "module", "operands", "payload", "type")


def graph_text(graph: Graph) -> str:
    """The model, and then its regions."""
    graphs = post_order([graph], lambda each: [region for node in each.nodes for region in node.op.regions])
    titles = {region: f"region{number}" for number, region in enumerate(graphs[:-1], 1)} | {graph: "model"}
    return "\n".join(_body(each, titles) for each in (graph, *graphs[:-1]))


def op_text(op: Op) -> str:
    """The op's name, and the attributes that the name does not tell and that are not at their defaults."""
    if isinstance(op, ConstantOp):
        return f"constant {_weight_text(op.weight)}"
    if isinstance(op, Parameter):
        return f"input {op.label!r}"
    attributes = _attributes(op, op.name.split("_"))
    return f"{op.name}<{attributes}>" if attributes else op.name


def _body(graph: Graph, titles: dict[Graph, str]) -> str:
    names = {node: f"%{number}" for number, node in enumerate(graph.nodes)}
    labels = [f"{name!r}: " for name in graph.output_names] or [""] * len(graph.outputs)
    results = ", ".join(label + names[node] for label, node in zip(labels, graph.outputs, strict=True))
    lines = [_line(node, names, titles) for node in graph.nodes]
    return "\n".join([f"{titles[graph]} {{", *lines, f"  return {results}", "}\n"])


def _line(node: Node, names: dict[Node, str], titles: dict[Graph, str]) -> str:
    operands = [*(names[operand] for operand in node.inputs), *(titles[region] for region in node.op.regions)]
    call = f"({', '.join(operands)})" if operands else ""
    sources = f"  # {', '.join(map(repr, node.sources))}" if node.sources else ""
    return f"  {names[node]} = {op_text(node.op)}{call} : {node.type}{sources}"


def _weight_text(weight: Weight) -> str:
    if weight.small is not None and weight.small.size <= _MAX_SHOWN_ELEMENTS:
        return f"[{', '.join(map(str, weight.small.flat))}]"
    if weight.name:
        return repr(weight.name)
    names = [repr(each.name) for each in weight.ancestry() if each.name]
    return f"folded from {', '.join(names)}" if names else f"of {weight.type.size} elements"


def _attributes(record: object, told: list[str]) -> str:
    assert is_dataclass(record)
    given = ((field, getattr(record, field.name)) for field in fields(record) if field.name not in _UNSHOWN_FIELDS)
    changed = ((field.name, _value_text(value)) for field, value in given if value is not field.default)
    return ", ".join(f"{name}={text}" for name, text in changed if text not in (*told, "_".join(told)))


def _value_text(value: object) -> str:
    if isinstance(value, tuple):
        return f"[{','.join(map(_value_text, value))}]"
    if isinstance(value, Weight):
        return _weight_text(value)
    if isinstance(value, Graph):
        return f"a graph of {len(value.nodes)} nodes"
    if is_dataclass(value) and not isinstance(value, SymbolicDim):
        return f"({_attributes(value, [])})"
    return value.name if isinstance(value, np.dtype) else str(value)
