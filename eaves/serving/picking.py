"""Picking sizes within ranges at which a model can run."""

import itertools
import random
from collections.abc import Collection, Iterator, Mapping
from functools import cached_property

from tensor_ir.binding import symbols_in
from tensor_ir.dims import Dim, static, substitute, symbols
from tensor_ir.graph import Graph
from tensor_ir.sizes.conditions import Conditions, linked_sizes
from tensor_ir.sizes.ranges import Box, Span
from tensor_ir.sizes.serving import growing_dims

Sizes = dict[str, int]

_DRAWS = 300
_NEAR = 64


class SizePicker:
    """Leaders are picked freely, and followers, such as the length of a cache's mask, are computed from them."""

    def __init__(self, graph: Graph, carry: Mapping[str, str], leading: Collection[str] = ()) -> None:
        self._graph, self._leading = graph, leading
        self.symbols = sorted(symbols_in(tuple(graph.input_types.values())))
        self.growing = growing_dims(graph, carry)

    @cached_property
    def followers(self) -> dict[str, Dim]:
        return linked_sizes(self._graph, {*self.symbols} - self.growing.keys() - {*self._leading})

    @cached_property
    def leaders(self) -> list[str]:
        return [name for name in self.symbols if name not in self.followers]

    @cached_property
    def _conditions(self) -> Conditions:
        return Conditions(self._graph)

    def completed(self, leaders: Mapping[str, int]) -> Sizes:
        sizes = {name: leaders[name] for name in self.leaders}
        return sizes | {name: static([substitute(dim, sizes)])[0] for name, dim in self.followers.items()}

    def suits(self, leaders: Mapping[str, int], box: Box) -> bool:
        """A symbol that the box lacks may have any size."""
        sizes = self.completed(leaders)
        inside = all(box[name].holds(size) if name in box else size >= 0 for name, size in sizes.items())
        return inside and self._conditions.hold(sizes)

    def drawn(self, box: Box, rng: random.Random) -> Sizes | None:
        """Uniformly, as far as the model takes any size. Some take only multiples of a stride."""
        for draw in range(_DRAWS):
            unit, sizes = 1 if draw < _DRAWS // 3 else 1 << rng.randrange(7), {}
            for name in self.leaders:
                size = rng.randint(*box[name])
                sizes[name] = size - size % unit if box[name].holds(size - size % unit) and size >= unit else size
            if self.suits(sizes, box):
                return self.completed(sizes)
        return None

    def inside(self, box: Box) -> Sizes | None:
        middle, low = ({name: end(box[name]) for name in self.leaders} for end in (_middle, min))
        if self.suits(middle, box):
            return self.completed(middle)
        return self.drawn(box, random.Random(0)) or (self.completed(low) if self.suits(low, box) else None)

    def pushed(self, sizes: Sizes, name: str, edge: int, box: Box) -> Sizes:
        """With one leader as near to an edge as it can be."""
        while sizes[name] != edge:
            step = 1 if edge < sizes[name] else -1
            distance = abs(edge - sizes[name])
            offsets = sorted({*range(min(distance, _NEAR)), *(distance * part // 8 for part in range(1, 8))})
            tried = ({**sizes, name: edge + step * offset} for offset in offsets)
            if (nearer := next((each for each in tried if self.suits(each, box)), None)) is None:
                break
            sizes = self.completed(nearer)
        return sizes

    def cases(self, box: Box) -> list[Sizes]:
        """Inside the box, and at its lowest and its highest sizes."""
        # Only a cache is tried empty: ONNX Runtime aborts the process on some empty tensors, such as a GRU's batch.
        filled = {name: Span(min(max(box[name].low, 1), box[name].high), box[name].high) for name in self.leaders}
        box = {**box, **{name: span for name, span in filled.items() if name not in self.growing}}
        if (inside := self.inside(box)) is None:
            return []
        cases = [inside]
        for end in (min, max):
            sizes = inside
            # A cache comes last, and takes the room that the longest step leaves it.
            for name in sorted(self.leaders, key=self.growing.__contains__):
                sizes = self.pushed(sizes, name, end(box[name]), box)
            cases += [sizes] * (sizes not in cases)
        return cases

    def steps(self, first: Mapping[str, int], ranges: Box, lengths: Iterator[int]) -> Iterator[Sizes]:
        """A session from empty on, while it stays in the ranges. After `first`, a step adds one of the `lengths`."""
        added = {name for dim in self.growing.values() for name in symbols(dim)} - self.growing.keys()
        sizes = {**first, **dict.fromkeys(self.growing, 0)}
        for length in itertools.chain([None], lengths):
            if length is not None:
                sizes |= {name: static([substitute(dim, sizes)])[0] for name, dim in self.growing.items()}
                sizes |= {name: _clipped(length, ranges.get(name)) for name in added}
            if not self.suits(sizes, ranges):
                return
            sizes = self.completed(sizes)
            yield dict(sizes)


def _middle(span: Span) -> int:
    return (span.low + span.high) // 2


def _clipped(size: int, span: Span | None) -> int:
    return size if span is None else min(max(size, span.low), span.high)
