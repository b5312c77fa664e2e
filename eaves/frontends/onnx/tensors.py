"""Stored tensors: checking that their data is there, making sparse ones dense, and handing them out as weights."""

import hashlib
import math
from collections.abc import Hashable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from eaves.frontends.onnx.structure import bodies
from tensor_ir.errors import InvalidModelError, UnsupportedModelError
from tensor_ir.types import MAX_RANK, Array, TensorType
from tensor_ir.weights import Weight

_FINGERPRINT_ELEMENTS = 64


def tensor_protos(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    for body in bodies(model):
        for attribute in (attribute for node in body.node for attribute in node.attribute):
            single = attribute.HasField("t") or (attribute.type == attribute.TENSOR and not attribute.ref_attr_name)
            yield from [attribute.t] if single else attribute.tensors
        yield from getattr(body, "initializer", ())


def check_tensor(tensor: onnx.TensorProto, folder: Path | None) -> None:
    if tensor.data_type not in set(ir.DataType) - {ir.DataType.UNDEFINED} or min(tensor.dims, default=0) < 0:
        raise InvalidModelError(f"tensor {tensor.name!r} has an unknown element type or a negative dim")
    if len(tensor.dims) > MAX_RANK:
        raise InvalidModelError(f"tensor {tensor.name!r} has {len(tensor.dims)} dims; the limit is {MAX_RANK}")
    dtype, count = ir.DataType(tensor.data_type), math.prod(tensor.dims)
    bits = 8 if dtype.is_string() else dtype.bitwidth
    size = (count * bits + 7) // 8
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        _check_external(tensor, size, folder)
        return
    if tensor.HasField("raw_data"):
        held, needed = len(tensor.raw_data), size
    else:
        held = len(getattr(tensor, onnx.helper.tensor_dtype_to_field(tensor.data_type)))
        needed = size if bits in (2, 4) else count * (2 if dtype.numpy().kind == "c" else 1)
    if held != needed:
        raise InvalidModelError(f"the data of tensor {tensor.name!r} does not fit its shape {list(tensor.dims)}")


def _check_external(tensor: onnx.TensorProto, size: int, folder: Path | None) -> None:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location, offset = entries.get("location", ""), entries.get("offset", "0")
    subject = f"tensor {tensor.name!r} keeps its data in the external file {location!r}"
    if folder is None:
        raise InvalidModelError(f"{subject}; give the model by its path, or over HTTP as a zip with that file")
    if not offset.isdecimal() or entries.get("length", "0") not in ("0", str(size)):
        raise InvalidModelError(f"{subject}, with an offset or a length that does not fit the tensor")
    try:
        path = (folder / location).resolve()
        if Path(location).is_absolute() or ".." in Path(location).parts or not path.is_relative_to(folder.resolve()):
            raise InvalidModelError(f"{subject}, which leads out of the model's folder; copy it beside the model")
        if not path.is_file():
            raise InvalidModelError(f"{subject}, which is missing from the model's folder; over HTTP, zip the two")
        with path.open("rb"):
            status = path.stat()
    except (OSError, ValueError, RuntimeError, TypeError) as error:
        raise InvalidModelError(f"{subject}, which cannot be read: {error}") from error
    if status.st_nlink > 1:
        raise InvalidModelError(f"{subject}, a hard link that may lead out of the model's folder; copy it instead")
    if status.st_size < int(offset) + size:
        raise InvalidModelError(
            f"{subject}, which is cut short or a Git LFS pointer: {status.st_size} of {int(offset) + size} bytes"
        )


def stored_tensors(model: ir.Model) -> Iterator[ir.TensorProtocol]:
    """Every initializer and tensor attribute, those of subgraphs and functions included."""
    for top in (model.graph, *(function.graph for function in model.functions.values())):
        for graph in (top, *top.subgraphs()):
            yield from (value.const_value for value in graph.initializers.values() if value.const_value is not None)
            for attribute in (attribute for node in graph for attribute in node.attributes.values()):
                if attribute.type == ir.AttributeType.TENSOR and not attribute.is_ref():
                    yield attribute.as_tensor()


def _elements(tensor: ir.TensorProtocol) -> Array:
    if isinstance(tensor, ir.ExternalTensor):
        # A tensor keeps its file mapped and open for good. A copy lets go of both when the array is dropped.
        where = (tensor.location, tensor.offset, tensor.length)
        tensor = ir.ExternalTensor(*where, tensor.dtype, shape=tensor.shape, name="", base_dir=tensor.base_dir)
    return np.asarray(tensor.numpy())


class WeightPool:
    """Gives equal tensors one weight, since exporters write a tied weight once for each use."""

    def __init__(self) -> None:
        self._by_tensor: dict[int, tuple[ir.TensorProtocol, Weight]] = {}
        self._by_fingerprint: dict[Hashable, Weight] = {}
        self._digests: dict[Weight, Hashable] = {}
        self._by_digest: dict[Hashable, Weight] = {}

    def weight(self, tensor: ir.TensorProtocol, name: str) -> Weight:
        if id(tensor) not in self._by_tensor:
            type_ = TensorType(tensor.dtype.numpy(), tuple(tensor.shape.numpy()))
            weight = Weight.lazy(type_, partial(_elements, tensor), name)
            stored = weight.small is None and not isinstance(tensor, ir.LazyTensor)
            self._by_tensor[id(tensor)] = tensor, self._shared(weight) if stored else weight
        return self._by_tensor[id(tensor)][1]

    def _shared(self, weight: Weight) -> Weight:
        start = weight.load().reshape(-1)[:_FINGERPRINT_ELEMENTS].tobytes()
        first = self._by_fingerprint.setdefault((weight.type, start), weight)
        if first is weight:
            return weight
        for each in (first, weight):
            if each not in self._digests:
                content = each.load().reshape(-1).view(np.uint8)
                self._digests[each] = each.type, hashlib.sha256(content.data).digest()
                self._by_digest.setdefault(self._digests[each], each)
        return self._by_digest[self._digests[weight]]


MAX_DENSE_BYTES = 1 << 28


def _sparse_attributes(model: onnx.ModelProto) -> list[onnx.AttributeProto]:
    attributes = (attribute for body in bodies(model) for node in body.node for attribute in node.attribute)
    return [attribute for attribute in attributes if attribute.HasField("sparse_tensor")]


def densified(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model itself if it has no sparse tensor, or else a copy."""
    if not _sparse_attributes(model) and not any(getattr(body, "sparse_initializer", ()) for body in bodies(model)):
        return model
    dense, room = onnx.ModelProto(), MAX_DENSE_BYTES
    dense.CopyFrom(model)

    def convert(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
        nonlocal room
        for part in (sparse.values, sparse.indices):
            check_tensor(part, None)
        try:
            onnx.checker.check_sparse_tensor(sparse)
        except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
            raise InvalidModelError(f"sparse tensor {sparse.values.name!r} is malformed: {error}") from error
        values, places = (onnx.numpy_helper.to_array(part) for part in (sparse.values, sparse.indices))
        room -= math.prod(sparse.dims) * values.itemsize
        if room < 0:
            raise UnsupportedModelError(f"the sparse tensors take over {MAX_DENSE_BYTES >> 20} MB when made dense")
        array = np.full(tuple(sparse.dims), "" if values.dtype == object else 0, values.dtype)
        array[tuple(places.T) if places.ndim == 2 else np.unravel_index(places, array.shape)] = values
        return onnx.numpy_helper.from_array(array, sparse.values.name)

    for attribute in _sparse_attributes(dense):
        name = attribute.name.removeprefix("sparse_")
        attribute.CopyFrom(onnx.helper.make_attribute(name, convert(attribute.sparse_tensor)))
    for body in bodies(dense):
        if isinstance(body, onnx.GraphProto):
            body.initializer.extend(map(convert, body.sparse_initializer))
            body.ClearField("sparse_initializer")
    return dense
