"""Matmuls and channels-last convolutions on packed weights."""

from dataclasses import dataclass

from tensor_ir import build
from tensor_ir.dims import Dim, is_static, product
from tensor_ir.graph import Node
from tensor_ir.ops.base import require
from tensor_ir.ops.conv_forms import ShiftedSum
from tensor_ir.ops.dot import Dot
from tensor_ir.ops.indexing import Gather
from tensor_ir.ops.kernels.epilogue import Epilogue, Kernel, KernelWithEpilogue
from tensor_ir.ops.kernels.packing import is_packed, unpack
from tensor_ir.ops.window import MAX_TAPS, Conv, Sweep, channels_last
from tensor_ir.ops.winograd import TILES, WINDOW, through_tiles
from tensor_ir.types import FLOAT32, INT32, TensorType

MAX_SWEEPS = 3


def swept(x: TensorType, sweeps: tuple[Sweep, ...], channels: Dim) -> TensorType:
    """The result of sliding over the axes before the last. Without sweeps, any number of axes may lead."""
    fits = len(sweeps) <= MAX_SWEEPS and (x.rank == len(sweeps) + 2 if sweeps else x.rank > 0)
    require(fits, "{} do not fit {}", sweeps, x)
    counts = tuple(sweep.positions(dim) for sweep, dim in zip(sweeps, x.shape[1:], strict=False))
    return x.with_shape((*x.shape[: -1 - len(sweeps)], *counts, channels))


def tap_count(sweeps: tuple[Sweep, ...]) -> Dim:
    return product(sweep.size for sweep in sweeps)


