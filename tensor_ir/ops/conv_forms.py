"""The parts of other ways to convolve. Each reads a channels-last input that is already padded."""

from dataclasses import dataclass
from functools import reduce

from tensor_ir import build
from tensor_ir.dims import Dim, product
from tensor_ir.graph import Node
from tensor_ir.ops.base import require
from tensor_ir.ops.composite import Composite
from tensor_ir.ops.window import Sweep, taps
from tensor_ir.types import TensorType


@dataclass(frozen=True)
class _Tapped(Composite, abstract=True):
    sweeps: tuple[Sweep, ...]

    def _shape(self, x: TensorType) -> tuple[Dim, ...]:
        require(x.rank == len(self.sweeps) + 2, "{} does not fit {}", self, x)
        counts = (sweep.positions(dim) for sweep, dim in zip(self.sweeps, x.shape[1:-1], strict=True))
        return (x.shape[0], *counts, x.shape[-1])

    def _taps(self, x: Node) -> list[Node]:
        return [build.apply(tap, x) for tap in taps((Sweep(), *self.sweeps, Sweep()), self._shape(x.tensor))]


@dataclass(frozen=True)
class ShiftedSum(_Tapped):
    """A depthwise convolution as one multiply-add per tap. The kernel is (taps, channels)."""

    arity = 2

    def infer(self, x: TensorType, kernel: TensorType) -> TensorType:
        return x.with_shape(self._shape(x))

    def expand(self, x: Node, kernel: Node) -> Node:
        terms = (build.mul(tap, build.slice_axis(kernel, 0, row, 1)) for row, tap in enumerate(self._taps(x)))
        return reduce(build.add, terms)

    def flops(self, result: TensorType, *operands: TensorType) -> int:
        return 2 * result.size * operands[1].size // max(1, result.with_shape(result.shape[-1:]).size)


@dataclass(frozen=True)
class Patches(_Tapped):
    """Each window's elements side by side on the last axis, tap after tap."""

    def infer(self, x: TensorType) -> TensorType:
        *outer, channels = self._shape(x)
        return x.with_shape((*outer, channels * product(sweep.size for sweep in self.sweeps)))

    def expand(self, x: Node) -> Node:
        return build.concat(self._taps(x), x.rank - 1)
