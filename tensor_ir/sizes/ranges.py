"""Ranges of sizes, and the values that a dim takes over them."""

import math
import re
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tensor_ir.dims import Dim, bounds, evaluate_dim, symbols

MAX_SIZE = 1 << 40
_MOST_POINTS = 1 << 20
_RANGE = re.compile(r"\s*([0-9]{1,18})\s*\.\.\s*([0-9]{1,18})\s*")

_ARRAY_FUNCTIONS: Mapping[str, Any] = {
    "floordiv": lambda a, b: np.where(b == 0, 0, a // np.where(b == 0, 1, b)),
    "min": np.minimum,
    "max": np.maximum,
    "broadcast": lambda a, b: np.where(a == 1, b, a),
}


class Span(NamedTuple):
    """Both ends belong to it."""

    low: int
    high: int

    @classmethod
    def parse(cls, text: str) -> "Span | None":
        match = _RANGE.fullmatch(text)
        return cls(int(match[1]), int(match[2])) if match else None

    def holds(self, size: int) -> bool:
        return self.low <= size <= self.high

    def __str__(self) -> str:
        return str(self.low) if self.low == self.high else f"{self.low}..{self.high}"


Box: TypeAlias = Mapping[str, Span]
"""A span for each symbol."""


def fixed_sizes(box: Box) -> dict[str, int]:
    return {name: low for name, (low, high) in box.items() if low == high}


def point(sizes: Mapping[str, int]) -> Box:
    return {name: Span(size, size) for name, size in sizes.items()}


def box_text(box: Mapping[str, Span | int]) -> str:
    return ", ".join(f"{name}={span}" for name, span in box.items())


@dataclass(frozen=True)
class Ladder:
    """A range of sizes, cut into spans that end at the `steps`."""

    low: int
    steps: tuple[int, ...]

    @property
    def whole(self) -> Span:
        return Span(self.low, self.steps[-1])

    @property
    def spans(self) -> list[Span]:
        return list(map(Span, (self.low, *(step + 1 for step in self.steps)), self.steps))

    def span_at(self, size: int) -> Span:
        return self.spans[bisect_left(self.steps, size)]


def span_of(dim: Dim, box: Box) -> Span:
    """Limits of a dim over the box."""
    if isinstance(dim, int):
        return Span(dim, dim)
    spans = {name: box[name] for name in symbols(dim)}
    nested = any(atom.arguments for monomial, _ in dim.terms for atom in monomial)
    # Interval arithmetic is tight for a sum of sizes. Through each strided window it gets looser, so count instead.
    if not nested or math.prod(high + 1 - low for low, high in spans.values()) > _MOST_POINTS:
        return Span(*(int(min(max(end, -MAX_SIZE), MAX_SIZE)) for end in bounds(dim, spans)))
    grid = np.meshgrid(*(np.arange(low, high + 1) for low, high in spans.values()), sparse=True)
    values: Any = evaluate_dim(dim, dict(zip(spans, grid, strict=True)).__getitem__, _ARRAY_FUNCTIONS)
    return Span(int(values.min()), int(values.max()))
