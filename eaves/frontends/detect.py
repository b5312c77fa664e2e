"""Telling a model's format from its first bytes. Nothing here imports a runtime or unpickles anything."""

import io
import json
import re
import struct
import zipfile
from pathlib import Path, PurePosixPath
from typing import BinaryIO, Literal, TypeAlias

from tensor_ir.errors import InvalidModelError, UnsupportedModelError

Format: TypeAlias = Literal["onnx", "stablehlo", "torch"]

MODEL_SUFFIXES: dict[str, Format] = {
    ".mlir": "stablehlo",
    ".mlirbc": "stablehlo",
    ".jaxexport": "stablehlo",
    ".pt2": "torch",
}
"""Besides ONNX's."""

MLIR_BYTECODE = b"ML\xefR"

_HEAD_BYTES = 1 << 16
_MLIR_TEXT = re.compile(r'(?:\s|//[^\n]*)*+(?:module\b|func\.func\b|"builtin\.module"|"func\.func"|#loc\d*\s*=)')
_PT2_MEMBERS = {"archive_format", "serialized_exported_program.json"}


def detect_format(model: Path | bytes) -> Format:
    """By content, and by name where the content does not say. What is neither is left to ONNX's reader to explain."""
    if isinstance(model, bytes):
        return _by_content(io.BytesIO(model)) or "onnx"
    found = None
    if model.is_file():
        try:
            with model.open("rb") as file:
                found = _by_content(file)
        except OSError:
            pass  # The format's reader says why it cannot be read.
    return found or MODEL_SUFFIXES.get(model.suffix.lower(), "onnx")


def refuse_pytorch(model: Path | bytes, name: str = "") -> None:
    """For a file from a stranger, who called it `name`."""
    if name.lower().endswith(".pt2") or detect_format(model) == "torch":
        raise UnsupportedModelError(
            "a PyTorch .pt2 archive is not accepted here, since it can hold pickles, which run code when they are "
            "read. Send ONNX instead, from torch.onnx.export(torch.export.load('model.pt2'), f='model.onnx', "
            "external_data=False), or run `eaves optimize model.pt2` on your own machine"
        )


def read_model_file(path: Path) -> bytes:
    try:
        if not path.is_file():
            raise InvalidModelError(f"{path} is not a file" if path.exists() else f"{path} does not exist")
        return path.read_bytes()
    except OSError as error:
        raise InvalidModelError(f"cannot read {path}: {error.strerror}") from error


def is_flatbuffer(head: bytes) -> bool:
    """A serialized `jax.export` has no magic number. It starts with the offset of a table that follows its vtable."""
    try:
        (root,) = struct.unpack_from("<I", head)
        (back,) = struct.unpack_from("<i", head, root)
        return bool(root < 256 and 4 < back <= root - 4 and struct.unpack_from("<H", head, root - back) == (back,))
    except struct.error:
        return False


def as_text(data: bytes) -> str:
    return data.decode(json.detect_encoding(data), "replace")


def _by_content(file: BinaryIO) -> Format | None:
    head = file.read(_HEAD_BYTES)
    if head.startswith(b"PK\x03\x04"):
        return "torch" if _is_pt2(file) else None
    if head.startswith(MLIR_BYTECODE) or is_flatbuffer(head) or _MLIR_TEXT.match(as_text(head)):
        return "stablehlo"
    return None


def _is_pt2(file: BinaryIO) -> bool:
    try:
        with zipfile.ZipFile(file) as archive:
            return any(PurePosixPath(name).name in _PT2_MEMBERS for name in archive.namelist())
    except (zipfile.BadZipFile, ValueError, NotImplementedError):
        return False
