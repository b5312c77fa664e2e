"""Leaving a blocked layout is a transpose, and then a reshape that joins each axis with its blocks.

Here the reshape sinks through each op that means the same on whole blocks, until it cancels against the reshape that
splits them again. The next stage can then cancel the transposes. Where no such reshape follows, nothing is gained.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeAlias

from egraph.core.facts import Facts
from egraph.core.rule import Family, Stage
from egraph.core.sketch import Sketch
from tensor_ir import build
from tensor_ir.build import reshape, slice_axis
from tensor_ir.dims import Dim, Shape, exact_quotient, product
from tensor_ir.graph import Node
from tensor_ir.layout import layout_transform
from tensor_ir.ops.movement import Concat, Pad, Slice
from tensor_ir.ops.reduction import Reduce
from tensor_ir.ops.window import Pool, Sweep

FAMILY = Family("blocks", Stage.ALGEBRA)

_Span: TypeAlias = tuple[Dim, Dim, int]
"""The start, size and step of a slice on one axis."""


def _plain(s: Sketch, shape: str = "a 3 5 4") -> Node:
    return layout_transform(s.x(shape), "NCW4c->NCW")


def _blocked(x: Node) -> Node:
    return layout_transform(x, "NCW->NCW4c")


def _runs(x: Node, whole: Node, root: Node, facts: Facts) -> list[range] | None:
    """For each axis of `whole`, the axes of x that it joins. None unless it only joins, and `root` is split later."""
    split, joined = x.shape, whole.shape
    if x.rank <= whole.rank or x.rank not in facts.split_later.get(root, ()) or 0 in split:
        return None
    runs, start = [], 0
    for dim in joined:
        stop = next((stop for stop in range(start + 1, len(split) + 1) if product(split[start:stop]) == dim), None)
        if stop is None:
            return None
        runs.append(range(start, stop))
        start = stop
    return runs if start == len(split) else None


def _in_blocks(amount: Dim, shape: Shape, run: range) -> Dim | None:
    """A length along a joined axis, counted along the first of its run."""
    block = product(shape[axis] for axis in run[1:])
    return exact_quotient(amount, block) if isinstance(block, int) else None


def _split_span(span: _Span, block: Dim) -> tuple[_Span, _Span] | None:
    """The blocks that a slice visits, and what it takes of each, if that is the same of each."""
    start, size, step = span
    if not (isinstance(start, int) and isinstance(size, int) and isinstance(block, int) and size):
        return None
    first, offset = divmod(start, block)
    if 0 <= offset + (size - 1) * step < block:
        return (first, 1, 1), (offset, size, step)
    if step % block == 0:
        return (first, size, step // block), (offset, 1, 1)
    each, uneven = divmod(block, abs(step))
    if uneven or size % each or 0 <= offset - step < block:
        return None
    return (first, size // each, 1 if step > 0 else -1), (offset, each, step)


@FAMILY.rule(
    "(slice:cut whole@(reshape x))",
    exact=True,
    fires=lambda s: _blocked(slice_axis(slice_axis(_plain(s), 1, 10, 4, -2), 2, 1, 2, 3)),
    holds_back=lambda s: _blocked(slice_axis(_plain(s), 1, 2, 4)),
)
def slice_blocks(root: Node, cut: Slice, whole: Node, x: Node, facts: Facts) -> Node | None:
    """join(x)[s] = join(x[blocks, within]), where the slice takes the same elements of each block that it visits"""
    if (runs := _runs(x, whole, root, facts)) is None:
        return None
    spans: list[_Span] = [(0, dim, 1) for dim in x.shape]
    for axis in cut.cut_axes(whole.shape):
        outer = cut.starts[axis], cut.sizes[axis], cut.steps[axis]
        for inner in reversed(runs[axis][1:]):
            if (halves := _split_span(outer, x.shape[inner])) is None:
                return None
            outer, spans[inner] = halves
        spans[runs[axis][0]] = outer
    return reshape(build.slice_(x, *zip(*spans, strict=True)), root.shape)


@FAMILY.rule(
    "(pad:op whole@(reshape x) fill)",
    exact=True,
    fires=lambda s: _blocked(build.pad(_plain(s), (1, 4, 2), (0, 8, 3), 7)),
    holds_back=lambda s: _blocked(build.pad(_plain(s), (0, 2, 0), (0, 2, 0))),
)
def pad_blocks(root: Node, op: Pad, whole: Node, x: Node, fill: Node, facts: Facts) -> Node | None:
    """pad(join(x)) = join(pad(x)), where each side gains whole blocks"""
    if (runs := _runs(x, whole, root, facts)) is None:
        return None
    low: list[Dim] = [0] * x.rank
    high = list(low)
    for side, amounts in ((low, op.low), (high, op.high)):
        for run, amount in zip(runs, amounts, strict=True):
            if (blocks := _in_blocks(amount, x.shape, run)) is None:
                return None
            side[run[0]] = blocks
    return reshape(build.pad(x, low, high, fill), root.shape)


@FAMILY.rule(
    "(concat:join *parts (reshape x))",
    exact=True,
    fires=lambda s: _blocked(build.concat([s.x("a 8 5"), _plain(s), _plain(s, "a 1 5 4")], 1)),
    holds_back=lambda s: _blocked(build.concat([s.x("a 2 5"), _plain(s), s.x("a 2 5")], 1)),
)
def concat_blocks(root: Node, join: Concat, parts: Sequence[Node], position: int, x: Node, facts: Facts) -> Node | None:
    """concat(join(x), y) = join(concat(x, split(y))), where every part is made of whole blocks"""
    if (runs := _runs(x, parts[position], root, facts)) is None:
        return None
    run, split = runs[join.axis], []
    for part in parts:
        if (blocks := _in_blocks(part.shape[join.axis], x.shape, run)) is None:
            return None
        split.append(
            x if part is parts[position] else reshape(part, (*x.shape[: run[0]], blocks, *x.shape[run[0] + 1 :]))
        )
    return reshape(build.concat(split, run[0]), root.shape)


@FAMILY.rule(
    "(reduce:op whole@(reshape x))",
    exact=False,
    fires=lambda s: _blocked(build.add(build.reduce("mean", x := _plain(s), [1]), build.reduce("max", x, [2]))),
    holds_back=lambda s: build.reduce("sum", _plain(s), [1]),
)
def reduce_blocks(root: Node, op: Reduce, whole: Node, x: Node, facts: Facts) -> Node | None:
    """reduce(join(x), axes) = join(reduce(x, those axes and their blocks))"""
    if (runs := _runs(x, whole, root, facts)) is None:
        return None
    return reshape(build.reduce(op.reducer, x, (inner for axis in op.axes for inner in runs[axis])), root.shape)


@FAMILY.rule(
    "(pool:op whole@(reshape x))",
    exact=False,
    fires=lambda s: _blocked(build.apply(Pool("max", (Sweep(), Sweep(), Sweep(3, 2, 1))), _plain(s))),
    holds_back=lambda s: _blocked(build.apply(Pool("max", (Sweep(), Sweep(5), Sweep())), _plain(s))),
)
def pool_blocks(root: Node, op: Pool, whole: Node, x: Node, facts: Facts) -> Node | None:
    """pool(join(x)) = join(pool(x)), where no window moves along a joined axis"""
    if (runs := _runs(x, whole, root, facts)) is None:
        return None
    if any(len(run) > 1 and sweep != Sweep() for run, sweep in zip(runs, op.sweeps, strict=True)):
        return None
    sweeps = tuple(sweep for run, sweep in zip(runs, op.sweeps, strict=True) for _ in run)
    return reshape(build.apply(replace(op, sweeps=sweeps), x), root.shape)
