"""Attention as one composite."""

from dataclasses import dataclass

from tensor_ir import build
from tensor_ir.dims import at_most
from tensor_ir.graph import Node
from tensor_ir.ops.base import Trait, require
from tensor_ir.ops.composite import Composite, Softmax
from tensor_ir.ops.control import Store
from tensor_ir.ops.dot import Dot
from tensor_ir.types import TensorType


@dataclass(frozen=True)
class Attention(Composite, kind="attention"):
    """mix(softmax(score(q, k)), v), where the softmax runs over the axes that `mix` sums.

    An optional fourth operand masks the scores, and has size 1 on the axes that share it. It is added to them,
    or, given `fill`, it is boolean and the scores are replaced by `fill` where it is false.
    """

    arity = None
    traits = Trait.ABSORBS_MASK
    score: Dot
    mix: Dot
    fill: float | None = None
    guarded: bool = False
    """Whether a row whose softmax is NaN, because all of it is masked, gives zeros."""
    looped: int = 0
    """How many leading batch axes are computed one index at a time, which keeps the scores small."""

    @property
    def key_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis, label in enumerate(self.mix.left) if label >= self.mix.rank)

    @property
    def leading_batch_rank(self) -> int:
        """How many axes lead every operand alike."""
        sides = (self.score.left, self.score.right, self.mix.left, self.mix.right)
        shared = min(*map(len, sides), self.score.rank, self.mix.rank)
        return next((axis for axis in range(shared) if any(side[axis] != axis for side in sides)), shared)

    def infer(self, q: TensorType, k: TensorType, v: TensorType, *mask: TensorType) -> TensorType:
        require(0 <= self.looped <= self.leading_batch_rank, "{} cannot loop over {} axes", self.name, self.looped)
        return self.mix.infer(self.score.infer(q, k), v)

    def expand(self, q: Node, k: Node, v: Node, *mask: Node) -> Node:
        scores = build.apply(self.score, q, k)
        if mask:
            scores = build.add(scores, *mask) if self.fill is None else build.call("select", *mask, scores, self.fill)
        # The division waits until after the matmul, where there are fewer elements.
        raised, total = Softmax(self.key_axes).parts(scores)
        mixed = build.apply(self.mix, raised, v)
        if not all(at_most(1, scores.shape[axis]) for axis in self.key_axes):
            total = build.call("max", total, 1)  # A sum is under 1 only over no keys, which must give zeros.
        rows = [label for label in self.mix.left if label < self.mix.rank]
        total = build.transpose(build.squeeze(total, self.key_axes), map(rows.index, sorted(rows)))
        total = build.reshape(total, (dim if axis in rows else 1 for axis, dim in enumerate(mixed.shape)))
        result = build.mul(mixed, build.call("reciprocal", total))
        if not self.guarded:
            return result
        # Kept out of the matmul's kernel, which the select would slow down.
        return build.call("select", build.call("is_nan", total), 0, Node(Store(), [result]))
