"""Scales and biases travel toward the nearest weight and fold into it. A batch norm is a scale and a bias."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from egraph.core.facts import Facts
from egraph.core.rule import Family, Stage
from egraph.core.sketch import Sketch
from egraph.rules.constants import compact, elements, is_moderate, uniform
from egraph.rules.shapes import wide_axes
from tensor_ir import build
from tensor_ir.build import add, call, mul, slice_axis
from tensor_ir.dims import is_static, static
from tensor_ir.fold import compact_weight
from tensor_ir.graph import Node
from tensor_ir.ops.dot import Dot
from tensor_ir.ops.kernels.packing import half_type
from tensor_ir.ops.leaves import ConstantOp
from tensor_ir.ops.movement import Concat, Pad
from tensor_ir.ops.window import Conv, Sweep
from tensor_ir.types import FLOAT16, INT32, is_float
from tensor_ir.weights import SMALL_ELEMENTS

FAMILY = Family("fusion", Stage.ALGEBRA)

_HUGE = 2.0**100
"""A moderate scale could take a weight above this to infinity."""
_MILD = 32
"""A scale that is applied later than written makes the product before it larger or smaller, by this much at most."""
_MOST_CANCELLED = 256
"""How much larger than the sum of two biases the first may be. Beyond that, adding it visibly rounds the matmul."""


def _largest(value: Node) -> float:
    array = elements(value)
    return 0 if array is None else float(np.abs(array).max())


def _is_mild(scale: Node) -> bool:
    return 1 / _MILD <= _largest(scale) <= _MILD


def _scaled(
    weight: Node, labels: Sequence[int | None], scale: Node, scale_labels: Sequence[int], facts: Facts
) -> Node | None:
    """The weight times a scale, with axes matched by label. None if the scale varies along an axis that it lacks."""
    scale = compact(scale)
    varying = [scale_labels[axis] for axis in wide_axes(scale.shape)]
    if not all(label in labels for label in varying) or not is_moderate(scale):
        return None
    if uniform(scale) == 1:
        return None  # x * 1 is in x's own class, so each scaled weight would be scaled again.
    if compact(weight).tensor.size <= SMALL_ELEMENTS and _largest(weight) > _HUGE:
        return None
    if facts.packs_weights and isinstance(weight.op, ConstantOp) and half_type(weight.op.weight) is not None:
        return None  # It would no longer fit in 16 bits, and a kernel applies a scale for nothing.
    scale = build.reshape(scale, (dim for dim in scale.shape if dim != 1))
    scale = build.transpose(scale, (varying.index(label) for label in labels if label in varying))
    shape = (dim if label in varying else 1 for label, dim in zip(labels, weight.shape, strict=True))
    return mul(weight, build.reshape(scale, shape))


def _with_operand(op: Dot, operands: Sequence[Node], position: int, operand: Node) -> Node:
    return build.apply(op, *operands[:position], operand, *operands[position + 1 :])


@FAMILY.rule(
    "(mul (dot:op *operands #weight) #scale)",
    exact=False,
    fires=lambda s: mul(s.dot("ik,jk->ij", s.x("i 3"), s.w("3 3")), s.w("3")),
    holds_back=lambda s: mul(s.dot("ik,kj->ij", s.x("i 3", FLOAT16), s.w("3 4", FLOAT16)), 48),
)
def scale_after_dot(
    op: Dot, operands: Sequence[Node], position: int, weight: Node, scale: Node, facts: Facts
) -> Node | None:
    """dot(x, w) * c = dot(x, w * c), where c varies only along axes that come from w"""
    scaled = _scaled(weight, (op.left, op.right)[position], scale, range(op.rank), facts)
    return scaled and _with_operand(op, operands, position, scaled)


@FAMILY.rule(
    "(dot:op (mul x #scale) #weight)",
    exact=False,
    fires=lambda s: s.dot("ik,jk->ij", mul(s.x("i 3"), s.w("3")), s.w("3 3")),
    holds_back=lambda s: s.dot("ik,kj->ij", mul(s.x("3 3"), s.w("3 1")), s.w("3 3")),
)
def scale_before_dot(op: Dot, x: Node, scale: Node, weight: Node, facts: Facts) -> Node | None:
    """dot(x * c, w) = dot(x, c * w), where c varies only along axes that w shares, as a norm's weight does"""
    scaled = _scaled(weight, op.right, scale, op.left, facts)
    return scaled and build.apply(op, x, scaled)


@FAMILY.rule(
    "(mul (conv:op x #kernel) #scale)",
    exact=False,
    fires=lambda s: mul(s.conv(s.x("b 4 5"), s.w("4 2 2"), Sweep(2), groups=2), s.w("4 1")),
    holds_back=lambda s: mul(s.conv(s.x("b 4 5"), s.w("4 4 2"), Sweep(2)), s.w("4")),
)
def scale_after_conv(op: Conv, x: Node, kernel: Node, scale: Node, facts: Facts) -> Node | None:
    """conv(x, k) * c = conv(x, k * c), where c varies only by channel"""
    labels = [op.layout[1] if axis == op.kernel_layout[0] else None for axis in range(kernel.rank)]
    scaled = _scaled(kernel, labels, scale, range(x.rank), facts)
    return scaled and build.apply(op, x, scaled)


@FAMILY.rule(
    "(mul (add y@(dot|conv a #weight) #bias) #scale)",
    exact=False,
    fires=lambda s: mul(add(s.dot("ik,kj->ij", s.x("i 3"), s.w("3 4")), s.w("4")), s.w("4")),
    holds_back=lambda s: mul(add(s.dot("ik,kj->ij", s.x("i 3"), s.w("3 4")), -3e38), 2),
)
def scale_before_bias(y: Node, bias: Node, scale: Node) -> Node | None:
    """(y + b) * c = y * c + b * c, where y has a weight to take the scale"""
    if uniform(bias) == 0 or uniform(scale) == 1:
        return None
    return add(mul(y, scale), mul(bias, scale)) if is_moderate(bias) and is_moderate(scale) else None


