"""Saving a model whole or not at all."""

import tempfile
from os import PathLike
from pathlib import Path

import onnx_ir as ir

MAX_INLINE_BYTES = 2**31 - 2**27
"""Protobuf's limit for a message, less room for the nodes."""


def save_onnx(model: ir.Model, path: str | PathLike[str], max_inline_bytes: int = MAX_INLINE_BYTES) -> list[Path]:
    """The files written: the model, then its external data if the weights do not fit inside it."""
    path = Path(path)
    tensors = (value.const_value for graph in model.graphs() for value in graph.initializers.values())
    external = sum(tensor.nbytes for tensor in tensors if tensor is not None) > max_inline_bytes
    files = [path, path.with_name(f"{path.name}.data")] if external else [path]
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".eaves-") as drafts:
        data = files[1].name if external else None
        ir.save(model, Path(drafts, path.name), format="protobuf", external_data=data)
        for file in reversed(files):
            Path(drafts, file.name).replace(file)
    return files
