"""The one message that lists everything that keeps a model from XLA."""

from collections import defaultdict
from collections.abc import Sequence

import onnx_ir as ir

from eaves.frontends.onnx.expand import NO_CONVERTER, can_expand
from eaves.frontends.onnx.scope import Refusal, op_label
from eaves.frontends.onnx.structure import inner_graphs
from tensor_ir.graph import Node
from tensor_ir.ops.leaves import Parameter, Random
from tensor_ir.walk import post_order

_NAMES_SHOWN = 3


def describe_refusals(refusals: Sequence[Refusal], model: ir.Model) -> str:
    def inside(node: ir.Node) -> list[ir.Node]:
        return [inner for graph in inner_graphs(node, model) for inner in graph]

    names: dict[tuple[str, str], list[str]] = defaultdict(list)
    for refusal in refusals:
        if refusal.error is not None:
            names[op_label(refusal.node), f"{refusal.error}{_remedy(refusal.error.operand, model)}"].append(
                refusal.name
            )
    for node in post_order((refusal.node for refusal in refusals if refusal.skipped), inside):
        opset = model.opset_imports.get(node.domain, 1)
        if node.op_identifier() not in model.functions and not can_expand(node.domain, node.op_type, opset):
            names[op_label(node), NO_CONVERTER].append(node.name or node.outputs[0].name or "")
    lines = [f"  {label} ({_listed(nodes)}): {reason}" for (label, reason), nodes in names.items()]
    return "\n".join(
        ["these ops cannot be lowered to XLA:", *lines, "Target onnx (--target onnx) passes such ops through."]
    )


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return f"node{'s' * (len(names) > 1)} {', '.join(map(repr, names[:_NAMES_SHOWN]))}{more}"


def inputs_behind(operand: Node) -> list[str]:
    """The labels of the parameters that a value is computed from."""
    return [node.op.label for node in post_order([operand], lambda node: node.inputs) if isinstance(node.op, Parameter)]


def _remedy(operand: Node | None, model: ir.Model) -> str:
    if operand is None:
        return ""
    if any(isinstance(node.op, Random) for node in post_order([operand], lambda node: node.inputs)):
        return "; it depends on a random draw"
    labels = inputs_behind(operand)
    if not labels:
        return "; fix the dynamic dims with input_shapes (--input-shape)"
    if not {value.name for value in model.graph.inputs}.issuperset(labels):
        return ""
    return f"; it depends on the values of {', '.join(map(repr, labels[:_NAMES_SHOWN]))}, which `constants` can bind"
