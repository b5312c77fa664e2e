"""Sparse tensors, which the reader makes dense as it loads a model."""

import math

import numpy as np
import onnx

from eaves.formats.onnx.structure import bodies
from eaves.formats.onnx.tensors import check_tensor
from tensor_ir.errors import InvalidModelError, UnsupportedModelError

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
