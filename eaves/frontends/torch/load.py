"""Opening a `.pt2` archive. It can hold pickles, so it must be trusted."""

import io
import re
import zipfile
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from eaves.frontends.detect import read_model_file
from tensor_ir.errors import InvalidModelError

_CONTAINER_MODULE = re.compile(rb'\\"type\\": \\"([\w.]+)\.\w+\\"')
"""In the JSON of a pytree's structure, itself a string in the program's JSON."""


def load_program(source: Path | bytes) -> Any:
    label = str(source) if isinstance(source, Path) else "the model"
    file = io.BytesIO(read_model_file(source) if isinstance(source, Path) else source)
    try:
        _import_containers(file, label)
        file.seek(0)
        return torch.export.load(file)
    except InvalidModelError:
        raise
    except Exception as error:  # Its errors have no common base.
        raise InvalidModelError(
            f"{label} is cut short, damaged, or not one that PyTorch {torch.__version__} can load ({root_cause(error)})"
        ) from None


def _import_containers(file: io.BytesIO, label: str) -> None:
    """PyTorch knows a class that holds inputs or outputs, such as a ModelOutput, only once its module is imported."""
    with zipfile.ZipFile(file) as archive:
        texts = [archive.read(name) for name in archive.namelist() if name.endswith(".json")]
    if not texts:
        raise InvalidModelError(f"{label} holds no exported program; write one with torch.export.save")
    for module in {name.decode() for text in texts for name in _CONTAINER_MODULE.findall(text)}:
        with suppress(ImportError):
            import_module(module)


def root_cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    return " ".join(str(error).split())[:400] or type(error).__name__
