"""Named arrays in .npz files."""

import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from eaves.files import replacing
from tensor_ir.errors import InvalidInputError
from tensor_ir.types import Array

ZIP_FAULTS = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError, ValueError)
"""What `zipfile` raises for an archive that is damaged, encrypted or compressed in a way that it lacks."""


def read_arrays(path: Path) -> dict[str, Array]:
    try:
        with zipfile.ZipFile(path) as archive:
            return {
                name.removesuffix(".npy"): np.lib.format.read_array(archive.open(name), allow_pickle=False)
                for name in archive.namelist()
            }
    except (*ZIP_FAULTS, MemoryError) as error:
        raise InvalidInputError(
            f"{path} is not an .npz file of plain arrays ({error}). Write one with numpy.savez(path, name=array)"
        ) from None


def write_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    # numpy.savez takes the names as keywords, so it cannot write an array named "file".
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)
