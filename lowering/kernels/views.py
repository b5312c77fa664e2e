"""Where the elements of a transposed, sliced or repeated value lie in the buffer of the value that it came from."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from tensor_ir.dims import static
from tensor_ir.graph import Node
from tensor_ir.ops.movement import Broadcast, Reshape, Slice, Transpose

Run: TypeAlias = tuple[int, int]
"""A number of elements, and the distance between them."""
Axis: TypeAlias = tuple[Run, ...]
"""Runs within runs, the outermost first, as when a reshape has joined a head with its repeats. Size 1 has none."""


@dataclass(frozen=True)
class View:
    base: Node
    offset: int
    axes: tuple[Axis, ...]

    @classmethod
    def whole(cls, value: Node) -> "View":
        shape = static(value.shape)
        return cls(value, 0, tuple(joined([(dim, math.prod(shape[axis + 1 :]))]) for axis, dim in enumerate(shape)))

    def transposed(self, perm: Iterable[int]) -> "View":
        return replace(self, axes=tuple(self.axes[axis] for axis in perm))

    def stretched(self, shape: Sequence[int]) -> "View":
        axes = (axis or joined([(dim, 0)]) for axis, dim in zip(self.axes, shape, strict=True))
        return replace(self, axes=tuple(axes))

    def stride(self, axis: int) -> int:
        """Of an axis of at most one run."""
        return self.axes[axis][0][1] if self.axes[axis] else 0


def joined(runs: Iterable[Run]) -> Axis:
    """As few runs as list the same places."""
    axis: list[Run] = []
    for count, stride in runs:
        if axis and axis[-1][1] == count * stride:
            count *= axis.pop()[0]
        axis += [(count, stride)] * (count != 1)
    return tuple(axis)


def split(runs: Iterable[Run], shape: Iterable[int]) -> tuple[Axis, ...] | None:
    """The same places as axes of these sizes, unless one would end in the middle of a run's step."""
    left, axes = list(joined(runs))[::-1], []
    for dim in shape:
        axis: list[Run] = []
        while dim > 1:
            count, stride = left.pop()
            taken = min(count, dim)
            if count % taken or dim % taken:
                return None
            axis.append((taken, stride * (count // taken)))
            left += [(count // taken, stride)] * (count > taken)
            dim //= taken
        axes.append(tuple(axis))
    return tuple(axes)


def _moved(view: View, move: Node) -> View | None:
    op, shape = move.op, static(move.shape)
    if isinstance(op, Transpose):
        return view.transposed(op.perm)
    if isinstance(op, Broadcast):
        return view.stretched(shape)
    if isinstance(op, Slice):
        offset, axes = view.offset, list(view.axes)
        for axis in op.cut_axes(move.inputs[0].shape):
            if len(axes[axis]) > 1 or op.steps[axis] < 0:
                return None
            offset += static(op.starts)[axis] * view.stride(axis)
            axes[axis] = joined([(shape[axis], view.stride(axis) * op.steps[axis])])
        return View(view.base, offset, tuple(axes))
    reshaped = split(itertools.chain(*view.axes), shape)
    return None if reshaped is None else replace(view, axes=reshaped)


def view_of(value: Node) -> View:
    """Through as many of the moves before it as strides can express. The value must have an element."""
    moves = []
    while isinstance(value.op, Transpose | Broadcast | Slice | Reshape):
        moves.append(value)
        value = value.inputs[0]
    view = View.whole(value)
    for move in reversed(moves):
        view = _moved(view, move) or _moved(View.whole(move.inputs[0]), move) or View.whole(move)
    return view


def common_stack(views: Sequence[View], rank: int) -> tuple[list[int], list[list[int]]] | None:
    """Dims that cut the first `rank` axes of all the views into single runs, and each view's strides along them."""
    dims: list[int] = []
    strides: list[list[int]] = [[] for _ in views]
    for axis in range(rank):
        cuts = {cut for view in views for cut in itertools.accumulate((n for n, _ in view.axes[axis]), int.__mul__)}
        pairs = list(itertools.pairwise([1, *sorted(cuts)]))
        if any(inner % outer for outer, inner in pairs):
            return None
        sizes = [inner // outer for outer, inner in pairs]
        dims += sizes
        for own, view in zip(strides, views, strict=True):
            own += (stride for part in split(view.axes[axis], sizes) or () for _, stride in part)
    return dims, strides