@FAMILY.rule(
    "(add (add y@(dot|conv a #weight) #first) #second)",
    exact=False,
    fires=lambda s: add(add(s.dot("ik,kj->ij", s.x("i 3"), s.w("3 4")), s.w("4")), s.w("4")),
    holds_back=lambda s: add(add(s.dot("ik,kj->ij", s.x("i 3"), s.w("3 4")), 1e9), -1e9),
)
def fold_biases(y: Node, first: Node, second: Node) -> Node | None:
    """(y + a) + b = y + (a + b), after a weight only: elsewhere b may be an epsilon that a would swallow"""
    # y + 0 is in y's own class, so each sum would be added to again.
    if not is_moderate(first) or not is_moderate(second) or 0 in (uniform(first), uniform(second)):
        return None
    both = add(first, second)
    return add(y, both) if _largest(first) <= _MOST_CANCELLED * max(_largest(both), 1) else None


@FAMILY.rule(
    "(mul scaled@(mul x #scale) y)",
    exact=False,
    fires=lambda s: mul(mul(mul(s.x("a 3"), s.w("3")), s.x("a 3")), 0.5),
    holds_back=lambda s: mul(mul(s.x("a", FLOAT16), 0.001), s.x("a", FLOAT16)),
)
def gather_scales(scaled: Node, x: Node, scale: Node, y: Node, facts: Facts) -> Node | None:
    """(x * c) * y = (x * y) * c, and x * (c * y) where y is a constant too"""
    # Where x holds zeros it equals its own multiple, and every power of the scale would follow.
    if scaled is x or not is_moderate(scale):
        return None
    if compact_weight(y) is None:
        return mul(mul(x, y), scale) if _is_mild(scale) and not any(map(facts.may_be_masked, (x, y))) else None
    return mul(x, both) if is_moderate(y) and is_moderate(both := mul(scale, y)) else None


@FAMILY.rule(
    "(dot:op *operands (mul x #scale))",
    exact=False,
    fires=lambda s: s.dot("ik,jk->ij", s.x("i k"), mul(s.x("j k"), 0.35)),
    holds_back=lambda s: s.dot("ik,jk->ij", s.x("i 3"), mul(s.x("j 3"), s.w("3"))),
)
def scalar_out_of_dot(
    op: Dot, operands: Sequence[Node], position: int, x: Node, scale: Node, facts: Facts
) -> Node | None:
    """dot(a, b * c) = dot(a, b) * c, where c is one number"""
    number = uniform(scale)
    if number is None or not is_moderate(scale) or not _is_mild(scale) or facts.may_be_masked(x):
        return None
    return mul(_with_operand(op, operands, position, x), number)


@FAMILY.rule(
    "(mul (dot:op a b) #scale)",
    exact=False,
    fires=lambda s: mul(s.dot("ik,jk->ij", s.x("i k"), s.x("j k")), 0.125),
    holds_back=lambda s: mul(s.dot("ik,jk->ij", s.x("i k"), s.x("3 k")), s.w("3")),
    stage=Stage.BOTH,
)
def scalar_into_dot(op: Dot, a: Node, b: Node, scale: Node, facts: Facts) -> Node | None:
    """dot(a, b) * c = dot(a * c, b), where c is one number"""
    number = uniform(scale)
    if number is None or not is_moderate(scale) or compact_weight(b) is not None:
        return None
    return None if abs(number) > 1 and facts.may_be_masked(a) else build.apply(op, mul(a, number), b)


@FAMILY.rule(
    "(conv:op (pad:border x #fill) kernel)",
    exact=False,
    fires=lambda s: s.conv(build.pad(s.x("b c 5"), (0, 0, 1), (0, 0, 2)), s.x("o c 3"), Sweep(3, 2, 1)),
    holds_back=lambda s: s.conv(build.pad(s.x("b c 5"), (0, 0, 1), (0, 0, 2), 1), s.x("o c 3"), Sweep(3)),
)
def pad_into_conv(op: Conv, border: Pad, x: Node, fill: Node, kernel: Node) -> Node | None:
    """conv(pad(x, 0), k) = conv'(x, k), where only spatial axes are padded"""
    if uniform(fill) != 0 or op.spread or any((border.low[a], border.high[a]) != (0, 0) for a in op.layout[:2]):
        return None
    sweeps = tuple(
        replace(sweep, low=sweep.low + border.low[axis], high=sweep.high + border.high[axis])
        for sweep, axis in zip(op.sweeps, op.layout[2:], strict=True)
    )
    return build.apply(replace(op, sweeps=sweeps), x, kernel)


def _rotated(s: Sketch, x: Node) -> Node:
    return mul(build.concat([call("neg", slice_axis(x, 1, 2, 2)), slice_axis(x, 1, 0, 2)], 1), s.w("4", x.dtype))


@FAMILY.rule(
    "(mul (concat:join *parts (neg x)) #factor)",
    exact=True,
    fires=lambda s: _rotated(s, s.x("a 4")),
    holds_back=lambda s: _rotated(s, s.x("a 4", INT32)),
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
)
def scale_both_factors(x: Node, a: Node, y: Node, b: Node, scale: Node) -> Node | None:
    """(x * a + y * b) * c = x * (a * c) + y * (b * c)"""
    return add(mul(x, mul(a, scale)), mul(y, mul(b, scale))) if all(map(is_moderate, (a, b, scale))) else None
