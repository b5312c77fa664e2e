"""The time of a GPU's or a TPU's matmuls and convolutions."""

import math
from dataclasses import dataclass

from egraph.cost.accelerator_profile import AcceleratorProfile
from egraph.cost.dot_layout import operand_is_direct, result_is_direct
from tensor_ir.dims import static
from tensor_ir.ops.dot import Dot
from tensor_ir.ops.fused_attention import FusedAttention
from tensor_ir.ops.window import Conv
from tensor_ir.types import FLOAT32, DType, TensorType


def _padded(size: int, tile: int) -> int:
    return math.ceil(size / tile) * tile


@dataclass(frozen=True)
class AcceleratorKernels:
    profile: AcceleratorProfile
    precision: str
    """The peak at which float32 is multiplied."""

    def moving(self, count: int) -> float:
        return count / self.profile.bytes_per_second

    def computing(self, flops: float) -> float:
        return flops / self.profile.flops_per_second.vector

    def dot(self, op: Dot, a: TensorType, b: TensorType) -> float:
        result = op.infer(a, b)
        seconds = self._kernel(self._multiplying(op, a, b), a, b, result)
        if self.profile.platform == "gpu":
            # cuBLAS takes batches of matrices. A TPU's matmuls take any order of axes.
            copied = [x for x, labels in ((a, op.left), (b, op.right)) if not operand_is_direct(op, labels, x.shape)]
            copied += [] if result_is_direct(op, result.shape) else [result]
            seconds += sum(self.profile.launch_seconds + self.moving(2 * x.nbytes) for x in copied)
        return seconds

    def conv(self, op: Conv, result: TensorType, x: TensorType, kernel: TensorType) -> float:
        """XLA picks a convolution's layout itself, so every layout costs the same."""
        features, depth, *window = static(kernel.shape[axis] for axis in op.kernel_layout)
        rows, taps = result.size // max(features, 1), math.prod(window)
        if depth == 1 and op.groups > 1:
            seconds = self.computing(op.flops(result, x, kernel))
        elif self.profile.platform == "tpu":  # A matmul for each tap.
            seconds = op.groups * taps * self._matrices(x.dtype, rows, features // op.groups, depth)
        else:
            seconds = op.groups * self._matrices(x.dtype, rows, features // op.groups, depth * taps)
        return self._kernel(seconds, x, kernel, result)

    def fused_attention(self, op: FusedAttention, result: TensorType, *operands: TensorType) -> float:
        q, k, v = operands[:3]
        seconds = self._multiplying(op.score, q, k) + self._multiplying(op.mix, op.score.infer(q, k), v)
        # The work on the mask is shared by all layers, and that on q and the result mostly fuses into a neighbour.
        return self._kernel(seconds, *operands, result) + op.may_hide_rows * self.profile.launch_seconds

    def _kernel(self, arithmetic: float, *touched: TensorType) -> float:
        return self.profile.product_launch_seconds + max(arithmetic, self.moving(sum(x.nbytes for x in touched)))

    def _multiplying(self, op: Dot, a: TensorType, b: TensorType) -> float:
        dims = dict(zip((*op.left, *op.right), static((*a.shape, *b.shape)), strict=True))
        batch, rows, columns, depth = (
            math.prod(dims[label] for label in group) for group in (op.batch, op.rows, op.columns, op.summed)
        )
        if 1 in (rows, columns, depth):  # XLA makes a loop of it, which is a launch like any other.
            longer_launch = max(0, self.profile.launch_seconds - self.profile.product_launch_seconds)
            return longer_launch + 2 * batch * rows * columns * depth / self.profile.flops_per_second.matrix_vector
        return batch * self._matrices(a.dtype, rows, columns, depth)

    def _matrices(self, dtype: DType, rows: int, columns: int, depth: int) -> float:
        """XLA takes the operands in whichever order pads less."""
        peaks, tile = self.profile.flops_per_second, self.profile.tile
        peak: float = getattr(peaks, self.precision if dtype == FLOAT32 else dtype.name, peaks.vector)
        area = min(_padded(m, tile.rows) * _padded(n, tile.columns) for m, n in ((rows, columns), (columns, rows)))
        return 2 * area * _padded(depth, tile.depth) / peak
