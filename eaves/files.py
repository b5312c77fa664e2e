"""Where Eaves keeps things between runs, and writing a file whole or not at all."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import platformdirs

from tensor_ir.errors import InvalidOptionError


@contextmanager
def refusing_unwritable(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InvalidOptionError(f"cannot write {path}: {error.strerror or error}") from error


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once the block ends without an error."""
    draft = path.with_name(f".eaves-{secrets.token_hex(8)}.part")
    try:
        with draft.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def cache_folder() -> Path:
    """For what may be deleted at any time."""
    return Path(os.environ.get("EAVES_CACHE_DIR") or platformdirs.user_cache_dir("eaves"))


def data_folder() -> Path:
    return Path(os.environ.get("EAVES_DATA_DIR") or platformdirs.user_data_dir("eaves"))
