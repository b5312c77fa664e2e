"""What XLA's kernels cost: `launch + max(flops / peak, bytes / bandwidth)`.

A value is either stored, or fused into the loop of the kernel that reads it. A fused op pays only for its
arithmetic. The loads and the store around a loop pay for its bytes and its launch.
"""

import math
from collections.abc import Sequence

from egraph.cost.model import STORED, Offer, Operand
from egraph.cost.profile import Profile
from egraph.dot_layout import operand_is_direct, result_is_direct
from tensor_ir.dims import static
from tensor_ir.ops.base import Op
from tensor_ir.ops.composite import LayerNorm, OverAxes
from tensor_ir.ops.control import RegionOp, Result, Store
from tensor_ir.ops.conv_forms import Patches, ShiftedSum
from tensor_ir.ops.dot import Dot
from tensor_ir.ops.elementwise import Elementwise
from tensor_ir.ops.leaves import Constant, Iota, Parameter
from tensor_ir.ops.movement import Broadcast, Pad, Reshape, Slice, Transpose
from tensor_ir.ops.reduction import Reduce
from tensor_ir.ops.window import Conv, Pool
from tensor_ir.types import TensorType, Type

FUSED = "fused"


def _share(size: int, half_peak: float) -> float:
    """The share of its peak that a kernel reaches with a dimension of this size."""
    return max(size, 1) / (max(size, 1) + half_peak)


class Roofline:
    def __init__(self, profile: Profile) -> None:
        self._profile = profile
        self._peak = profile.flops_per_second

    def conversions(self, type_: Type) -> Sequence[Offer]:
        if not isinstance(type_, TensorType):
            return ()
        seconds = self._moving(type_.nbytes)
        return (
            Offer(FUSED, (STORED,), seconds, type_.nbytes),
            Offer(STORED, (FUSED,), self._profile.launch_seconds + seconds, type_.nbytes),
        )

    def offers(self, op: Op, result: Type, operands: Sequence[Operand]) -> Sequence[Offer]:
        stored, fused = (STORED,) * len(operands), (FUSED,) * len(operands)
        if isinstance(op, Parameter | Constant | Result | Store):
            return [Offer(STORED, stored, 0)]
        if isinstance(op, RegionOp) or not isinstance(result, TensorType):
            return [Offer(STORED, stored, self._profile.launch_seconds)]
        types = [operand.type for operand in operands if isinstance(operand.type, TensorType)]
        read = op.bytes_read(result, *types)
        match op:
            case Elementwise() | Iota():
                return [Offer(FUSED, fused, op.flops(result, *types) / self._peak.elementwise)]
            case Reshape():
                return [Offer(STORED, stored, 0), Offer(FUSED, fused, 0)]
            case Transpose():
                return [Offer(FUSED, fused, self._reordering(op.perm, types[0]))]
            case Pad():
                return [Offer(FUSED, fused, result.size / self._peak.reduce)]
            case Broadcast() | Slice():
                return [Offer(FUSED, stored, self._moving(read), read)]
            case ShiftedSum():
                # Fused into the taps, the producer would be computed again for each of them.
                seconds = op.flops(result, *types) / self._peak.shifted_sum
                return [Offer(FUSED, stored, max(seconds, self._moving(read)), read, barrier=True)]
            case Reduce():
                seconds = self._profile.launch_seconds + types[0].size / self._peak.reduce
                return [Offer(STORED, fused, seconds, result.nbytes)]
        arithmetic, extra_bytes = self._arithmetic(op, result, types)
        weight_bytes = sum(type_.nbytes for type_, each in zip(types, operands, strict=True) if each.fixed)
        cold = min(weight_bytes, read)
        # A weight is read once per run, so it comes from memory.
        traffic = cold / self._profile.bytes_per_second.memory + self._moving(read - cold + result.nbytes)
        seconds = self._profile.launch_seconds + max(arithmetic, traffic) + self._copying(extra_bytes)
        return [Offer(STORED, stored, seconds, read + result.nbytes + 2 * extra_bytes, isinstance(op, Patches))]

    def _moving(self, count: int) -> float:
        speeds = self._profile.bytes_per_second
        return count / (speeds.cache if count <= self._profile.cache_bytes else speeds.memory)

    def _copying(self, count: int) -> float:
        """A transposed copy that XLA inserts to feed a library kernel."""
        if not count:
            return 0
        return self._profile.launch_seconds + 2 * self._moving(count) + count / self._profile.bytes_per_second.transpose

    def _reordering(self, perm: Sequence[int], x: TensorType) -> float:
        wide = [axis for axis in perm if x.shape[axis] != 1]
        if wide == sorted(wide):
            return 0
        seconds = x.nbytes / self._profile.bytes_per_second.transpose
        return seconds / 4 if wide[-1] == max(wide) else seconds

    def _arithmetic(self, op: Op, result: TensorType, types: Sequence[TensorType]) -> tuple[float, int]:
        """The seconds that a kernel computes for, and the bytes that must be copied into its layout."""
        flops = op.flops(result, *types)
        slowdowns = self._profile.dtype_slowdown
        slowdown: float = getattr(slowdowns, result.dtype.name, slowdowns.other)
        match op:
            case Dot():
                share, copied = self._dot(op, result, *types)
                return slowdown * flops / (self._peak.dot * share), copied
            case Conv():
                peak, copied = self._conv(op, result, *types)
                return slowdown * flops / peak, copied
            case Pool():
                return flops / self._peak.pool, 0
            case OverAxes():
                passes = 2 if isinstance(op, LayerNorm) or op.kind == "softmax" else 1
                return flops / self._peak.elementwise + passes * result.size / self._peak.reduce, 0
        return flops / self._peak.reduce, 0

    def _dot(self, op: Dot, result: TensorType, a: TensorType, b: TensorType) -> tuple[float, int]:
        dims = dict(zip((*op.left, *op.right), static((*a.shape, *b.shape)), strict=True))
        rows, columns, depth = (math.prod(dims[label] for label in group) for group in (op.rows, op.columns, op.summed))
        half = self._profile.half_peak
        share = _share(rows, half.dot_rows) * _share(columns, half.dot_columns) * _share(depth, half.dot_depth)
        copied = sum(
            x.nbytes for x, labels in ((a, op.left), (b, op.right)) if not operand_is_direct(op, labels, x.shape)
        )
        # The library wants the summed axes last on the left and first on the right; it can pack the other order.
        if rows == 1 and op.right and op.right[-1] in op.summed and not op.batch:
            copied += b.nbytes
        if rows > 1 and depth > 1 and op.left[-1] not in op.summed:
            share *= 0.9
        return share, copied + (0 if result_is_direct(op, result.shape) else result.nbytes)

    def _conv(self, op: Conv, result: TensorType, x: TensorType, kernel: TensorType) -> tuple[float, int]:
        last = x.rank - 1
        copied = 0 if op.layout[1] == last else x.nbytes + result.nbytes
        if op.kernel_layout[:2] != (last, last - 1):
            copied += kernel.nbytes
        if op.groups > 1:
            return self._peak.grouped_conv, copied
        features = max(1, static(result.shape)[op.layout[1]])
        half = self._profile.half_peak
        share = _share(result.size // features, half.conv_rows) * _share(kernel.size // features, half.conv_depth)
        return self._peak.conv * share * _share(features, half.dot_columns), copied
