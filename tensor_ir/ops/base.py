"""What every op declares. An instance is an op with its attributes; a subclass is a record of the op table."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Flag, auto
from typing import Any, ClassVar, Self, TypeAlias, TypeVar

import numpy as np

from tensor_ir.errors import TypeRuleError
from tensor_ir.types import Array, TensorType, Type

T = TypeVar("T")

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


def permute(items: Sequence[T], perm: Sequence[int]) -> tuple[T, ...]:
    return tuple([items[axis] for axis in perm])


class Trait(Flag):
    """What passes may assume of an op. One with none is computed as it stands, and no analysis looks through it."""

    NONE = 0
    FREE = auto()
    """Nothing runs for it, so it is neither counted nor priced."""
    NEVER_GROWS = auto()
    """No element of its result is larger in magnitude than the largest of its float operands."""
    ROUNDS = auto()
    """It rounds or compares, so that the last bit of an operand can change its result by a whole step."""
    PERIODIC = auto()
    """The last bit of a large operand moves its result far."""
    DECIDES = auto()
    """On floats it may make a discrete choice, which another order of the sums before it can flip."""
    MAY_FAIL = auto()
    """Some integer operands are an error to some runtimes: an index out of range, a zero divisor."""
    APPLIES_MASK = auto()
    """Models use it to put a huge constant into some elements."""
    ABSORBS_MASK = auto()
    """A hugely negative operand gives a small result."""
    RANDOM = auto()
    """It gives other values on every run."""
    _MOVES = auto()
    MOVES = _MOVES | NEVER_GROWS
    """It only puts its operands' elements in places that are known ahead of time."""
    _FORWARDS = auto()
    FORWARDS = _FORWARDS | FREE
    """Its result is its operand, or one item of it, unchanged."""


@dataclass(frozen=True)
class Op:
    kind: ClassVar[str]
    """Its name in rule patterns and in bundles, which never changes."""
    arity: ClassVar[int | None] = 1
    """The number of operands, or None where it varies."""
    traits: ClassVar[Trait] = Trait.NONE
    foldable: ClassVar[bool] = True
    """Whether constant operands give a constant that `evaluate` can compute."""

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

    def has(self, trait: Trait) -> bool:
        return trait in self.traits

    @property
    def regions(self) -> tuple[Region, ...]:
        return ()

    def with_regions(self, regions: Sequence[Region]) -> Self:
        return self

    def transposed(self, perm: Sequence[int]) -> Op:
        """The same op for operands and a result that are all transposed by `perm`.

        Transposes move through every op that defines this. A scalar operand is left as it is.
        """
        raise NotImplementedError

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
