"""A kernel that skips the padding of its operands."""

from dataclasses import dataclass

from tensor_ir.ops.base import Op
from tensor_ir.ops.kernels.epilogue import Kernel
from tensor_ir.types import TensorType, Type


@dataclass(frozen=True)
class PartialKernel(Op, kind=None):
    """`inner`, as far as its last operand, a vector of sizes, says. The rest of the result is left unwritten.

    For attention and the rotary embedding, these are the lengths of the first operand's axes but the last, and then
    the number of keys. For any other kernel they start with the number of its images, rows or steps. Each sweep adds
    its length, its number of positions and its low padding, and so does each of the `rooms`.

    It has no kind in the op table, so that no bundle can hold one and show what was in memory before.
    """

    kind = "partial_kernel"
    arity = None
    foldable = False
    inner: Kernel
    rooms: tuple[int, ...] = ()
    """For a matmul or a norm, the padded lengths of the axes after the first, among which its rows are divided."""

    def infer(self, *operands: TensorType) -> Type:
        return self.inner.infer(*operands[:-1])

    def flops(self, result: TensorType, *operands: TensorType) -> int:
        return self.inner.flops(result, *operands[:-1])
