"""The geometry of the roofline plots. Before and after share their axes, their roof and their scale of areas."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from eaves.reporting.html.kernels import KernelRow, alike, kernels_of
from egraph.cost.pricing import Pricing
from tensor_ir import build
from tensor_ir.graph import Graph
from tensor_ir.types import FLOAT32, TensorType

_LARGEST_RADIUS, _SMALLEST_RADIUS = 22, 2.5
_CELL = 4
"""Kernels within a square of this many pixels share a dot, which bounds the size of the plot."""
_MOST_TICKS = 7
_FEWEST_DECADES = 2
_MARGIN = 0.25
"""In decades, around the outermost dots."""


@dataclass(frozen=True)
class Axis:
    """Logarithmic, from 10^low at the pixel `start` to 10^high at `end`."""

    low: float
    high: float
    start: int
    end: int

    @classmethod
    def around(cls, values: Sequence[float], start: int, end: int) -> "Axis":
        high = math.log10(max(values)) + _MARGIN
        return cls(min(math.log10(min(values)) - _MARGIN, high - _FEWEST_DECADES), high, start, end)

    def __call__(self, value: float) -> float:
        share = (math.log10(value) - self.low) / (self.high - self.low)
        return round(self.start + share * (self.end - self.start), 1)

    @property
    def ticks(self) -> list[float]:
        step = math.ceil((self.high - self.low + 1) / _MOST_TICKS)
        return [10.0**power for power in range(math.ceil(self.low), math.floor(self.high) + 1, step)]


@dataclass
class Point:
    x: float
    y: float
    slowest: KernelRow
    count: int = 0
    seconds: float = 0


class RooflinePlot:
    """Of the kernels that both compute and move bytes: the others have no place on logarithmic axes."""

    def __init__(self, kernels: Sequence[KernelRow], pricing: Pricing) -> None:
        best = [*kernels, *filter(can_plot, _probes(pricing))]
        self.peak = max(kernel.flops / kernel.seconds for kernel in best)
        self.bandwidth = max(kernel.bytes / kernel.seconds for kernel in best)
        ridge = self.peak / self.bandwidth
        self.x = Axis.around([ridge / 3, ridge * 3, *(kernel.flops / kernel.bytes for kernel in kernels)], 44, 428)
        rates = [self.peak, *(kernel.flops / kernel.seconds for kernel in kernels)]
        self.y = Axis.around(rates, 252, 22)
        left = max(10.0**self.x.low, 10.0**self.y.low / self.bandwidth)
        self.roof = [(self.x(at), self.y(min(self.peak, at * self.bandwidth))) for at in (left, ridge, 10**self.x.high)]

    def dots(self, kernels: list[KernelRow]) -> list[Point]:
        """The largest first, so that it hides none."""
        cells: dict[tuple[float, float], Point] = {}
        for kernel, count in alike([kernel for kernel in kernels if can_plot(kernel)]):
            x, y = self.x(kernel.flops / kernel.bytes), self.y(kernel.flops / kernel.seconds)
            dot = cells.setdefault((x // _CELL, y // _CELL), Point(x, y, kernel))
            dot.count += count
            dot.seconds += count * kernel.seconds
        return sorted(cells.values(), key=lambda dot: -dot.seconds)


def can_plot(kernel: KernelRow) -> bool:
    return kernel.flops > 0 and kernel.bytes > 0


def radius(seconds: float, most_seconds: float) -> float:
    return round(max(_SMALLEST_RADIUS, _LARGEST_RADIUS * math.sqrt(seconds / most_seconds)), 1)


def _probes(pricing: Pricing) -> list[KernelRow]:
    """The target at its best: a large matmul, and plain passes over arrays in and out of cache."""
    square = build.parameter("square", TensorType(FLOAT32, (8192, 8192)))
    arrays = [build.parameter(f"array{bits}", TensorType(FLOAT32, (1 << bits,))) for bits in range(16, 29)]
    outputs = (build.matmul(square, square), *(build.call("neg", array) for array in arrays))
    return kernels_of(Graph((square, *arrays), outputs), pricing)
