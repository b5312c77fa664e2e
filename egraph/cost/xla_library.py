"""The time of XLA's library kernels: matmuls, convolutions and attention."""

import math
from dataclasses import dataclass

from egraph.cost.dot_layout import operand_is_direct, result_is_direct
from egraph.cost.profile import Profile
from tensor_ir.dims import static
from tensor_ir.ops.attention import Attention
from tensor_ir.ops.dot import Dot
from tensor_ir.ops.elementwise import FUNCTIONS
from tensor_ir.ops.window import Conv
from tensor_ir.types import TensorType

_FLOPS_PER_BYTE = 8
"""About as much arithmetic as takes the time of moving one byte."""


def share(size: int, half_peak: float) -> float:
    """The share of its peak that a kernel reaches with a dimension of this size."""
    return max(size, 1) / (max(size, 1) + half_peak)


def rounded_up(size: int, tile: int) -> int:
    return -(-size // tile) * tile


@dataclass(frozen=True)
class XlaLibrary:
    profile: Profile

    def moving(self, count: int) -> float:
        """Reading or writing this many bytes of an activation."""
        speeds = self.profile.bytes_per_second
        if count > self.profile.reused_bytes:
            return count / speeds.fresh
        return count / (speeds.cache if count <= self.profile.cache_bytes else speeds.memory)

    def launching(self, count: int, library: bool = False) -> float:
        """Starting a kernel that touches this many bytes."""
        profile = self.profile
        threads = profile.library_launch_seconds if library else profile.launch_seconds
        return profile.call_seconds + threads * share(count, profile.threaded_bytes)

    def patches(self, result: TensorType, x: TensorType) -> float:
        speed = self.profile.bytes_per_second.patches * share(
            static(x.shape)[-1], self.profile.half_peak.patch_channels
        )
        return self.launching(result.nbytes) + max(result.nbytes / speed, self.moving(result.nbytes))

    def copying(self, count: int) -> float:
        """A transposed copy that XLA inserts to feed a kernel."""
        if not count:
            return 0
        return self.launching(count) + 2 * self.moving(count) + count / self.profile.bytes_per_second.transpose

    def _roofline(self, flops: float, peak: float, result: TensorType, traffic: float) -> float:
        slowdowns = self.profile.dtype_slowdown
        arithmetic: float = getattr(slowdowns, result.dtype.name, slowdowns.other) * flops / peak
        launch = self.launching(result.nbytes + int(flops / _FLOPS_PER_BYTE), library=True)
        return launch + max(arithmetic, traffic + self.moving(result.nbytes))

    def dot(self, op: Dot, a: TensorType, b: TensorType, fixed: tuple[bool, bool] = (False, False)) -> float:
        result, speeds, half = op.infer(a, b), self.profile.bytes_per_second, self.profile.half_peak
        peaks = self.profile.flops_per_second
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
        peak = (peaks.dot_batched if batch > 1 else peaks.dot) * (peaks.dot_weight_first / peaks.dot if first[2] else 1)
        peak *= share(rows, half.dot_rows) * share(columns, half.dot_columns) * share(depth, half.dot_depth)
        seconds += first[2] * first[0].nbytes / speeds.weight_first
        seconds += second[2] * second[0].nbytes / self._weight_speed(batch, rows, second_by_depth)
        flops = 2 * batch * rows * depth * (1 if columns == 1 else rounded_up(columns, self.profile.dot_tile))
        traffic = sum(self.moving(x.nbytes) for x, _, is_weight in (first, second) if not is_weight)
        # A first operand's weights are read while the matmul runs, but no faster than for a single row.
        traffic += first[2] * first[0].nbytes / speeds.one_row
        return seconds + batch * self.profile.batch_item_seconds + self._roofline(flops, peak, result, traffic)

    def _weight_speed(self, batch: int, rows: int, by_columns: bool) -> float:
        """A weight is read once per run, so it comes from memory. As the second operand it is also repacked."""
        speeds = self.profile.bytes_per_second
        if batch > 1:
            return speeds.batched_weight
        if rows == 1:
            return speeds.one_row_by_columns if by_columns else speeds.one_row
        if by_columns:
            return speeds.packed_by_columns
        return speeds.packed_by_rows if rows > self.profile.unpacked_rows else speeds.unpacked

    def conv(self, op: Conv, result: TensorType, x: TensorType, kernel: TensorType) -> float:
        last, half = x.rank - 1, self.profile.half_peak
        seconds = kernel.nbytes / self.profile.bytes_per_second.conv_kernel
        if op.layout[1] != last:
            seconds += self.copying(x.nbytes) + self.copying(result.nbytes)
        if op.kernel_layout[:2] != (last, last - 1):
            seconds += self.copying(kernel.nbytes)
        features = max(1, static(result.shape)[op.layout[1]])
        filled = share(result.size // features, half.conv_rows) * share(kernel.size // features, half.conv_depth)
        peaks = self.profile.flops_per_second
        peak = peaks.conv * filled * share(features, half.conv_columns)
        if op.groups > 1:
            peak = min(peak, peaks.grouped_conv * max(1, features // op.groups))
        return seconds + self._roofline(op.flops(result, x, kernel), peak, result, self.moving(x.nbytes))

    def attention(self, op: Attention, q: TensorType, k: TensorType, v: TensorType) -> float:
        iterations = math.prod(static(q.shape[: op.looped]))
        blocks = [x.with_shape((1,) * op.looped + x.shape[op.looped :]) for x in (q, k, v)]
        scores, peaks = op.score.infer(*blocks[:2]), self.profile.flops_per_second
        softmax = scores.size * (FUNCTIONS["exp"].flops / peaks.elementwise + 2 / peaks.reduce)
        if self.profile.stores_scores:
            seconds = self.dot(op.score, blocks[0], blocks[1]) + self.dot(op.mix, scores, blocks[2])
            seconds += max(softmax, 2 * self.moving(scores.nbytes))
        else:
            # The library fuses the whole of it, and works through the scores in tiles that stay in cache.
            seconds = self._fused_matmuls(op, *blocks)
            seconds += softmax
        if op.looped:
            seconds += sum(self.copying(x.nbytes) for x in (*blocks, blocks[0])) + self.profile.turn_seconds
        return iterations * seconds

    def _fused_matmuls(self, op: Attention, q: TensorType, k: TensorType, v: TensorType) -> float:
        scores = op.score.infer(q, k)
        result = op.mix.infer(scores, v)
        operands = (op.score, op.score.left, q), (op.score, op.score.right, k), (op.mix, op.mix.right, v)
        copied = [x for dot, labels, x in operands if not operand_is_direct(dot, labels, x.shape)]
        copied += [] if _ends_in_sum(op.score, q, op.score.left) else [q]
        copied += [x for dot, x in ((op.score, scores), (op.mix, result)) if not result_is_direct(dot, x.shape)]
        flops = op.score.flops(scores, q, k) + op.mix.flops(result, scores, v)
        traffic = sum(self.moving(x.nbytes) for x in (q, k, v))
        kernel = self._roofline(flops, self.profile.flops_per_second.attention, result, traffic)
        return kernel + sum(self.copying(x.nbytes) for x in copied)


def _ends_in_sum(op: Dot, x: TensorType, labels: tuple[int, ...]) -> bool:
    wide = [label for label, dim in zip(labels, x.shape, strict=True) if dim != 1]
    return bool(wide) and wide[-1] >= op.rank
