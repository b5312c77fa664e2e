"""Moving arrays between NumPy and the device with as few copies as is safe."""

import itertools
import math
from collections.abc import Iterable
from typing import Any, cast

import jax
import numpy as np

from lowering.devices import Platform, device
from tensor_ir.types import Array
from tensor_ir.weights import Weight

_ALIGNMENT = 64
"""XLA's CPU client adopts a buffer that is aligned to this, and copies any other."""

_QUICKER_TO_COPY = 32 << 10


def _aligned(count: int) -> Array:
    space = np.empty(count + _ALIGNMENT, np.uint8)
    return space[-space.ctypes.data % _ALIGNMENT :][:count]


def place_weights(weights: Iterable[Weight], platform: Platform) -> dict[Weight, jax.Array]:
    """On the CPU they share one block: NumPy asks for huge pages for a large one, which kernels stream faster."""
    sizes = {weight: weight.type.nbytes + -weight.type.nbytes % _ALIGNMENT for weight in weights}
    if platform != "cpu":
        return {weight: to_device(weight.load(), platform) for weight in sizes}
    block, starts = _aligned(sum(sizes.values())), itertools.accumulate(sizes.values(), initial=0)
    return {weight: to_device(weight.load(), into=block[start:]) for weight, start in zip(sizes, starts, strict=False)}


def to_device(array: Array, platform: Platform = "cpu", into: Array | None = None) -> jax.Array:
    """One copy, which nobody else can change and which keeps no file open."""
    space = _aligned(array.nbytes) if into is None else into[: array.nbytes]
    aligned = space.view(array.dtype).reshape(array.shape)
    aligned[...] = array
    # Naming the device in device_put makes JAX 0.10 refuse the array later, if its type is narrower than a byte.
    with jax.enable_x64(True), jax.default_device(device(platform)):
        placed: jax.Array = jax.device_put(aligned, may_alias=True)
    return placed.block_until_ready()


class _Owner:
    """Keeps a result's memory alive, and shows it to NumPy as writable."""

    def __init__(self, view: Array) -> None:
        self.view = view
        self.__array_interface__: dict[str, Any] = {
            "version": 3,
            "shape": view.shape,
            "strides": view.strides,
            "typestr": f"|V{view.itemsize}",
            "data": (view.ctypes.data, False),
        }


def corner(x: Any, shape: tuple[int, ...]) -> Array:
    """A view of the true elements of a padded array."""
    where: Any = (*map(slice, shape), ...)
    return cast(Array, np.asarray(x)[where])


def padded_to(x: Any, shape: tuple[int, ...], room: tuple[int, ...]) -> Array:
    """Its padding is left as it was in memory, which no result shows."""
    padded: Array = _aligned(math.prod(room) * x.dtype.itemsize).view(x.dtype).reshape(room)
    corner(padded, shape)[...] = corner(x, shape)
    return padded


def take_from_device(result: jax.Array, shape: tuple[int, ...] | None = None) -> Array:
    """A result as an ordinary, writable array, with no copy if it is large and not padded. The caller must drop it.

    XLA gives each result of each run a buffer of its own, so writing to it changes nothing else.
    """
    if shape is not None and shape != result.shape:
        return corner(result, shape).copy()
    view = np.asarray(result)
    return view.copy() if view.nbytes <= _QUICKER_TO_COPY else np.asarray(_Owner(view)).view(view.dtype)
