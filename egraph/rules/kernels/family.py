"""The family, and what its rules share."""

from collections.abc import Callable

from egraph.core.rule import Family, Stage
from egraph.rules.shapes import inverse
from tensor_ir import build
from tensor_ir.dims import Dim, is_static, product
from tensor_ir.graph import Node
from tensor_ir.ops.base import permute
from tensor_ir.ops.dot import Dot
from tensor_ir.ops.window import channels_last

FAMILY = Family("kernels", Stage.SCHEDULE, packs_weights=True)


def with_channels_last(x: Node, layout: tuple[int, ...], make: Callable[[Node], Node]) -> Node:
    """What `make` gives for x with its channels last, back in x's layout."""
    there = permute(layout, inverse(channels_last(x.rank)))
    return build.transpose(make(build.transpose(x, there)), inverse(there))


class Matmul:
    """A `Dot` by a weight, seen as rows times a matrix."""

    def __init__(self, op: Dot, weight_position: int, weight: Node) -> None:
        self._own, self._other = (op.right, op.left) if weight_position else (op.left, op.right)
        self._rows = [label for label in self._other if label < op.rank]
        self._summed = [label for label in self._other if label >= op.rank]
        self._columns = sorted(label for label in self._own if label < op.rank)
        self._dims: dict[int, Dim] = dict(zip(self._own, weight.shape, strict=True))
        self.fits = not op.batch and is_static(weight.shape) and 0 not in weight.shape

    def matrix(self, weight: Node) -> Node:
        """The weight, or anything of its shape, as (depth, columns)."""
        groups = self._summed, self._columns
        ordered = build.transpose(weight, (self._own.index(label) for group in groups for label in group))
        return build.reshape(ordered, (product(self._dims[label] for label in group) for group in groups))

    def by(self, x: Node, make: Callable[[Node], Node]) -> Node:
        """The `Dot`, given what multiplies x's last axis by the matrix."""
        x = build.transpose(x, map(self._other.index, (*self._rows, *self._summed)))
        rows = x.shape[: len(self._rows)]
        result = make(build.reshape(x, (*rows, product(self._dims[label] for label in self._summed))))
        result = build.reshape(result, (*rows, *(self._dims[label] for label in self._columns)))
        return build.transpose(result, inverse([*self._rows, *self._columns]))
