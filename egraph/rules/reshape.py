"""Reshapes and broadcasts fold, trade places with transposes and elementwise ops, and vanish into matmuls.

They move in one direction, toward the outputs, and only where no new reshape is left behind: moved freely,
every shape would spread over the whole residual stream.
"""

from collections.abc import Sequence
from dataclasses import replace

from egraph.core.facts import Facts
from egraph.core.rule import Family, Stage
from egraph.rules.shapes import is_plain_broadcast, is_run, kept_axes, reshape_groups, reshaped_broadcast, wide_axes
from tensor_ir import build
from tensor_ir.build import broadcast, reshape, transpose
from tensor_ir.dims import Shape
from tensor_ir.fold import compact_weight
from tensor_ir.graph import Node
from tensor_ir.ops.base import permute
from tensor_ir.ops.composite import OverAxes, Softmax
from tensor_ir.ops.elementwise import Elementwise
from tensor_ir.ops.movement import Broadcast, Transpose, moves_only_units

FAMILY = Family("reshape")


@FAMILY.rule(
    "(reshape (reshape x))", exact=True, fires=lambda s: s.reshape(s.reshape(s.x("a b c"), "a*b c 1"), "a b*c")
)
def fold_reshapes(root: Node, x: Node) -> Node:
    """reshape(reshape(x)) = reshape(x), which is x where the shape comes back"""
    return reshape(x, root.shape)


@FAMILY.rule(
    "(transpose:move x)",
    exact=True,
    fires=lambda s: transpose(s.x("a 1 b"), (1, 0, 2)),
    holds_back=lambda s: transpose(s.x("2 1 2"), (2, 1, 0)),
)
def unit_transpose_as_reshape(root: Node, move: Transpose, x: Node) -> Node | None:
    """transpose(x) = reshape(x), where only axes of size 1 move"""
    return reshape(x, root.shape) if moves_only_units(move.perm, x.shape) else None


def _fill_units(order: Sequence[int], shape: Shape) -> list[int]:
    """A permutation that puts the wide axes in this order, and leaves the axes of size 1 where they are."""
    wide = iter(order)
    return [axis if dim == 1 else next(wide) for axis, dim in enumerate(shape)]


@FAMILY.rule(
    "(transpose:move middle@(reshape x))",
    exact=True,
    fires=lambda s: transpose(s.reshape(s.x("a 3 4*5"), "1 a*3 4 5"), (0, 2, 3, 1)),
    holds_back=lambda s: transpose(s.reshape(s.x("2 3*4"), "2 3 4"), (1, 0, 2)),
    stage=Stage.SCHEDULE,
)
def reshape_below_transpose(root: Node, move: Transpose, middle: Node, x: Node) -> Node | None:
    """transpose(reshape(x)) = reshape(transpose(x)), where the axes that the reshape split move together"""
    groups = reshape_groups(x.shape, middle.shape)
    place = {axis: index for index, axis in enumerate(axis for axis in move.perm if middle.shape[axis] != 1)}
    if groups is None or not all(is_run([place[axis] for axis in new]) for _, new in groups):
        return None
    order = [axis for old, _ in sorted(groups, key=lambda group: place[group[1][0]]) for axis in old]
    return reshape(transpose(x, _fill_units(order, x.shape)), root.shape)


@FAMILY.rule(
    "(reshape middle@(transpose:move x))",
    exact=True,
    fires=lambda s: s.reshape(transpose(s.x("a 3 4*5"), (2, 0, 1)), "4 5 1 a*3"),
    holds_back=lambda s: s.reshape(transpose(s.x("2 3 4"), (1, 0, 2)), "3 2*4"),
    stage=Stage.SCHEDULE,
)
def reshape_above_transpose(root: Node, move: Transpose, middle: Node, x: Node) -> Node | None:
    """reshape(transpose(x)) = transpose(reshape(x)), where the axes that the reshape joins were neighbours in x"""
    groups = reshape_groups(middle.shape, root.shape)
    place = {axis: index for index, axis in enumerate(wide_axes(x.shape))}
    if groups is None or not all(is_run([place[move.perm[axis]] for axis in old]) for old, _ in groups):
        return None
    order = [axis for _, new in sorted(groups, key=lambda group: move.perm[group[0][0]]) for axis in new]
    before = _fill_units(order, root.shape)
    return transpose(reshape(x, permute(root.shape, before)), map(before.index, range(root.rank)))


def _reshaped_for_free(operand: Node, shape: Shape) -> Node | None:
    if isinstance(operand.op, Broadcast):
        return reshaped_broadcast(operand.inputs[0], operand.shape, shape)
    return reshape(operand, shape) if compact_weight(operand) is not None else None


