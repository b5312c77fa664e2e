"""Slices compose, and climb toward the inputs so that what they drop is never computed."""

from collections.abc import Mapping, Sequence

from egraph.facts import Facts
from egraph.rule import Family, Stage
from egraph.rules.shapes import is_plain_broadcast, kept_axes
from tensor_ir import build
from tensor_ir.build import slice_, slice_axis
from tensor_ir.dims import Dim, at_most
from tensor_ir.graph import Node
from tensor_ir.ops.base import Op
from tensor_ir.ops.composite import OverAxes, Softmax
from tensor_ir.ops.dot import Dot
from tensor_ir.ops.movement import Concat, Slice
from tensor_ir.ops.reduction import Reduce

FAMILY = Family("slice", Stage.ALGEBRA)


def _cut(x: Node, cut: Slice, axes: Mapping[int, int]) -> Node:
    """Slice x on each axis that `axes` maps an axis of the slice to."""
    starts: list[Dim] = [0] * x.rank
    sizes, steps = list(x.shape), [1] * x.rank
    for source, axis in axes.items():
        starts[axis], sizes[axis], steps[axis] = cut.starts[source], cut.sizes[source], cut.steps[source]
    return slice_(x, starts, sizes, steps)


@FAMILY.rule(
    "(slice:outer (slice:inner x))",
    exact=True,
    fires=lambda s: slice_axis(slice_axis(s.x("a 9"), 1, 1, 4, 2), 1, 3, 2, -2),
    stage=Stage.BOTH,
)
def compose_slices(outer: Slice, inner: Slice, x: Node) -> Node:
    """x[a::m][b::n] = x[a + b * m :: m * n]"""
    starts = (a + b * step for a, b, step in zip(inner.starts, outer.starts, inner.steps, strict=True))
    return slice_(x, starts, outer.sizes, (m * n for m, n in zip(inner.steps, outer.steps, strict=True)))


@FAMILY.rule(
    "(slice:cut (concat:join *parts))",
    exact=True,
    fires=lambda s: slice_axis(build.concat([s.x("a 2"), s.x("a 5")], 1), 1, 5, 2, -3),
    holds_back=lambda s: slice_axis(build.concat([s.x("a 2"), s.x("a 5")], 1), 1, 1, 2),
)
def slice_one_part(cut: Slice, join: Concat, parts: Sequence[Node]) -> Node | None:
    """concat(a, b)[i:j] = b[i - len(a) : j - len(a)], where the slice lies within b"""
    starts, axis = list(cut.starts), join.axis
    for part in parts:
        ends = starts[axis], starts[axis] + (cut.sizes[axis] - 1) * cut.steps[axis]
        if all(at_most(0, end) and at_most(end + 1, part.shape[axis]) for end in ends):
            return slice_(part, starts, cut.sizes, cut.steps)
        starts[axis] -= part.shape[axis]
    return None


@FAMILY.rule(
    "(concat:join *parts (slice:cut x))",
    exact=True,
    fires=lambda s: build.concat([slice_axis(x := s.x("a 7"), 1, 1, 2), slice_axis(x, 1, 3, 4)], 1),
    holds_back=lambda s: build.concat([slice_axis(x := s.x("a 7"), 1, 3, 4), slice_axis(x, 1, 1, 2)], 1),
)
def rejoin_slices(root: Node, join: Concat, parts: Sequence[Node], position: int, cut: Slice, x: Node) -> Node | None:
    """concat(x[i:j], x[j:k]) = x[i:k]"""
    starts = list(cut.starts)
    for part in parts:
        if position or part.inputs != (x,) or part.op != Slice(tuple(starts), part.shape, cut.steps):
            return None
        starts[join.axis] += part.shape[join.axis] * cut.steps[join.axis]
    return slice_(x, cut.starts, root.shape, cut.steps)


@FAMILY.rule(
    "(slice:cut whole@(broadcast x))",
    exact=True,
    fires=lambda s: slice_(s.broadcast(s.x("1 5"), "4 5"), (1, 1), (2, 2), (1, 2)),
)
def slice_above_broadcast(cut: Slice, whole: Node, x: Node) -> Node | None:
    """broadcast(x)[s] = broadcast(x[s])"""
    if not is_plain_broadcast(x.shape, whole.shape):
        return None
    return build.broadcast(_cut(x, cut, {axis: axis for axis, dim in enumerate(x.shape) if dim != 1}), cut.sizes)


@FAMILY.rule(
    "(slice:cut whole@(elementwise|softmax|layer_norm|rms_norm|reduce:op *operands))",
    exact=True,
    fires=lambda s: slice_axis(build.apply(Softmax((1,)), build.sub(s.x("4 b"), s.x("4 b"))), 0, 1, 2),
    holds_back=lambda s: slice_axis(build.apply(Softmax((1,)), s.x("a 4")), 1, 1, 2),
)
def hoist_slice(cut: Slice, whole: Node, op: Op, operands: Sequence[Node], facts: Facts) -> Node | None:
    """f(x, y)[s] = f(x[s], y[s]), where f does not mix the elements along the axes that are cut"""
    axes = cut.cut_axes(whole.shape)
    if whole not in facts.partly_used or (isinstance(op, OverAxes | Reduce) and set(axes) & set(op.axes)):
        return None
    return build.apply(op, *(_cut(operand, cut, {axis: axis for axis in axes}) for operand in operands))


@FAMILY.rule(
    "(slice:cut whole@(reshape x))",
    exact=True,
    fires=lambda s: slice_axis(s.reshape(s.x("2 3 5"), "6 1 5"), 2, 1, 2),
    holds_back=lambda s: slice_axis(s.reshape(s.x("2 3 5"), "6 5"), 0, 1, 2),
)
def slice_above_reshape(cut: Slice, whole: Node, x: Node, facts: Facts) -> Node | None:
    """reshape(x)[s] = reshape(x[s]), where the reshape leaves whole the axes that are cut"""
    axes, kept = cut.cut_axes(whole.shape), kept_axes(whole.shape, x.shape)
    if whole not in facts.partly_used or not all(axis in kept for axis in axes):
        return None
    return build.reshape(_cut(x, cut, {axis: kept[axis] for axis in axes}), cut.sizes)


@FAMILY.rule(
    "(slice:cut whole@(dot:op a b))",
    exact=False,
    fires=lambda s: slice_(s.dot("bik,bjk->bij", s.x("3 4 k"), s.x("3 5 k")), (1, 0, 4), (2, 1, 2), (1, 1, -2)),
)
def slice_above_dot(cut: Slice, whole: Node, op: Dot, a: Node, b: Node, facts: Facts) -> Node | None:
    """dot(a, b)[rows, columns] = dot(a[rows], b[columns])"""
    if whole not in facts.partly_used:
        return None
    axes = cut.cut_axes(whole.shape)
    sides = ((a, op.left), (b, op.right))
    return build.apply(op, *(_cut(x, cut, {i: labels.index(i) for i in axes if i in labels}) for x, labels in sides))