def convolved(x: Node, matrix: Node, sweeps: tuple[Sweep, ...]) -> Node:
    """By a kernel as (taps * channels of a group, groups, columns of a group). Without sweeps it is a matmul."""
    _, groups, columns = matrix.shape
    assert isinstance(groups, int)
    kernel = build.reshape(matrix, (*(sweep.size for sweep in sweeps), x.shape[-1] // groups, groups * columns))
    rows, count = range(x.rank - 1), len(sweeps)
    if not sweeps:
        return build.apply(Dot.of([*rows, "k"], "kn", [*rows, "n"]), x, kernel)
    return build.apply(Conv(sweeps, groups, channels_last(x.rank), (count + 1, count, *range(count))), x, kernel)


@dataclass(frozen=True)
class MatmulKernel(KernelWithEpilogue, kind="matmul_kernel"):
    """Sums over the last axis of its first operand."""

    columns: int

    def infer_core(self, x: TensorType, packed: TensorType) -> TensorType:
        require(x.rank and is_packed(packed, 1, x.shape[-1], self.columns), "cannot multiply {} by {}", x, packed)
        return swept(x, (), self.columns)

    def expand_core(self, x: Node, packed: Node) -> Node:
        return convolved(x, unpack(packed, 1, self.columns), ())


@dataclass(frozen=True)
class ConvKernel(KernelWithEpilogue, kind="conv_kernel"):
    """Each group has a matrix, with a row for each tap and channel, and `columns` columns."""

    sweeps: tuple[Sweep, ...]
    groups: int
    columns: int

    def infer_core(self, x: TensorType, packed: TensorType) -> TensorType:
        result, channels = swept(x, self.sweeps, self.groups * self.columns), x.shape[-1]
        fits = self.sweeps and self.groups > 0 and channels // self.groups * self.groups == channels
        fits = fits and is_packed(packed, self.groups, tap_count(self.sweeps) * (channels // self.groups), self.columns)
        require(fits, "cannot convolve {} with {}", x, packed)
        return result

    def expand_core(self, x: Node, packed: Node) -> Node:
        return convolved(x, unpack(packed, self.groups, self.columns), self.sweeps)


@dataclass(frozen=True)
class WinogradKernel(KernelWithEpilogue, kind="winograd_kernel"):
    """A 3x3 convolution. Each point of the transformed kernel has a matrix."""

    sweeps: tuple[Sweep, ...]
    tile: int
    columns: int

    @property
    def points(self) -> int:
        return (self.tile + WINDOW - 1) ** 2

    def infer_core(self, x: TensorType, packed: TensorType) -> TensorType:
        windows = [(sweep.size, sweep.stride, sweep.dilation) for sweep in self.sweeps]
        result = swept(x, self.sweeps, self.columns)
        fits = self.tile in TILES and windows == [(WINDOW, 1, 1)] * 2
        require(fits and is_packed(packed, self.points, x.shape[-1], self.columns), "{} on {} and {}", self, x, packed)
        return result

    def expand_core(self, x: Node, packed: Node) -> Node:
        weights = build.transpose(unpack(packed, self.points, self.columns), (1, 0, 2))
        return through_tiles(x, weights, self.sweeps, self.tile)


@dataclass(frozen=True)
class DepthwiseKernel(KernelWithEpilogue, kind="depthwise_kernel"):
    """The weights are (taps, channels)."""

    sweeps: tuple[Sweep, ...]

    def infer_core(self, x: TensorType, taps: TensorType) -> TensorType:
        fits = self.sweeps and taps == x.with_shape((tap_count(self.sweeps), *x.shape[-1:]))
        require(fits and is_static(taps.shape), "cannot convolve {} with {}", x, taps)
        return swept(x, self.sweeps, x.shape[-1])

    def expand_core(self, x: Node, taps: Node) -> Node:
        if taps.tensor.with_shape(taps.shape[:1]).size > MAX_TAPS:
            return convolved(x, build.reshape(taps, (*taps.shape, 1)), self.sweeps)
        return ShiftedSum.of_padded(x, taps, self.sweeps)


@dataclass(frozen=True)
class BottleneckKernel(KernelWithEpilogue, kind="bottleneck_kernel"):
    """A depthwise convolution between two matmuls, either of which may be left out, computed a line at a time.

    Its operands are the input, and then each stage's other operands. The last stage's epilogue is this op's.
    """

    widen: MatmulKernel | None
    depthwise: DepthwiseKernel
    project: MatmulKernel | None

    @property
    def stages(self) -> list[MatmulKernel | DepthwiseKernel]:
        return [stage for stage in (self.widen, self.depthwise, self.project) if stage]

    def infer_core(self, x: TensorType, *operands: TensorType) -> TensorType:
        sweeps, stages = self.depthwise.sweeps, self.stages
        fits = len(sweeps) == 2 and sweeps[0].dilation == 1 and stages[-1].epilogue == Epilogue()
        fits = fits and not any(stage.epilogue.join for stage in stages)
        require(fits and len(operands) == sum(1 + stage.epilogue.arity for stage in stages), "{} on {}", self, x)
        for stage in stages:
            count = 1 + stage.epilogue.arity
            x, operands = stage.infer(x, *operands[:count]), operands[count:]
        return x

    def expand_core(self, x: Node, *operands: Node) -> Node:
        for stage in self.stages:
            count = 1 + stage.epilogue.arity
            x, operands = stage.expand(x, *operands[:count]), operands[count:]
        return x


@dataclass(frozen=True)
class GatherKernel(Kernel, kind="gather_kernel"):
    """Columns of a packed matrix, as rows: an embedding that is tied to a matmul's weights."""

    columns: int

    def infer(self, packed: TensorType, indices: TensorType) -> TensorType:
        fits = packed.rank == 3 and self.columns > 0 and is_packed(packed, 1, packed.shape[1], self.columns)
        require(fits and indices.dtype == INT32, "cannot gather {} from {}", indices, packed)
        return TensorType(FLOAT32, (*indices.shape, packed.shape[1]))

    def expand(self, packed: Node, indices: Node) -> Node:
        table = build.transpose(build.squeeze(unpack(packed, 1, self.columns), [1]), (1, 0))
        return build.apply(Gather(0), table, indices)
