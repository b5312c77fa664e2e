"""A chain of slices, concats and transposes that only reorders whole rows is one gather, by a table of row numbers."""

from collections.abc import Sequence

from egraph.core.rule import Family, Stage
from tensor_ir import build
from tensor_ir.build import reshape, slice_axis, transpose
from tensor_ir.dims import is_static, product
from tensor_ir.fold import folded
from tensor_ir.graph import Node
from tensor_ir.ops.indexing import Gather
from tensor_ir.ops.leaves import Iota
from tensor_ir.ops.movement import Concat, Slice, Transpose
from tensor_ir.types import INT32

FAMILY = Family("slice", Stage.ALGEBRA)

_MAX_TABLE_BYTES = 1 << 22


def _row_numbers(x: Node) -> Node | None:
    if x.rank < 2 or not is_static(x.shape[:-1]) or 0 in x.shape:
        return None
    numbers = folded(Node(Iota(product(x.shape[:-1]), INT32)), _MAX_TABLE_BYTES)
    return numbers and reshape(numbers, x.shape[:-1])


def _rows(x: Node, numbers: Node) -> Node:
    return build.apply(Gather(0), reshape(x, (product(x.shape[:-1]), x.shape[-1])), numbers)


def _rolled(x: Node, axis: int) -> Node:
    return build.concat([slice_axis(x, axis, 1, 3), slice_axis(x, axis, 0, 1)], axis)


@FAMILY.rule(
    "(concat:join *parts (slice x))",
    exact=True,
    fires=lambda s: _rolled(s.x("2 4 c"), 1),
    holds_back=lambda s: _rolled(s.x("2 3 4"), 2),
)
def roll_as_gather(root: Node, join: Concat, parts: Sequence[Node], position: int, x: Node) -> Node | None:
    """concat(x[i:], x[:i]) = gather(x's rows, their numbers joined alike)"""
    numbers, last = _row_numbers(x), x.rank - 1
    cuts = [part.op for part in parts if part.inputs == (x,) and isinstance(part.op, Slice)]
    if position or numbers is None or len(cuts) < len(parts) or join.axis == last or not is_static(root.shape[:-1]):
        return None
    if any(last in cut.cut_axes(x.shape) for cut in cuts):
        return None
    pieces = [build.slice_(numbers, cut.starts[:-1], cut.sizes[:-1], cut.steps[:-1]) for cut in cuts]
    return _rows(x, build.concat(pieces, join.axis))


def _looked_up(x: Node) -> Node:
    return _rows(x, build.constant([[5, 0, -2], [1, 1, 3]], INT32))


def _takes_rows(lookup: Gather, table: Node) -> bool:
    return (lookup.axis, table.rank) == (0, 2)


@FAMILY.rule(
    "(transpose:move (gather:lookup table #numbers))",
    "(reshape (gather:lookup table #numbers))",
    exact=True,
    fires=lambda s: s.reshape(transpose(_looked_up(s.x("6 c")), (1, 0, 2)), "6 c"),
    holds_back=lambda s: transpose(_looked_up(s.x("6 3")), (0, 2, 1)),
)
def move_row_numbers(
    root: Node, lookup: Gather, table: Node, numbers: Node, move: Transpose | None = None
) -> Node | None:
    """move(gather(x, numbers)) = gather(x, move(numbers)), where rows stay whole"""
    if not _takes_rows(lookup, table) or root.shape[-1:] != table.shape[-1:] or not is_static(root.shape[:-1]):
        return None
    if move is None:
        return _rows(table, reshape(numbers, root.shape[:-1])) if table.shape[-1] != 0 else None
    return _rows(table, transpose(numbers, move.perm[:-1])) if move.perm[-1] == numbers.rank else None


@FAMILY.rule(
    "(gather:lookup table@(reshape (transpose:move x)) #numbers)",
    exact=True,
    fires=lambda s: _looked_up(transpose(s.x("2 3 c"), (1, 0, 2))),
    holds_back=lambda s: _looked_up(transpose(s.x("2 3 3"), (0, 2, 1))),
)
def gather_above_transpose(lookup: Gather, table: Node, move: Transpose, x: Node, numbers: Node) -> Node | None:
    """gather(transpose(x), numbers) = gather(x, other numbers), where rows stay whole"""
    before = _row_numbers(x)
    if before is None or not _takes_rows(lookup, table) or (move.perm[-1], x.shape[-1]) != (x.rank - 1, table.shape[1]):
        return None
    return _rows(x, build.apply(lookup, reshape(transpose(before, move.perm[:-1]), table.shape[:1]), numbers))


@FAMILY.rule(
    "(gather:lookup (gather:first table #earlier) #numbers)",
    exact=True,
    fires=lambda s: _looked_up(_rows(s.x("4 c"), build.constant([3, 2, 1, 0, 0, 2], INT32))),
    holds_back=lambda s: _looked_up(build.apply(Gather(1), s.x("6 3"), build.constant([2, 0], INT32))),
)
def compose_gathers(lookup: Gather, first: Gather, table: Node, earlier: Node, numbers: Node) -> Node | None:
    """gather(gather(x, i), j) = gather(x, gather(i, j))"""
    if first.axis != lookup.axis or earlier.rank != 1 or earlier.shape == (0,):
        return None
    return build.apply(first, table, build.apply(Gather(0), earlier, numbers))
