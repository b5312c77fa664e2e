"""Matmuls by weights that follow each other, or are added, become one. Together these absorb a LoRA adapter."""

from egraph.core.facts import Facts
from egraph.core.rule import Family, Stage
from egraph.core.sketch import Sketch
from egraph.rules.constants import is_moderate, may_reassociate
from tensor_ir import build
from tensor_ir.build import add, matmul
from tensor_ir.dims import is_static
from tensor_ir.fold import folded
from tensor_ir.graph import Node
from tensor_ir.ops.dot import Dot
from tensor_ir.types import FLOAT16, FLOAT32, DType

FAMILY = Family("fusion", Stage.ALGEBRA)

_MAX_FOLDED_BYTES = 1 << 30


def _chain(s: Sketch, dtype: DType) -> Node:
    return s.dot("abr,jr->abj", matmul(s.x("a b 5", dtype), s.w("5 2", dtype)), s.w("4 2", dtype))


@FAMILY.rule(
    "(dot:outer (dot:inner x #first) #second)",
    exact=False,
    fires=lambda s: _chain(s, FLOAT32),
    holds_back=lambda s: _chain(s, FLOAT16),
)
def multiply_weights_first(outer: Dot, inner: Dot, x: Node, first: Node, second: Node, facts: Facts) -> Node | None:
    """dot(dot(x, a), b) = dot(x, dot(a, b)), where the second matmul sums just the columns of the first"""
    summed = tuple(axis for axis, label in enumerate(outer.left) if label >= outer.rank)
    if inner.batch or outer.batch or summed != inner.columns or not may_reassociate(x):
        return None
    # Otherwise a long chain would have every run of its weights multiplied out, in every order.
    if not facts.users[first] or not is_static((*first.shape, *second.shape)):
        return None
    # The first matmul's summed labels become negative, and its result's axes take the second's labels.
    left, right = ([outer.left[i] if i < inner.rank else -i - 1 for i in side] for side in (inner.left, inner.right))
    kept = [*(label for label in right if label < 0), *outer.columns]
    both = folded(Node(Dot.of(right, outer.right, kept), [first, second]), _MAX_FOLDED_BYTES)
    return both and build.apply(Dot.of(left, kept, range(outer.rank)), x, both)


def _branches(s: Sketch, x: Node, equation: str) -> Node:
    return add(add(matmul(x, s.w("3 4")), s.w("4")), s.dot(equation, x, s.w("4 3")))


@FAMILY.rule(
    "(add (dot:op x #weight) (dot:other x #extra))",
    "(add (add (dot:op x #weight) #bias) (dot:other x #extra))",
    exact=False,
    fires=lambda s: _branches(s, s.x("a 3"), "ik,jk->ij"),
    holds_back=lambda s: _branches(s, s.x("3 3"), "ki,jk->ij"),
)
def add_weights_first(op: Dot, other: Dot, x: Node, weight: Node, extra: Node, bias: Node | None = None) -> Node | None:
    """dot(x, a) + dot(x, b) = dot(x, a + b), with or without a bias between them"""
    if op.left != other.left or sorted(op.right) != sorted(other.right) or not may_reassociate(x):
        return None
    if bias and not is_moderate(bias):
        return None
    both = build.apply(op, x, add(weight, build.transpose(extra, map(other.right.index, op.right))))
    return add(both, bias) if bias else both
