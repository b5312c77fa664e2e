"""Rewrites that pay where every node is a pass over memory, as in ONNX Runtime. A fusing compiler gains nothing."""

from collections.abc import Sequence

from egraph.core.rule import Family, Stage
from egraph.rules.shapes import reshape_groups
from egraph.rules.transpose import absorbing
from tensor_ir import build
from tensor_ir.build import slice_axis, transpose
from tensor_ir.dims import exact_quotient, is_static, product
from tensor_ir.graph import Node
from tensor_ir.ops.base import permute
from tensor_ir.ops.dot import Dot
from tensor_ir.ops.movement import Slice, Transpose

FAMILY = Family("portable", Stage.SCHEDULE)


@FAMILY.rule(
    "(reshape part@(slice:cut x))",
    exact=True,
    fires=lambda s: s.reshape(slice_axis(s.x("a b 12"), 2, 3, 6), "a b 2 3"),
    holds_back=lambda s: s.reshape(slice_axis(s.x("a b 12"), 2, 2, 6), "a b 2 3"),
)
def split_heads_before_slicing(root: Node, part: Node, cut: Slice, x: Node) -> Node | None:
    """reshape(x[i*d : j*d]) = reshape(x)[i:j], so that the slices of one merged matmul share their moves"""
    axes = cut.cut_axes(x.shape)
    groups = reshape_groups(part.shape, root.shape) or []
    new = next((new for old, new in groups if old == axes and len(axes) == 1), None)
    if new is None or cut.steps[axes[0]] != 1 or not is_static(inner := [root.shape[axis] for axis in new[1:]]):
        return None
    start, length = (exact_quotient(dim, product(inner)) for dim in (cut.starts[axes[0]], x.shape[axes[0]]))
    if start is None or length is None:
        return None
    whole = build.reshape(x, (length if axis == new[0] else dim for axis, dim in enumerate(root.shape)))
    return slice_axis(whole, new[0], start, root.shape[new[0]])


@FAMILY.rule(
    "(dot:op *operands (transpose:move x))",
    exact=False,
    fires=lambda s: s.dot("hik,hkj->hij", s.x("h i k"), transpose(s.x("j h k"), (1, 2, 0))),
    holds_back=lambda s: s.dot("hik,hjk->hij", s.x("h i k"), transpose(s.x("j h k"), (1, 0, 2))),
)
def move_whole_rows(op: Dot, operands: Sequence[Node], position: int, move: Transpose, x: Node) -> Node | None:
    """dot(a, transpose(x, p)) = dot'(a, transpose(x, q)), where q leaves the swap of the last two axes to the dot"""
    if x.rank < 3 or move.perm[-2] != x.rank - 1:
        return None
    swap = (*range(x.rank - 2), x.rank - 1, x.rank - 2)
    op, sides = absorbing(op, operands, position, transpose(x, permute(move.perm, swap)), swap)
    return build.apply(op, *sides)
