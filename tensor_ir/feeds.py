"""Checking the arrays that a caller gives against a graph's inputs."""

from typing import Any

import numpy as np

from tensor_ir.errors import InvalidInputError
from tensor_ir.types import Array, DType, is_float


def as_input(name: str, value: Any, dtype: DType, *, convert: bool = False) -> Array:
    """The value as an array of this dtype. Python numbers and lists take it; an array does only if `convert`.

    Floats may be rounded, but no other value may change.
    """
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InvalidInputError(f"input {name!r} is not an array: {error}") from None
    if array.dtype == dtype:
        return array
    if array.dtype.newbyteorder("=") == dtype:
        return array.astype(dtype)
    if array.dtype.type is np.void and dtype.isbuiltin != 1 and array.dtype.itemsize == dtype.itemsize:
        return array.view(dtype)  # An .npz file forgets the types that NumPy lacks, bfloat16 among them.
    if (convert or not hasattr(value, "dtype")) and array.dtype.kind in "biuf":
        with np.errstate(all="ignore"):
            converted = array.astype(dtype)
        if is_float(dtype) or np.array_equal(converted, array):
            return converted
        raise InvalidInputError(f"input {name!r} must be {dtype.name}, which cannot hold the values given")
    raise InvalidInputError(
        f"input {name!r} must be {dtype.name}, but is {array.dtype.name}: convert it with .astype({dtype.name!r})"
    )
