"""The time of XLA's library kernels: products, convolutions and attention."""

import math
from dataclasses import dataclass

from egraph.cost.profile import Profile
from egraph.dot_layout import operand_is_direct, result_is_direct
from tensor_ir.dims import static
from tensor_ir.ops.attention import Attention
from tensor_ir.ops.dot import Dot
from tensor_ir.ops.elementwise import FUNCTIONS
from tensor_ir.ops.window import Conv
from tensor_ir.types import TensorType


def _share(size: int, half_peak: float) -> float:
    """The share of its peak that a kernel reaches with a dimension of this size."""
    return max(size, 1) / (max(size, 1) + half_peak)


def _rounded_up(size: int, tile: int) -> int:
    return -(-size // tile) * tile


@dataclass(frozen=True)
class Kernels:
    profile: Profile

    def moving(self, count: int) -> float:
        """Reading or writing this many bytes of an activation."""
        speeds = self.profile.bytes_per_second
        if count > self.profile.reused_bytes:
            return count / speeds.fresh
        return count / (speeds.cache if count <= self.profile.cache_bytes else speeds.memory)

    def copying(self, count: int) -> float:
        """A transposed copy that XLA inserts to feed a kernel."""
        if not count:
            return 0
        return self.profile.launch_seconds + 2 * self.moving(count) + count / self.profile.bytes_per_second.transpose

    def _roofline(self, flops: float, peak: float, result: TensorType, traffic: float) -> float:
        slowdowns = self.profile.dtype_slowdown
        arithmetic: float = getattr(slowdowns, result.dtype.name, slowdowns.other) * flops / peak
        return self.profile.library_launch_seconds + max(arithmetic, traffic + self.moving(result.nbytes))

    def dot(self, op: Dot, a: TensorType, b: TensorType, fixed: tuple[bool, bool] = (False, False)) -> float:
        result, speeds, half = op.infer(a, b), self.profile.bytes_per_second, self.profile.half_peak
        dims = dict(zip((*op.left, *op.right), static((*a.shape, *b.shape)), strict=True))
        batch, rows, columns, depth = (
            math.prod(dims[label] for label in group) for group in (op.batch, op.rows, op.columns, op.summed)
        )
        first, second = (a, op.left, fixed[0]), (b, op.right, fixed[1])
        if op.swapped:
            first, second, rows, columns = second, first, columns, rows
        seconds = 0 if result_is_direct(op, result.shape) else self.copying(result.nbytes)
        seconds += sum(
            self.copying(x.nbytes) for x, labels, _ in (first, second) if not operand_is_direct(op, labels, x.shape)
        )
        first_by_depth, second_by_depth = (_ends_in_sum(op, x, labels) for x, labels, _ in (first, second))
        if rows > 1 and depth > 1 and not first_by_depth:
            seconds += self.copying(first[0].nbytes) + first[2] * first[0].nbytes / speeds.packed_by_rows
        peak = self.profile.flops_per_second.dot * _share(rows, half.dot_rows) * _share(depth, half.dot_depth)
        # A weight is read once per run, so it comes from memory. The second operand is also repacked on every run.
        if first[2]:
            seconds += first[0].nbytes / speeds.memory
            peak *= self.profile.flops_per_second.dot_weight_first / self.profile.flops_per_second.dot
        if second[2]:
            by_columns = second_by_depth and rows > 1
            seconds += second[0].nbytes / (speeds.packed_by_columns if by_columns else speeds.packed_by_rows)
            seconds += self.copying(second[0].nbytes) if second_by_depth and rows == 1 else 0
        flops = 2 * batch * rows * depth * (1 if columns == 1 else _rounded_up(columns, self.profile.dot_tile))
        traffic = sum(self.moving(x.nbytes) for x, _, is_weight in (first, second) if not is_weight)
        return seconds + batch * self.profile.batch_item_seconds + self._roofline(flops, peak, result, traffic)

    def conv(self, op: Conv, result: TensorType, x: TensorType, kernel: TensorType) -> float:
        last, half = x.rank - 1, self.profile.half_peak
        seconds = kernel.nbytes / self.profile.bytes_per_second.packed_by_rows
        if op.layout[1] != last:
            seconds += self.copying(x.nbytes) + self.copying(result.nbytes)
        if op.kernel_layout[:2] != (last, last - 1):
            seconds += self.copying(kernel.nbytes)
        features = max(1, static(result.shape)[op.layout[1]])
        share = _share(result.size // features, half.conv_rows) * _share(kernel.size // features, half.conv_depth)
        peaks = self.profile.flops_per_second
        peak = peaks.conv * share * _share(features, half.conv_columns)
        if op.groups > 1:
            peak = min(peak, peaks.grouped_conv * max(1, features // op.groups))
        return seconds + self._roofline(op.flops(result, x, kernel), peak, result, self.moving(x.nbytes))

    def attention(self, op: Attention, q: TensorType, k: TensorType, v: TensorType) -> float:
        if not self.profile.stores_scores and self.profile.cache_bytes < math.inf:
            # The library fuses the whole of it, and works through the scores in tiles that stay in cache.
            tiled = self.profile.model_copy(update={"cache_bytes": math.inf, "reused_bytes": math.inf})
            return Kernels(tiled).attention(op, q, k, v)
        turns = math.prod(static(q.shape[: op.looped]))
        blocks = [x.with_shape((1,) * op.looped + x.shape[op.looped :]) for x in (q, k, v)]
        scores = op.score.infer(*blocks[:2])
        seconds = self.dot(op.score, blocks[0], blocks[1]) + self.dot(op.mix, scores, blocks[2])
        peaks = self.profile.flops_per_second
        softmax = scores.size * (FUNCTIONS["exp"].flops / peaks.elementwise + 2 / peaks.reduce)
        seconds += max(softmax, 2 * self.moving(scores.nbytes))
        if op.looped:
            seconds += sum(self.copying(x.nbytes) for x in (*blocks, blocks[0])) + self.profile.turn_seconds
        return turns * seconds


def _ends_in_sum(op: Dot, x: TensorType, labels: tuple[int, ...]) -> bool:
    wide = [label for label, dim in zip(labels, x.shape, strict=True) if dim != 1]
    return bool(wide) and wide[-1] >= op.rank
