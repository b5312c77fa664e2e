"""Attention is recognized, loses the NaN guard that its mask cannot need, and may run one head at a time."""

import itertools
from dataclasses import replace

import numpy as np

from egraph.core.facts import Facts
from egraph.core.rule import Family, Stage
from egraph.core.sketch import Sketch
from egraph.rules.constants import may_reassociate, uniform
from tensor_ir import build
from tensor_ir.build import add, call
from tensor_ir.dims import at_most, product
from tensor_ir.graph import Node
from tensor_ir.ops.attention import Attention
from tensor_ir.ops.composite import RmsNorm, Softmax
from tensor_ir.ops.dot import Dot
from tensor_ir.ops.movement import Broadcast
from tensor_ir.types import BOOL, FLOAT32

FAMILY = Family("fusion", Stage.SCHEDULE)


def _guarded_softmax(s: Sketch, fill: float) -> Node:
    x = build.apply(RmsNorm((1,), 1e-5), s.x("i 4"))
    mask = call("select", s.x("i 1", BOOL), build.constant(0, FLOAT32), fill)
    weights = build.apply(Softmax((1,)), add(s.dot("ik,jk->ij", x, s.w("3 4")), mask))
    return call("select", call("is_nan", weights), 0, weights)


@FAMILY.rule(
    "(zero_if_nan weights@(softmax scores))",
    "(select (is_nan weights@(softmax scores)) anything weights)",
    exact=False,
    fires=lambda s: _guarded_softmax(s, float(np.finfo(FLOAT32).min)),
    holds_back=lambda s: _guarded_softmax(s, -np.inf),
)
def drop_dead_nan_guard(weights: Node, scores: Node, facts: Facts) -> Node | None:
    """select(is_nan(softmax(x)), 0, softmax(x)) = softmax(x), where x is finite whatever the mask hides"""
    return weights if facts.is_finite(scores) else None


_QK = "(dot:score q k)"
_SCORES = (_QK, f"(add {_QK} mask)", f"(select mask {_QK} #fill)", f"(select hidden #fill {_QK})")
_WEIGHTS = ("(softmax:softmax {})", "guard@(zero_if_nan (softmax:softmax {}))")


def _attention(s: Sketch, axis: int) -> Node:
    scores = s.dot("hik,hjk->hij", s.x("h 3 k"), s.x("h 3 k"))
    hidden = build.constant([[False, True, False], [True, True, True], [True, False, False]])
    weights = call("zero_if_nan", build.apply(Softmax((axis,)), call("select", hidden, -np.inf, scores)))
    return s.dot("hij,hjd->ihd", weights, s.x("h 3 d"))


@FAMILY.rule(
    *(f"(dot:mix {weights.format(scores)} v)" for weights, scores in itertools.product(_WEIGHTS, _SCORES)),
    exact=False,
    fires=lambda s: _attention(s, 2),
    holds_back=lambda s: _attention(s, 1),
)
def recognize_attention(
    score: Dot,
    softmax: Softmax,
    mix: Dot,
    q: Node,
    k: Node,
    v: Node,
    mask: Node | None = None,
    hidden: Node | None = None,
    fill: Node | None = None,
    guard: Node | None = None,
) -> Node | None:
    """dot(softmax(mask(dot(q, k))), v) = attention(q, k, v, mask)"""
    op = Attention(score, mix, uniform(fill) if fill else None, guard is not None)
    # Before its division a row's sum is up to the number of keys times larger, which half precision cannot hold.
    if op.key_axes != softmax.axes or (fill and op.fill is None) or not may_reassociate(q):
        return None
    if score.swapped or mix.swapped:
        return None  # The transpose rules offer the same matmuls the right way round.
    masks = [each.inputs[0] if isinstance(each.op, Broadcast) else each for each in (mask, hidden) if each]
    return build.apply(op, q, k, v, *(call("not", each) if hidden else each for each in masks))


_FEW_SCORES = 1 << 18
"""So few stay in any cache, and a loop over them would only widen the search."""


def _heads(s: Sketch, length: int) -> Node:
    op = Attention(Dot.of("bhik", "bhjk", "bhij"), Dot.of("bhij", "bhjd", "bhid"))
    q, k, v = (s.x(f"2 3 {length} {depth}") for depth in "kkd")
    return build.apply(op, q, k, v, s.x(f"2 1 1 {length}"))


@FAMILY.rule("(attention:op *operands)", exact=True, fires=lambda s: _heads(s, 220), holds_back=lambda s: _heads(s, 20))
def attention_by_head(op: Attention, operands: tuple[Node, ...]) -> Node | None:
    """attention(q, k, v) = a loop over the batch and the heads"""
    count, scores = op.leading_batch_rank, product(op.score.infer(operands[0].tensor, operands[1].tensor).shape)
    if op.looped or not count or at_most(scores, _FEW_SCORES):
        return None
    return build.apply(replace(op, looped=count), *operands)
