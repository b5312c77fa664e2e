"""E-class analyses, as in egg: one fact about a class's value, made from an e-node and merged when classes are.

Unlike egg's, a fact is made only once somebody asks, from the class's oldest e-node, since making it may read a
weight from disk. A fact that a merge improves is not passed on to the classes that read it.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from tensor_ir.fold import compact_weight
from tensor_ir.graph import Node

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Analysis(Generic[T]):
    """`Terms.fact` gives a class's fact."""

    make: Callable[[Node, Sequence[T]], T]
    """The fact about a node, from those about its operands."""
    merge: Callable[[T, T], T]
    """The fact about a value of which both hold. The older class's comes first."""
    reads_operands: Callable[[Node], bool] = lambda node: False
    """Where this is false, `make` is given no facts."""


CONSTANT = Analysis[Node | None](
    make=lambda node, _: None if compact_weight(node) is None else node,
    merge=lambda a, b: a or b,
)
"""The class as a constant or a broadcast of one, which is what `#w` matches."""

FEEDS_ROUNDING = Analysis[bool](make=lambda node, _: False, merge=operator.or_)
"""Whether the value's last bit may decide an integer or a boolean, so that only exact rules may rewrite it.

This flows from users to operands, so saturation seeds it from `feeding_roundings`, and hands it on to what a rule
builds for such a value.
"""

EAGER = (CONSTANT, FEEDS_ROUNDING)
"""These cost nothing and no merge may lose them, so they are made for every e-node."""
