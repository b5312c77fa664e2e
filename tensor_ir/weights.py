"""Handles to constant tensors. A large one is read or computed only when somebody asks."""

from __future__ import annotations

import hashlib
import itertools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from tensor_ir.ops.base import Op
from tensor_ir.types import Array, TensorType
from tensor_ir.walk import post_order

SMALL_ELEMENTS = 1024
"""Up to this size a weight is held in memory and compared by its content."""

_serials = itertools.count()


def _digest(*parts: bytes) -> str:
    return hashlib.blake2b(b"\0".join(parts), digest_size=16).hexdigest()


@dataclass(frozen=True, slots=True)
class Weight:
    """Equal keys mean equal values. A derived weight is `op` applied to `operands`."""

    key: str
    type: TensorType = field(compare=False)
    name: str = field(default="", compare=False)
    small: Array | None = field(default=None, compare=False, repr=False)
    reader: Callable[[], Array] | None = field(default=None, compare=False, repr=False)
    op: Op | None = field(default=None, compare=False, repr=False)
    operands: tuple[Weight, ...] = field(default=(), compare=False, repr=False)
    answers: dict[str, bool] = field(default_factory=dict, compare=False, repr=False)
    """What has been found out by reading all its values."""

    @staticmethod
    def of(array: Array, name: str = "") -> Weight:
        return Weight.lazy(TensorType(array.dtype, array.shape), lambda: array, name)

    @staticmethod
    def lazy(type_: TensorType, reader: Callable[[], Array], name: str = "") -> Weight:
        if type_.size > SMALL_ELEMENTS:
            return Weight(f"#{next(_serials)}", type_, name, reader=reader)
        array = np.array(reader(), order="C")
        array.flags.writeable = False
        return Weight(_digest(repr((array.dtype.type, array.shape)).encode(), array.tobytes()), type_, name, array)

    @staticmethod
    def derived(op: Op, operands: tuple[Weight, ...], type_: TensorType) -> Weight:
        arrays = [operand.small for operand in operands if operand.small is not None]
        if type_.size <= SMALL_ELEMENTS and len(arrays) == len(operands):
            return Weight.lazy(type_, lambda: op.compute(type_, arrays))
        key = _digest(repr(op).encode(), *(operand.key.encode() for operand in operands))
        return Weight(key, type_, op=op, operands=operands)

    def load(self) -> Array:
        """The values, which the caller must not change. Nothing is cached, and it may be a strided view."""
        if self.op is None:
            return self._read()
        steps = self.ancestry()
        readers_left = Counter(operand for step in steps for operand in step.operands)
        values: dict[Weight, Array] = {}
        for step in steps:
            values[step] = step.op.compute(step.type, [values[w] for w in step.operands]) if step.op else step._read()
            for operand in step.operands:
                readers_left[operand] -= 1
                if not readers_left[operand]:
                    del values[operand]
        return values[self]

    def ancestry(self) -> list[Weight]:
        """Every weight that this one is computed from, operands first and itself last."""
        return post_order([self], lambda weight: weight.operands)

    def _read(self) -> Array:
        if self.small is not None:
            return self.small
        assert self.reader is not None
        return self.reader()
