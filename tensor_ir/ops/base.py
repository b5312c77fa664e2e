"""What every op declares. An instance is an op with its attributes; a subclass is a record of the op table."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self, TypeAlias

import numpy as np

from tensor_ir.errors import TypeRuleError
from tensor_ir.types import Array, TensorType, Type

Region: TypeAlias = Any
"""A `Graph`, which cannot be imported here: graphs are built from ops."""

OP_TABLE: dict[str, type[Op]] = {}


def require(condition: object, message: str, *values: object) -> None:
    """Fail a type rule. The values are formatted only on failure."""
    if not condition:
        raise TypeRuleError(message.format(*values))


def require_axes(axes: Sequence[int], x: TensorType) -> None:
    valid = list(axes) == sorted(set(axes)) and all(0 <= axis < x.rank for axis in axes)
    require(valid, "axes {} are not distinct, ascending axes of {}", axes, x)


@dataclass(frozen=True)
class Op:
    kind: ClassVar[str]
    """Its name in rule patterns and in bundles, which never changes."""
    arity: ClassVar[int | None] = 1
    """The number of operands, or None where it varies."""

    def __init_subclass__(cls, kind: str | None) -> None:
        """A base class of ops has no `kind`."""
        if kind is not None:
            if OP_TABLE.setdefault(kind, cls) is not cls:
                raise TypeError(f"there is already an op of kind {kind!r}")
            cls.kind = kind

    @property
    def name(self) -> str:
        """What reports call this op."""
        return self.kind

    @property
    def foldable(self) -> bool:
        """Whether constant operands give a constant that `evaluate` can compute."""
        return True

    @property
    def regions(self) -> tuple[Region, ...]:
        return ()

    def with_regions(self, regions: Sequence[Region]) -> Self:
        return self

    def infer(self, *operands: Any) -> Type:
        """The type rule. Raises `TypeRuleError` where the operands do not fit."""
        raise NotImplementedError

    def evaluate(self, *operands: Any) -> Any:
        """The NumPy reference. Symbols are already bound, and the result may be wider than its type."""
        raise NotImplementedError

    def flops(self, result: TensorType, *operands: TensorType) -> int:
        return 0

    def bytes_read(self, result: TensorType, *operands: TensorType) -> int:
        return sum(operand.nbytes for operand in operands)

    def compute(self, result: TensorType, operands: Sequence[Array]) -> Array:
        """`evaluate`, rounded to the result's type."""
        with np.errstate(all="ignore"):
            return np.asarray(self.evaluate(*operands)).astype(result.dtype, copy=False)
