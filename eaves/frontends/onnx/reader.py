"""From an ONNX model to the tensor IR."""

from collections.abc import Callable, Mapping, Sequence

import onnx_ir as ir

from eaves.frontends.onnx.declared import bound_value, input_types
from eaves.frontends.onnx.expand import expand
from eaves.frontends.onnx.load import OnnxModel
from eaves.frontends.onnx.refusals import describe_refusals, inputs_behind
from eaves.frontends.onnx.scope import Call, Context, Refusal, RefusedNodesError, Scope
from tensor_ir import build
from tensor_ir.binding import symbols_in
from tensor_ir.errors import UnsupportedModelError
from tensor_ir.graph import Graph, Node
from tensor_ir.limits import check_graph
from tensor_ir.ops.leaves import Parameter
from tensor_ir.types import Array, TensorType
from tensor_ir.weights import Weight


def read_onnx(
    model: OnnxModel,
    *,
    input_shapes: Mapping[str, Sequence[int | str]] = {},
    constants: Mapping[str, Array] = {},
    convert: Callable[[Call], Sequence[Node | None]] = expand,
    exposed: Sequence[str] = (),
) -> Graph:
    """The model as a graph, in which dims that are not fixed stay symbolic.

    One error lists all the nodes that `convert` refuses. Where it refuses one for want of a shape, and an input with a
    default decides that shape, the input is bound to its default. `exposed` names nodes' results to give in place of
    the model's outputs.
    """
    bound = dict(constants)
    while True:
        try:
            graph = _read(model.model, input_shapes, bound, convert, exposed)
        except RefusedNodesError as error:
            needed = _defaults_behind(error.refusals, model.model)
            if not needed.keys() - bound.keys():
                raise UnsupportedModelError(describe_refusals(error.refusals, model.model)) from None
            bound = needed | bound
        else:
            check_graph(graph)
            return graph


def _read(
    model: ir.Model,
    shapes: Mapping[str, Sequence[int | str]],
    constants: Mapping[str, Array],
    convert: Callable[[Call], Sequence[Node | None]],
    exposed: Sequence[str],
) -> Graph:
    types = input_types(model, shapes, constants)
    context = Context(model, symbols_in(tuple(types.values())))
    scope = Scope(context, convert, model.opset_imports)
    inputs: list[Node] = []
    defaults: dict[str, Weight] = {}
    for value in model.graph.inputs:
        name, stored = value.name or "", value.const_value
        type_ = types.get(name)
        if name in constants and isinstance(type_, TensorType):
            inputs.append(build.constant(Weight.of(bound_value(name, constants[name], type_), name)))
        elif type_ is None:
            assert stored is not None
            inputs.append(scope.stored(stored, name))
        else:
            inputs.append(build.parameter(name, type_))
            if stored is not None and not stored.dtype.is_string():
                defaults[name] = context.weights.weight(stored, name)
    outputs = scope.read(model.graph, inputs)
    parameters = tuple(node for node in inputs if isinstance(node.op, Parameter))
    if exposed:
        results = {value.name: node for value, node in scope.values.items() if node}
        return Graph(parameters, tuple(results[name] for name in exposed), tuple(exposed), defaults)
    return Graph(parameters, tuple(outputs), tuple(value.name or "" for value in model.graph.outputs), defaults)


def _defaults_behind(refusals: Sequence[Refusal], model: ir.Model) -> dict[str, Array]:
    """The defaults that would settle the operands that were needed too early."""
    stored = {value: value.const_value for value in model.graph.inputs if value.const_value is not None}
    names: set[str] = set()
    roles: set[tuple[str, int]] = set()
    defaulted = {value.name for value in stored}
    for refusal in refusals:
        behind = inputs_behind(refusal.error.operand) if refusal.error and refusal.error.operand else []
        if defaulted.issuperset(behind):
            names.update(behind)
            roles.update((refusal.node.op_type, n) for n, x in enumerate(refusal.node.inputs) if x and x.name in behind)
    # Nodes past a refused one were never tried. Taking their like operands now saves reading the model for each.
    return {
        value.name or "": tensor.numpy()
        for value, tensor in stored.items()
        if value.name in names or any((use.node.op_type, use.idx) in roles for use in value.uses())
    }