@FAMILY.rule(
    "(elementwise:op *operands (reshape x))",
    exact=True,
    fires=lambda s: build.sub(s.reshape(s.x("a b 4"), "a*b 2 2"), s.w("2 2")),
    holds_back=lambda s: build.sub(s.reshape(s.x("2 3"), "3 2"), s.x("3 2")),
)
def sink_reshape(root: Node, op: Elementwise, operands: Sequence[Node], position: int, x: Node) -> Node | None:
    """f(reshape(x), c) = reshape(f(x, reshape(c))), where c is a constant or a broadcast"""
    moved = [x if each is operands[position] else _reshaped_for_free(each, x.shape) for each in operands]
    ready = [each for each in moved if each is not None]
    return reshape(build.apply(op, *ready), root.shape) if len(ready) == len(operands) else None


@FAMILY.rule(
    "(elementwise:op (reshape x) (reshape y))",
    exact=True,
    fires=lambda s: build.sub(s.reshape(s.x("a b"), "a*b"), s.reshape(s.x("a b"), "a*b")),
    holds_back=lambda s: build.sub(s.reshape(s.x("2 3"), "6"), s.reshape(s.x("3 2"), "6")),
)
def sink_reshape_pair(root: Node, op: Elementwise, x: Node, y: Node) -> Node | None:
    """f(reshape(x), reshape(y)) = reshape(f(x, y)), where x and y have one shape"""
    return reshape(build.apply(op, x, y), root.shape) if x.shape == y.shape else None


@FAMILY.rule(
    "(reshape middle@(elementwise:op *operands (reshape x)))",
    exact=True,
    fires=lambda s: s.reshape(build.sub(s.x("a*b"), s.reshape(s.x("a b"), "a*b")), "a b"),
    holds_back=lambda s: s.reshape(build.sub(s.x("6"), s.reshape(s.x("2 3"), "6")), "3 2"),
    stage=Stage.SCHEDULE,
)
def hoist_reshape(
    root: Node, middle: Node, op: Elementwise, operands: Sequence[Node], position: int, x: Node, facts: Facts
) -> Node | None:
    """reshape(f(reshape(x), y)) = f(x, reshape(y)), where the outer reshape undoes the inner one"""
    if x.shape != root.shape or len(facts.users[middle]) != 1:
        return None
    return build.apply(op, *(x if each is operands[position] else reshape(each, x.shape) for each in operands))


@FAMILY.rule(
    "(softmax|layer_norm|rms_norm:op (reshape x))",
    exact=True,
    fires=lambda s: build.apply(Softmax((1,)), s.reshape(s.x("a b 5"), "a*b 5")),
    holds_back=lambda s: build.apply(Softmax((1,)), s.reshape(s.x("2 3"), "3 2")),
)
def sink_reshape_through_norm(root: Node, op: OverAxes, x: Node) -> Node | None:
    """norm(reshape(x)) = reshape(norm(x)), where the reshape leaves the norm's axes whole"""
    kept = kept_axes(root.shape, x.shape)
    if not all(axis in kept for axis in op.axes):
        return None
    return reshape(build.apply(replace(op, axes=tuple(kept[axis] for axis in op.axes)), x), root.shape)


@FAMILY.rule(
    "(reshape middle@(broadcast x))",
    exact=True,
    fires=lambda s: s.reshape(s.broadcast(s.x("c 1 1 6"), "c 4 5 6"), "c 4*5 2 3"),
    holds_back=lambda s: s.reshape(s.broadcast(s.x("2 1"), "2 3"), "6"),
)
def reshape_above_broadcast(root: Node, middle: Node, x: Node) -> Node | None:
    """reshape(broadcast(x)) = broadcast(reshape(x)), where stretched axes do not mix with the others"""
    return reshaped_broadcast(x, middle.shape, root.shape)


@FAMILY.rule(
    "(broadcast (broadcast x))", exact=True, fires=lambda s: s.broadcast(s.broadcast(s.x("1 1 c"), "2 1 c"), "2 3 c")
)
def fold_broadcasts(root: Node, x: Node) -> Node:
    """broadcast(broadcast(x)) = broadcast(x)"""
    return broadcast(x, root.shape)


@FAMILY.rule(
    "(elementwise:op *operands (broadcast x))",
    exact=True,
    fires=lambda s: build.sub(s.broadcast(s.x("1 1 c"), "2 3 c"), s.broadcast(s.x("2 1 1"), "2 3 c")),
    holds_back=lambda s: build.sub(s.broadcast(s.x("1 3"), "2 3"), s.x("2 3")),
)
def sink_broadcast(root: Node, op: Elementwise, operands: Sequence[Node]) -> Node | None:
    """f(broadcast(x), broadcast(y)) = broadcast(f(x, y)), so that each element is computed once"""
    sources = [each.inputs[0] for each in operands if isinstance(each.op, Broadcast)]
    if len(sources) < len(operands) or not all(is_plain_broadcast(each.shape, root.shape) for each in sources):
        return None
    shape = build.broadcast_shapes(*(each.shape for each in sources))
    if shape == root.shape:
        return None
    return broadcast(build.apply(op, *(broadcast(each, shape) for each in sources)), root.shape)
