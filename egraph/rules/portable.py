"""Rewrites that pay where every node is a pass over memory, as in ONNX Runtime. A fusing compiler gains nothing."""

from collections.abc import Sequence

from egraph.rule import Family, Stage
from egraph.rules.constants import is_moderate
from egraph.rules.shapes import permute, reshape_groups
from egraph.sketch import Sketch
from tensor_ir import build
from tensor_ir.build import add, call, mul, slice_axis, transpose
from tensor_ir.dims import exact_quotient, is_static, product, static
from tensor_ir.graph import Node
from tensor_ir.ops.dot import Dot
from tensor_ir.ops.movement import Concat, Slice, Transpose
from tensor_ir.types import INT32, is_float

FAMILY = Family("portable", Stage.SCHEDULE)


@FAMILY.rule(
    "(reshape part@(slice:cut x))",
    exact=True,
    fires=lambda s: s.reshape(slice_axis(s.x("a b 12"), 2, 3, 6), "a b 2 3"),
    holds_back=lambda s: s.reshape(slice_axis(s.x("a b 12"), 2, 2, 6), "a b 2 3"),
)
def split_heads_before_slicing(root: Node, part: Node, cut: Slice, x: Node) -> Node | None:
    """reshape(x[i*d : j*d]) = reshape(x)[i:j], so that the slices of one merged product share their moves"""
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
    labels, sides = [op.left, op.right], list(operands)
    labels[position], sides[position] = permute(labels[position], swap), transpose(x, permute(move.perm, swap))
    return build.apply(Dot.of(labels[0], labels[1], range(op.rank)), *sides)


def _rotated(s: Sketch, x: Node) -> Node:
    return mul(build.concat([call("neg", slice_axis(x, 1, 2, 2)), slice_axis(x, 1, 0, 2)], 1), s.w("4", x.dtype))


@FAMILY.rule(
    "(mul (concat:join *parts (neg x)) #factor)",
    exact=True,
    fires=lambda s: _rotated(s, s.x("a 4")),
    holds_back=lambda s: _rotated(s, s.x("a 4", INT32)),
    stage=Stage.ALGEBRA,
)
def negate_factor(join: Concat, parts: Sequence[Node], position: int, x: Node, factor: Node) -> Node | None:
    """concat(-x, y) * c = concat(x, y) * concat(-c1, c2), as in a rotary embedding"""
    lengths = [part.shape[join.axis] for part in parts]
    if not is_float(x.dtype) or not is_static(lengths):
        return None
    signs = [-1 if index == position else 1 for index, length in enumerate(static(lengths)) for _ in range(length)]
    along = build.reshape(build.constant(signs, x.dtype), (len(signs), *[1] * (x.rank - 1 - join.axis)))
    return mul(build.concat([*parts[:position], x, *parts[position + 1 :]], join.axis), mul(factor, along))


@FAMILY.rule(
    "(mul (add (mul x #a) (mul y #b)) #scale)",
    exact=False,
    fires=lambda s: mul(add(mul(s.x("a 3"), s.w("3")), mul(s.x("a 3"), s.w("3"))), 0.125),
    holds_back=lambda s: mul(add(mul(s.x("a 3"), s.w("3")), mul(s.x("a 3"), s.w("3"))), 1e30),
    stage=Stage.ALGEBRA,
)
def scale_both_factors(x: Node, a: Node, y: Node, b: Node, scale: Node) -> Node | None:
    """(x * a + y * b) * c = x * (a * c) + y * (b * c)"""
    return add(mul(x, mul(a, scale)), mul(y, mul(b, scale))) if all(map(is_moderate, (a, b, scale))) else None
