"""The interface between a target's costs and the extractor.

Extraction needs costs that add up, while what an op costs depends on its neighbours: fused into one, it moves no
bytes. So a value may be held in several forms, and each way to make one form from others has its own price.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeAlias

from tensor_ir.ops.base import Op
from tensor_ir.types import Type

STORED = "stored"
"""The form of a tensor in memory. Every cost model has it, and a graph's outputs take it."""

OfferKey: TypeAlias = tuple[str, tuple[str, ...]]
"""What tells an offer from the others for the same op."""


@dataclass(frozen=True, slots=True)
class Operand:
    """What a cost model knows of an operand."""

    type: Type
    """With sample sizes in place of symbols."""
    fixed: bool = False
    """Whether it is a constant, or a broadcast of one."""
    symbolic: bool = False
    """Whether its real type has symbols."""


@dataclass(frozen=True, slots=True)
class Offer:
    """One way to hold a value in `form`, given operands in the forms that `needs` lists."""

    form: str
    needs: tuple[str, ...]
    seconds: float
    moved_bytes: int = 0
    barrier_before: bool = False
    """Whether the compiler must be told to keep the stored operands apart from this op."""
    barrier_after: bool = False
    """The same for the result and its readers."""
    fuses: int | None = None
    """The operand whose op the target's writer makes one node with this one."""
    detail: Hashable = None
    """Whatever else was assumed in the price, for the writer to follow or for a timing to repeat."""

    @property
    def key(self) -> OfferKey:
        return self.form, self.needs


class CostModel(Protocol):
    def offers(self, op: Op, result: Type, operands: Sequence[Operand]) -> Sequence[Offer]:
        """The ways to run an op, whose dims are sample sizes. None at all means that the target cannot."""

    def conversions(self, type_: Type) -> Sequence[Offer]:
        """The ways to get one form of a value from another of its forms, which is the one entry of `needs`."""
