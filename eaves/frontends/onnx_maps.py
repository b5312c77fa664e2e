"""Map types, such as that of scikit-learn's ZipMap, which `onnx_ir` cannot hold.

Inside an `onnx_ir` model, a map is a sparse tensor of no element type, whose denotation holds the real type.
"""

from collections.abc import Iterator

import onnx
import onnx_ir as ir

from eaves.frontends.onnx.structure import bodies
from tensor_ir.errors import InvalidModelError

_MARK = "eaves.map:"


def _innermost(type_: onnx.TypeProto) -> onnx.TypeProto:
    while (kind := type_.WhichOneof("value")) in ("sequence_type", "optional_type"):
        type_ = getattr(type_, kind).elem_type
    return type_


def _types(model: onnx.ModelProto) -> Iterator[onnx.TypeProto]:
    for body in bodies(model):
        ends = (*body.input, *body.output) if isinstance(body, onnx.GraphProto) else ()
        yield from (value.type for value in (*ends, *body.value_info))
        yield from (attribute.tp for node in body.node for attribute in node.attribute if attribute.HasField("tp"))


def hide_map(type_: onnx.TypeProto) -> onnx.TypeProto:
    """In place."""
    if (inner := _innermost(type_)).HasField("map_type"):
        inner.denotation = _MARK + inner.SerializeToString().hex()
        inner.sparse_tensor_type.elem_type = onnx.TensorProto.UNDEFINED
    return type_


def restore_map(type_: onnx.TypeProto) -> onnx.TypeProto:
    """In place."""
    if (inner := _innermost(type_)).HasField("sparse_tensor_type") and inner.denotation.startswith(_MARK):
        inner.ParseFromString(bytes.fromhex(inner.denotation.removeprefix(_MARK)))
    return type_


def with_hidden_maps(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model itself if it has no map, or else a copy."""
    if any(_innermost(type_).denotation.startswith(_MARK) for type_ in _types(model)):
        raise InvalidModelError(f"a type's denotation starts with {_MARK!r}, which Eaves keeps for itself")
    if not any(_innermost(type_).HasField("map_type") for type_ in _types(model)):
        return model
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    for type_ in _types(copy):
        hide_map(type_)
    return copy


def restore_maps(model: onnx.ModelProto) -> onnx.ModelProto:
    """In place."""
    for type_ in _types(model):
        restore_map(type_)
    return model


def map_in(type_: ir.TypeProtocol | None) -> onnx.TypeProto.Map | None:
    """The map that this type is, or that its sequences and optionals hold."""
    if type_ is None:
        return None
    inner = _innermost(restore_map(ir.serde.serialize_type(type_)))
    return inner.map_type if inner.HasField("map_type") else None


def has_maps(model: ir.Model) -> bool:
    graphs = (model.graph, *(function.graph for function in model.functions.values()))
    every = [each for graph in graphs for each in (graph, *graph.subgraphs())]
    values = (value for graph in every for value in (*graph.inputs, *(x for node in graph for x in node.outputs)))
    return any(map_in(value.type) is not None for value in values if not isinstance(value.type, ir.TensorType))
