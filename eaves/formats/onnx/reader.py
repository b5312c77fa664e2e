"""From an ONNX model to the tensor IR."""

from collections.abc import Mapping, Sequence

from eaves.formats.onnx.expand import expand
from eaves.formats.onnx.inputs import bound_value, input_types
from eaves.formats.onnx.load import OnnxModel
from eaves.formats.onnx.portable import convert_portably
from eaves.formats.onnx.refusals import describe_refusals
from eaves.formats.onnx.scope import Context, RefusedNodesError, Scope
from tensor_ir import build
from tensor_ir.binding import symbols_in
from tensor_ir.errors import UnsupportedModelError
from tensor_ir.graph import Graph, Node
from tensor_ir.ops.leaves import Parameter
from tensor_ir.types import Array, TensorType
from tensor_ir.weights import Weight


def read_onnx(
    model: OnnxModel,
    *,
    input_shapes: Mapping[str, Sequence[int | str]] = {},
    constants: Mapping[str, Array] = {},
    portable: bool = False,
) -> Graph:
    """The model as a graph, in which dims that are not fixed stay symbolic.

    If `portable`, what the IR cannot say passes through as `Opaque` ops. Otherwise one error lists all of it.
    """
    source = model.model.graph
    types = input_types(model.model, input_shapes, constants)
    context = Context(model.model, symbols_in(tuple(types.values())), portable)
    scope = Scope(context, convert_portably if portable else expand, model.model.opset_imports)
    inputs: list[Node] = []
    defaults: dict[str, Weight] = {}
    for value in source.inputs:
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
    try:
        outputs = scope.read(source, inputs)
    except RefusedNodesError as error:
        raise UnsupportedModelError(describe_refusals(error.refusals, model.model)) from None
    parameters = tuple(node for node in inputs if isinstance(node.op, Parameter))
    return Graph(parameters, tuple(outputs), tuple(value.name or "" for value in source.outputs), defaults)
