"""Winograd's convolution of a 3x3 kernel: each tile of `tile` squared results takes (tile + 2) squared multiplications.

The tile and the kernel are read as polynomials, which are multiplied by way of their values at a few points.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, reduce
from typing import NamedTuple

import numpy as np

from tensor_ir import build
from tensor_ir.graph import Node
from tensor_ir.ops.base import require
from tensor_ir.ops.composite import Composite
from tensor_ir.ops.control import Store
from tensor_ir.ops.dot import Dot
from tensor_ir.ops.window import Sweep
from tensor_ir.types import Array, TensorType

WINDOW = 3

_POINTS = {2: (0, 1, -1), 4: (0, 1, -1, 2, -0.5)}
"""Infinity is the last point of each. With -1/2 in place of the usual -2, the rounding error is about half."""
TILES = tuple(_POINTS)


class Transforms(NamedTuple):
    input: Array
    kernel: Array
    output: Array


@cache
def transforms(tile: int) -> Transforms:
    points = np.array(_POINTS[tile], float)
    others = [np.delete(points, index) for index in range(len(points))]
    bases = [np.append(np.poly(roots)[::-1], 0) for roots in others]
    scales = [np.prod(point - roots) for point, roots in zip(points, others, strict=True)]

    def powers(count: int) -> Array:
        return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])

    kernel = powers(WINDOW) / np.array([*scales, 1])[:, None]
    return Transforms(np.vstack([*bases, np.poly(points)[::-1]]), kernel, powers(tile).T)


def _combine(matrix: Array, terms: list[Node], axis: int) -> Node:
    """Each row's weighted sum of the terms, along `axis`, where they have size 1. It compiles to one plain loop."""
    shape = [len(matrix) if each == axis else 1 for each in range(terms[0].rank)]
    weights = (build.constant(column.reshape(shape), terms[0].dtype) for column in matrix.T)
    return reduce(build.add, map(build.mul, terms, weights))


@dataclass(frozen=True)
class _Transform(Composite, kind=None):
    tile: int

    @property
    def side(self) -> int:
        require(self.tile in TILES, "{} has no tile of {}", self.name, self.tile)
        return self.tile + WINDOW - 1


@dataclass(frozen=True)
class WinogradInput(_Transform, kind="winograd_input"):
    """From a padded (batch, height, width, channels) to (point, batch, tile row, tile column, channels)."""

    def infer(self, x: TensorType) -> TensorType:
        require(x.rank == 4, "{} does not fit {}", self, x)
        counts = ((length - self.side) // self.tile + 1 for length in x.shape[1:3])
        return x.with_shape((self.side**2, x.shape[0], *counts, x.shape[3]))

    def expand(self, x: Node) -> Node:
        shape, matrix = self.infer(x.tensor).shape, transforms(self.tile).input
        x = build.reshape(x, (1, 1, *x.shape))
        rows = [build.slice_axis(x, 3, start, shape[2], self.tile) for start in range(self.side)]
        x = Node(Store(), [_combine(matrix, rows, 0)])
        columns = [build.slice_axis(x, 4, start, shape[3], self.tile) for start in range(self.side)]
        return build.reshape(_combine(matrix, columns, 1), shape)


@dataclass(frozen=True)
class WinogradOutput(_Transform, kind="winograd_output"):
    """From (point, batch, tile row, tile column, channels) to (batch, height, width, channels)."""

    def infer(self, x: TensorType) -> TensorType:
        require(x.rank == 5 and x.shape[0] == self.side**2, "{} does not fit {}", self, x)
        return x.with_shape((x.shape[1], x.shape[2] * self.tile, x.shape[3] * self.tile, x.shape[4]))

    def expand(self, x: Node) -> Node:
        shape, matrix = self.infer(x.tensor).shape, transforms(self.tile).output
        _, batch, rows, columns, channels = x.shape
        x = build.reshape(x, (self.side, self.side, batch, rows, 1, columns, 1, channels))
        x = Node(Store(), [_combine(matrix, [build.slice_axis(x, 1, point, 1) for point in range(self.side)], 6)])
        return build.reshape(_combine(matrix, [build.slice_axis(x, 0, p, 1) for p in range(self.side)], 4), shape)


def through_tiles(x: Node, weights: Node, sweeps: Sequence[Sweep], tile: int) -> Node:
    """The convolution of a channels-last x with a transformed kernel, which is (point, channels, features)."""
    lengths = [sweep.positions(length) for sweep, length in zip(sweeps, x.shape[1:3], strict=True)]
    high = (sweep.high + -length % tile for sweep, length in zip(sweeps, lengths, strict=True))
    padded = build.pad(x, (0, *(sweep.low for sweep in sweeps), 0), (0, *high, 0))
    products = build.apply(Dot.of("pbyxc", "pco", "pbyxo"), build.apply(WinogradInput(tile), padded), weights)
    shape = (x.shape[0], *lengths, weights.shape[-1])
    return build.slice_(build.apply(WinogradOutput(tile), products), [0] * 4, shape, [1] * 4)
