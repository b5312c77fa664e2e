"""What an ONNX model declares: its inputs, as the options shape and bind them, and figures for reports."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np
import onnx
import onnx_ir
import onnx_ir as ir

from eaves.frontends.onnx.types import declared_type, type_from_onnx
from eaves.frontends.onnx_maps import map_in
from tensor_ir.binding import bind
from tensor_ir.dims import Dim, symbol, symbol_name
from tensor_ir.errors import InvalidModelError, InvalidOptionError
from tensor_ir.types import Array, TensorType, Type, is_float

NO_NAMES = ("", "?", "None", "-1")
"""What exporters write for a dim that they do not know."""

QUANTIZATION = "quant_parameter_tensor_names"
"""Where `onnx_ir` keeps a value's quantization annotation: the names of its scale and its zero point."""


def is_annotated(value: ir.Value | None) -> bool:
    return value is not None and bool(value.meta.get(QUANTIZATION))


def feedable_inputs(model: ir.Model) -> dict[str, ir.Value]:
    """Before IR version 4 every initializer had to be listed as an input, and was a constant all the same."""
    return {
        value.name or "": value for value in model.graph.inputs if model.ir_version >= 4 or value.const_value is None
    }


def input_types(
    model: ir.Model, shapes: Mapping[str, Sequence[int | str]], constants: Mapping[str, Array]
) -> dict[str, Type]:
    """A named dim that one input fixes is fixed for the inputs that `shapes` does not mention."""
    inputs = feedable_inputs(model)
    for option, names in (("input_shapes", shapes), ("constants", constants)):
        for name in names:
            if name not in inputs:
                required = [key for key, value in inputs.items() if value.const_value is None]
                raise InvalidOptionError(f"{option} names {name!r}, but the model's inputs are {required or [*inputs]}")
    taken = {str(dim) for value in inputs.values() for dim in value.shape or ()}
    taken.update(str(dim) for shape in shapes.values() for dim in shape)
    given = {**shapes, **{name: np.shape(array) for name, array in constants.items()}}
    types = {name: _declared(name, value, taken, given.get(name)) for name, value in inputs.items()}
    sizes: dict[str, Dim] = {}
    shaped = {name: _with_shape(name, types[name], shape, sizes) for name, shape in given.items()}
    return {name: shaped.get(name) or bind(type_, sizes) for name, type_ in types.items()}


def _declared(name: str, value: ir.Value, taken: set[str], shape: Sequence[int | str] | None) -> Type:
    def dim(axis: int, label: str) -> Dim:
        if label in NO_NAMES:
            label = f"{name}_dim{axis}"
            while label in taken:
                label += "_"
            taken.add(label)
        return symbol(label)

    proto = declared_type(value)
    if not proto.WhichOneof("value"):
        if value.const_value is None:
            raise InvalidModelError(f"input {name!r} has no type")
        proto = onnx.helper.make_tensor_type_proto(value.const_value.dtype, value.const_value.shape.numpy())
    if shape is not None and proto.HasField("tensor_type") and not proto.tensor_type.HasField("shape"):
        proto = onnx.helper.make_tensor_type_proto(proto.tensor_type.elem_type, [None] * len(shape))
    return type_from_onnx(proto, dim)


def _with_shape(name: str, type_: Type, shape: Sequence[int | str], sizes: dict[str, Dim]) -> Type:
    if not isinstance(type_, TensorType):
        raise InvalidOptionError(f"input {name!r} is a {type_}, so it can be given neither a shape nor a value")
    problem = f"input {name!r} is {type_}, so it cannot have the shape {list(shape)}"
    if len(shape) != type_.rank:
        raise InvalidOptionError(f"{problem}: it needs {type_.rank} dims")
    dims = tuple(symbol(dim) if isinstance(dim, str) else int(dim) for dim in shape)
    for axis, (declared, dim) in enumerate(zip(type_.shape, dims, strict=True)):
        if isinstance(dim, int) and dim < 0:
            raise InvalidOptionError(f"{problem}: a dim is a size from 0 up, or a name")
        if (label := symbol_name(declared)) is not None:
            sizes.setdefault(label, dim)
        elif declared != dim:
            raise InvalidOptionError(f"{problem}: the model fixes dim {axis} at {declared}")
    return type_.with_shape(dims)


def bound_value(name: str, value: Array, type_: TensorType) -> Array:
    """A constant in its input's dtype. Floats may be rounded, but no other value may change."""
    value = np.asarray(value)
    if value.dtype.kind in "biufcV":
        with np.errstate(all="ignore"):
            converted = value.astype(type_.dtype, copy=False)
        if is_float(type_.dtype) or np.array_equal(converted, value):
            return converted
    raise InvalidOptionError(f"constants gives input {name!r} {value.dtype} values that do not fit its type {type_}")


DeclaredDims: TypeAlias = list[int | str | None] | None
"""Sizes, names, and None for a dynamic dim with no name; or None for an unknown rank."""


def count_ops(model: onnx_ir.Model) -> dict[str, int]:
    """Nodes by op type, those of subgraphs included and constants aside."""
    return dict(Counter(node.op_type for node in model.graph.all_nodes() if node.op_type != "Constant").most_common())


def weight_bytes(model: onnx_ir.Model) -> int:
    tensors = [value.const_value for graph in model.graphs() for value in graph.initializers.values()]
    constants = [node for node in model.graph.all_nodes() if node.op_type == "Constant"]
    attributes = (attribute for node in constants for attribute in node.attributes.values())
    tensors += [attribute.value for attribute in attributes if attribute.type == onnx_ir.AttributeType.TENSOR]
    return sum(tensor.nbytes for tensor in tensors if tensor is not None and tensor.dtype != onnx_ir.DataType.STRING)


def declared_dims(value: onnx_ir.Value) -> DeclaredDims:
    if value.shape is None:
        return None
    dims = (dim if isinstance(dim, int) else dim.value for dim in value.shape)
    return [None if str(dim) in NO_NAMES else dim for dim in dims]


def dims_text(dims: DeclaredDims) -> str:
    return "[unknown rank]" if dims is None else f"[{','.join('?' if dim is None else str(dim) for dim in dims)}]"


def type_text(value: onnx_ir.Value) -> str:
    if (entries := map_in(value.type)) is not None:
        key, item = (onnx_ir.DataType(code) for code in (entries.key_type, entries.value_type.tensor_type.elem_type))
        text = f"Map({key}, {item})"
        return f"Sequence({text})" if isinstance(value.type, onnx_ir.SequenceType) else text
    if not isinstance(value.type, onnx_ir.TensorType):
        return str(value.type or "unknown type")
    dtype = value.type.dtype
    if dtype == onnx_ir.DataType.UNDEFINED:
        return "unknown type"
    return ("string" if dtype == onnx_ir.DataType.STRING else dtype.numpy().name) + dims_text(declared_dims(value))
