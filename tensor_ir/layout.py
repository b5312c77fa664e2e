"""Layouts such as NHWC, NCHW4c and OIHW4i4o, and the change from one to another.

A capital is an axis. A number with a small letter is a block split off that axis: in NCHW4c, channel
`4 * C + c` lies at [N, C, H, W, c]. Of several blocks of one axis, the last varies fastest.
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from tensor_ir import build
from tensor_ir.dims import Dim, Shape, exact_quotient
from tensor_ir.errors import InvalidOptionError
from tensor_ir.graph import Node
from tensor_ir.types import MAX_RANK

_AXIS = re.compile(r"([A-Z])|([1-9][0-9]{0,8})([a-z])")


class LayoutError(InvalidOptionError):
    """A layout is misspelled, or does not fit a shape."""


@dataclass(frozen=True)
class Layout:
    axes: tuple[tuple[str, int | None], ...]
    """For each axis of the tensor, its capital, and its size if it is a block."""

    @staticmethod
    def parse(text: str) -> Layout:
        if not text or _AXIS.sub("", text):
            raise LayoutError(
                f"{text!r} is not a layout: write a capital for each axis and, for a block, "
                "its size and the axis's small letter, as in NHWC or NCHW4c"
            )
        found = _AXIS.findall(text)
        layout = Layout(tuple((whole or small.upper(), int(size) if size else None) for whole, size, small in found))
        if len(layout.axes) > MAX_RANK:
            raise LayoutError(f"a layout has at most {MAX_RANK} axes, not {len(layout.axes)}")
        for letter, _ in layout.axes:
            if (count := layout.letters.count(letter)) != 1:
                raise LayoutError(f"{text} must have the axis {letter} once, not {count} times")
        return layout

    @property
    def letters(self) -> list[str]:
        return [letter for letter, block in self.axes if block is None]

    def blocks(self, letter: str) -> list[int]:
        return [block for each, block in self.axes if each == letter and block is not None]

    def positions(self, letter: str) -> list[int]:
        """Where an axis lies, and then its blocks."""
        blocks = [place for place, (each, block) in enumerate(self.axes) if each == letter and block is not None]
        return [self.axes.index((letter, None)), *blocks]

    def __str__(self) -> str:
        return "".join(letter if block is None else f"{block}{letter.lower()}" for letter, block in self.axes)


@dataclass(frozen=True)
class LayoutChange:
    source: Layout
    target: Layout

    @staticmethod
    def parse(text: str) -> LayoutChange:
        sides = text.split("->")
        if len(sides) != 2:
            raise LayoutError(f"{text!r} is not a change of layout: write two layouts and an arrow, as in NCHW->NHWC")
        source, target = (Layout.parse(side.strip()) for side in sides)
        if lone := sorted(set(source.letters) ^ set(target.letters)):
            raise LayoutError(f"{source} and {target} must have the same axes, but only one has {', '.join(lone)}")
        return LayoutChange(source, target)

    @property
    def inverse(self) -> LayoutChange:
        return LayoutChange(self.target, self.source)

    def shape(self, shape: Sequence[Dim]) -> Shape:
        """The shape that a tensor takes. A block must be known to divide its axis."""
        self._require_fit(shape)
        return tuple(self._outer(letter, shape) if block is None else block for letter, block in self.target.axes)

    def _require_fit(self, shape: Sequence[Dim]) -> None:
        axes, shown = self.source.axes, f"[{','.join(map(str, shape))}]"
        if len(shape) != len(axes):
            raise LayoutError(f"{self.source} has {len(axes)} axes, but the shape {shown} has {len(shape)}")
        for place, ((_, block), dim) in enumerate(zip(axes, shape, strict=True)):
            if block is not None and dim != block:
                raise LayoutError(f"{self.source} has a block of {block} on axis {place}, but {shown} has {dim} there")

    def _outer(self, letter: str, shape: Sequence[Dim]) -> Dim:
        size = shape[self.source.positions(letter)[0]] * math.prod(self.source.blocks(letter))
        block = math.prod(self.target.blocks(letter))
        outer = exact_quotient(size, block)
        if outer is not None:
            return outer
        if isinstance(size, int):
            raise LayoutError(
                f"axis {letter} has size {size}, which the block of {block} in {self.target} does not divide: "
                "choose a block that does"
            )
        raise LayoutError(
            f"axis {letter} has the dynamic size {size}, which the block of {block} in {self.target} may not divide: "
            "fix that size with input_shapes"
        )

    def __str__(self) -> str:
        return f"{self.source}->{self.target}"


def layout_transform(x: Node, change: str | LayoutChange) -> Node:
    """x in another layout, as in `layout_transform(x, "NCHW->NCHW4c")`.

    It is built from transposes and a reshape, so that every rule for those applies to it.
    """
    change = LayoutChange.parse(change) if isinstance(change, str) else change
    source, target, shape = change.source, change.target, change.shape(x.shape)
    # Axes are regrouped in the order of the side without blocks, which then needs no transpose.
    order = (target if len(target.axes) == len(target.letters) else source).letters
    gather, spread = ([place for letter in order for place in side.positions(letter)] for side in (source, target))
    scatter = [spread.index(place) for place in range(len(spread))]
    if all(source.blocks(letter) == target.blocks(letter) for letter in order):
        return build.transpose(x, (gather[place] for place in scatter))
    return build.transpose(build.reshape(build.transpose(x, gather), (shape[place] for place in spread)), scatter)
