"""Which axis orders of a `Dot` a matmul kernel can run without copying."""

from collections.abc import Sequence

from tensor_ir.dims import Shape
from tensor_ir.ops.dot import Dot


def _without_units(labels: Sequence[int], shape: Shape) -> list[int]:
    return [label for label, dim in zip(labels, shape, strict=True) if dim != 1]


def operand_is_direct(op: Dot, labels: Sequence[int], shape: Shape) -> bool:
    """Whether an operand is a batch of matrices: batch axes, then the free and the summed ones, in either order."""
    wide = _without_units(labels, shape)
    batch, summed = ([label for label in group if label in wide] for group in (op.batch, op.summed))
    free = [label for label in wide if label not in batch and label not in summed]
    return wide in (batch + free + summed, batch + summed + free)


def result_is_direct(op: Dot, shape: Shape) -> bool:
    """Whether the result has the batch axes, then each operand's free axes in that operand's order."""
    wide = _without_units(range(op.rank), shape)
    batch = [label for label in op.batch if label in wide]
    rows = [label for label in op.left if label in wide and label not in batch]
    columns = [label for label in op.right if label in wide and label not in batch]
    return wide in (batch + rows + columns, batch + columns + rows)


def natural_order(op: Dot) -> list[int]:
    """The order of the result's axes that a matrix kernel gives."""
    batch = [label for label in op.left if label in op.batch]
    return batch + [label for label in (*op.left, *op.right) if label < op.rank and label not in batch]
