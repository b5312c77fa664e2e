"""The convolutions and matmuls of quantized models."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tensor_ir import build
from tensor_ir.dims import Dim, is_static, static
from tensor_ir.graph import Node
from tensor_ir.ops.base import Op, Trait, require
from tensor_ir.ops.byte_dot import INT8
from tensor_ir.ops.kernels.epilogue import Kernel, KernelWithEpilogue
from tensor_ir.ops.kernels.matmul import convolved, swept, tap_count
from tensor_ir.ops.kernels.packing import PANEL, panels
from tensor_ir.ops.window import Sweep
from tensor_ir.types import FLOAT32, INT32, DType, TensorType

QUAD = 4
"""The steps of the depth that lie together for each column."""
BYTES = (INT8, np.dtype(np.uint8))


@dataclass(frozen=True)
class ByteKernel(KernelWithEpilogue, kind="byte_kernel"):
    """float32(conv(x - zero, w - zeros) + offsets), summed exactly in int32. Without sweeps it is a matmul.

    The operands are x and its one zero point, both in 8 bits; w as (groups, panels, quads, PANEL, QUAD) in int8; and
    rows of (groups, all columns): the sum of each column of w, the offsets and, if w has any, its zero points.
    """

    sweeps: tuple[Sweep, ...]
    groups: int
    columns: int
    small: bool = False
    """Whether two neighbouring products always add up within 16 bits, which some processors do faster."""

    def infer_core(self, x: TensorType, zero: TensorType, packed: TensorType, by_column: TensorType) -> TensorType:
        result = swept(x, self.sweeps, self.groups * self.columns)
        require(is_static(x.shape[-1:]) and self.groups > 0 and (self.sweeps or self.groups == 1), "{} on {}", self, x)
        channels, spare = divmod(static(x.shape[-1:])[0], self.groups)
        quads = (tap_count(self.sweeps) * channels + QUAD - 1) // QUAD
        fits = x.dtype in BYTES and zero == x.with_shape(()) and not spare and by_column.shape[:1] in ((2,), (3,))
        fits = fits and packed == TensorType(INT8, (self.groups, panels(self.columns), quads, PANEL, QUAD))
        fits = fits and by_column == TensorType(INT32, (by_column.shape[0], self.groups, panels(self.columns) * PANEL))
        require(fits, "cannot convolve {} with {}", x, packed)
        return TensorType(FLOAT32, result.shape)

    def expand_core(self, x: Node, zero: Node, packed: Node, by_column: Node) -> Node:
        def part(whole: Node, start: int, rows: Dim) -> Node:
            return build.slice_(whole, (start, 0, 0), (rows, self.groups, self.columns), (1, 1, 1))

        steps = build.reshape(build.transpose(packed, (2, 4, 0, 1, 3)), (packed.shape[2] * QUAD, *by_column.shape[1:]))
        matrix = build.convert(part(steps, 0, tap_count(self.sweeps) * (x.shape[-1] // self.groups)), INT32)
        matrix = build.sub(matrix, part(by_column, 2, 1)) if by_column.shape[0] == 3 else matrix
        sums = convolved(build.sub(build.convert(x, INT32), build.convert(zero, INT32)), matrix, self.sweeps)
        return build.convert(build.add(sums, build.reshape(part(by_column, 1, 1), sums.shape[-1:])), FLOAT32)


@dataclass(frozen=True)
class QuantizeKernel(Kernel, kind="quantize_kernel"):
    """round(x / scale) + zero, clamped to the range of `to`. The scale and the zero point are one number each."""

    traits = Trait.ROUNDS | Trait.DECIDES
    to: DType

    def transposed(self, perm: Sequence[int]) -> Op:
        return self

    def infer(self, x: TensorType, scale: TensorType, zero: TensorType) -> TensorType:
        fits = self.to in BYTES and x.dtype == FLOAT32 and scale == zero == x.with_shape(())
        require(fits, "cannot quantize {} to {}", x, self.to)
        return TensorType(self.to, x.shape)

    def expand(self, x: Node, scale: Node, zero: Node) -> Node:
        steps, limits = build.add(build.call("round", build.div(x, scale)), zero), np.iinfo(self.to)
        return build.convert(build.call("clamp", steps, limits.min, limits.max), self.to)


@dataclass(frozen=True)
class RequantizingKernel(Kernel, kind="requantizing_kernel"):
    """`QuantizeKernel`, with a scale of 1, of what `inner` gives for the operands. The floats are never stored."""

    traits = Trait.ROUNDS | Trait.DECIDES
    inner: ByteKernel
    to: DType
    zero: float

    def infer(self, *operands: TensorType) -> TensorType:
        require(isinstance(self.inner, ByteKernel) and not self.inner.epilogue.join, "{} is not known", self)
        require(self.to in BYTES, "cannot quantize to {}", self.to)
        return TensorType(self.to, self.inner.infer(*operands).shape)

    def expand(self, *operands: Node) -> Node:
        numbers = (build.constant(number, FLOAT32) for number in (1, self.zero))
        return QuantizeKernel(self.to).expand(self.inner.expand(*operands), *numbers)


@dataclass(frozen=True)
class QuantizedSumKernel(Kernel, kind="quantized_sum_kernel"):
    """`QuantizeKernel` of (a - its zero) * its scale + (b - its zero) * its scale, for bytes a and b.

    Each of the two comes with its zero and its scale, and the result's scale and zero come last.
    """

    to: DType

    def transposed(self, perm: Sequence[int]) -> Op:
        return self

    def infer(self, a: TensorType, *rest: TensorType) -> TensorType:
        numbers, number = (*rest[:2], *rest[3:]), TensorType(FLOAT32, ())
        fits = numbers == (number,) * 6 and {a.dtype, rest[2].dtype} <= set(BYTES) and a.shape == rest[2].shape
        require(fits, "{} cannot take {}", self.name, (a, *rest))
        return QuantizeKernel(self.to).infer(TensorType(FLOAT32, a.shape), number, number)

    def expand(self, *operands: Node) -> Node:
        terms = operands[:3], operands[3:6]
        a, b = (build.mul(build.sub(build.convert(x, FLOAT32), zero), scale) for x, zero, scale in terms)
        return QuantizeKernel(self.to).expand(build.add(a, b), *operands[6:])
