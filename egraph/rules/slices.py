"""Slices compose. They and gathers climb toward the inputs so that what they drop is never computed."""

from collections.abc import Mapping, Sequence

from egraph.core.facts import Facts
from egraph.core.rule import Family, Stage
from egraph.core.sketch import Sketch
from egraph.rules.shapes import is_plain_broadcast, kept_axes
from tensor_ir import build
from tensor_ir.build import slice_, slice_axis
from tensor_ir.dims import Dim, at_most, product
from tensor_ir.graph import Node
from tensor_ir.ops.base import Op
from tensor_ir.ops.composite import OverAxes, Softmax
from tensor_ir.ops.dot import Dot
from tensor_ir.ops.indexing import Gather
from tensor_ir.ops.movement import Concat, Slice
from tensor_ir.ops.reduction import Reduce
from tensor_ir.types import INT32

FAMILY = Family("slice", Stage.ALGEBRA)


def _cut_axes(cut: Slice | Gather, whole: Node, indices: Node | None) -> Sequence[int]:
    """There are none for a gather that changes the rank, which `gather-by-list` rewrites."""
    if isinstance(cut, Slice):
        return cut.cut_axes(whole.shape)
    return [cut.axis] if indices and indices.rank == 1 else []


def _cut(x: Node, cut: Slice | Gather, axes: Mapping[int, int], indices: Node | None) -> Node:
    """Cut x on each axis that `axes` maps an axis of the cut to."""
    if isinstance(cut, Gather):
        return build.apply(Gather(axes[cut.axis]), x, indices) if indices and cut.axis in axes else x
    starts: list[Dim] = [0] * x.rank
    sizes, steps = list(x.shape), [1] * x.rank
    for source, axis in axes.items():
        starts[axis], sizes[axis], steps[axis] = cut.starts[source], cut.sizes[source], cut.steps[source]
    return slice_(x, starts, sizes, steps)


def _cuts_of(term: str) -> tuple[str, str]:
    return f"(slice:cut whole@{term})", f"(gather:cut whole@{term} indices)"


def _cut_twice(s: Sketch, x: Node, axis: int) -> Node:
    """An example for both patterns of a rule."""
    again = Node(x.op, [s.x(" ".join(map(str, each.shape))) for each in x.inputs])
    picked = build.apply(Gather(axis), again, build.constant([2, -1], INT32))
    return build.concat([slice_axis(x, axis, 1, 2), picked], axis)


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
    "(gather:lookup x indices)",
    exact=True,
    fires=lambda s: build.apply(Gather(1), build.call("neg", s.x("a 9 c")), s.x("2 2", INT32)),
    holds_back=lambda s: build.apply(Gather(1), build.call("neg", s.x("a 3 c")), s.x("2 2", INT32)),
)
def gather_by_list(root: Node, lookup: Gather, x: Node, indices: Node, facts: Facts) -> Node | None:
    """gather(x, indices) = reshape(gather(x, the indices in one list)), which can climb"""
    if indices.rank == 1 or not x.inputs or x not in facts.partly_used:
        return None
    return build.reshape(build.apply(lookup, x, build.reshape(indices, [product(indices.shape)])), root.shape)


@FAMILY.rule(
    *_cuts_of("(broadcast x)"),
    exact=True,
    fires=lambda s: _cut_twice(s, s.broadcast(s.x("1 5 c"), "4 5 c"), 1),
    holds_back=lambda s: build.apply(Gather(1), s.broadcast(s.x("1 5"), "4 5"), s.x("2 2", INT32)),
)
def slice_above_broadcast(
    root: Node, cut: Slice | Gather, whole: Node, x: Node, indices: Node | None = None
) -> Node | None:
    """broadcast(x)[s] = broadcast(x[s])"""
    if not is_plain_broadcast(x.shape, whole.shape) or not _cut_axes(cut, whole, indices):
        return None
    kept = {axis: axis for axis, dim in enumerate(x.shape) if dim != 1}
    return build.broadcast(_cut(x, cut, kept, indices), root.shape)


@FAMILY.rule(
    *_cuts_of("(elementwise|softmax|layer_norm|rms_norm|reduce:op *operands)"),
    exact=True,
    fires=lambda s: _cut_twice(s, build.apply(Softmax((1,)), s.x("4 a")), 0),
    holds_back=lambda s: _cut_twice(s, build.apply(Softmax((1,)), s.x("3 4")), 1),
)
def hoist_slice(
    cut: Slice | Gather, whole: Node, op: Op, operands: Sequence[Node], facts: Facts, indices: Node | None = None
) -> Node | None:
    """f(x, y)[s] = f(x[s], y[s]), where f does not mix the elements along the axes that are cut"""
    axes = _cut_axes(cut, whole, indices)
    if not axes or whole not in facts.partly_used or (isinstance(op, OverAxes | Reduce) and set(axes) & set(op.axes)):
        return None
    return build.apply(op, *(_cut(operand, cut, {axis: axis for axis in axes}, indices) for operand in operands))


@FAMILY.rule(
    *_cuts_of("(reshape x)"),
    exact=True,
    fires=lambda s: _cut_twice(s, s.reshape(s.x("a 3 5"), "3*a 1 5"), 2),
    holds_back=lambda s: _cut_twice(s, s.reshape(s.x("2 3 5"), "6 5"), 0),
)
def slice_above_reshape(
    root: Node, cut: Slice | Gather, whole: Node, x: Node, facts: Facts, indices: Node | None = None
) -> Node | None:
    """reshape(x)[s] = reshape(x[s]), where the reshape leaves whole the axes that are cut"""
    axes, kept = _cut_axes(cut, whole, indices), kept_axes(whole.shape, x.shape)
    if not axes or whole not in facts.partly_used or not all(axis in kept for axis in axes):
        return None
    return build.reshape(_cut(x, cut, {axis: kept[axis] for axis in axes}, indices), root.shape)


def _cut_matmul(s: Sketch) -> Node:
    def matmul() -> Node:
        return s.dot("bik,bjk->bij", s.x("3 4 k"), s.x("3 5 k"))

    picked = build.apply(Gather(2), matmul(), build.constant([4, 1], INT32))
    return build.add(slice_(matmul(), (1, 0, 4), (1, 1, 2), (1, 1, -2)), picked)


@FAMILY.rule(
    *_cuts_of("(dot:op a b)"),
    exact=False,
    fires=_cut_matmul,
    holds_back=lambda s: build.add(y := build.matmul(s.x("3 k"), s.x("k 4")), slice_axis(y, 0, 1, 1)),
)
def slice_above_dot(
    cut: Slice | Gather, whole: Node, op: Dot, a: Node, b: Node, facts: Facts, indices: Node | None = None
) -> Node | None:
    """dot(a, b)[rows, columns] = dot(a[rows], b[columns])"""
    axes = _cut_axes(cut, whole, indices)
    if not axes or whole not in facts.partly_used:
        return None
    sides = ((a, op.left), (b, op.right))
    cuts = (_cut(x, cut, {axis: labels.index(axis) for axis in axes if axis in labels}, indices) for x, labels in sides)
    return build.apply(op, *cuts)
