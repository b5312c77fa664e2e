"""A 3x3 convolution with 2.25 or 4 times fewer multiplications, for a kernel that grows 1.8 or 4 times."""

import numpy as np

from egraph.core.facts import Facts
from egraph.core.rule import Family, Stage
from egraph.core.sketch import Sketch
from egraph.rules.algorithm import is_plain, kernel_matrix
from egraph.rules.constants import may_reassociate
from tensor_ir import build
from tensor_ir.dims import is_static
from tensor_ir.fold import folded
from tensor_ir.graph import Node
from tensor_ir.ops.dot import Dot
from tensor_ir.ops.window import Conv, Sweep
from tensor_ir.ops.winograd import WINDOW, through_tiles, transforms
from tensor_ir.types import BOOL

FAMILY = Family("algorithm", Stage.SCHEDULE)

_MAX_KERNEL_BYTES = 1 << 28


def transformed_kernel(op: Conv, kernel: Node, tile: int) -> Node | None:
    """As (point, channels, features)."""
    matrix = kernel_matrix(op, kernel)
    taps = build.reshape(matrix, (WINDOW**2, matrix.shape[0] // WINDOW**2, matrix.shape[1]))
    spread = build.constant(np.kron(*[transforms(tile).kernel] * 2), kernel.dtype)
    return folded(Node(Dot.of("pt", "tco", "pco"), [spread, taps]), _MAX_KERNEL_BYTES)


def in_tiles(op: Conv, x: Node, kernel: Node, tile: int) -> Node | None:
    # On padded images each of XLA's passes would need a mask.
    weights = transformed_kernel(op, kernel, tile) if is_static(x.shape[1:]) else None
    return weights and through_tiles(x, weights, op.sweeps, tile)


def suits_winograd(root: Node, op: Conv, x: Node, facts: Facts) -> bool:
    windows = [(sweep.size, sweep.stride, sweep.dilation) for sweep in op.sweeps]
    if not is_plain(op) or op.groups != 1 or windows != [(WINDOW, 1, 1)] * 2 or not may_reassociate(x):
        return False
    # A mask's huge value would cancel against itself and spoil the rest of its tile, and whole sums would be a bit off.
    delicate = facts.may_be_masked(x) or facts.feeds_rounding(root)
    return is_static(root.shape[-1:]) and 0 not in root.shape and not delicate


def three_by_three(s: Sketch, masked: bool = False) -> Node:
    x = s.x("b 5 8 2")
    x = build.call("select", s.x("b 5 8 1", BOOL), x, -1e30) if masked else x
    return s.conv(x, s.w("3 2 3 3"), Sweep(3, 1, 1, 1), Sweep(3, 1, 2, 0), last=True)


@FAMILY.rule(
    "(conv:op x #kernel)", exact=False, fires=three_by_three, holds_back=lambda s: three_by_three(s, masked=True)
)
def winograd_2x2(root: Node, op: Conv, x: Node, kernel: Node, facts: Facts) -> Node | None:
    """conv(x, 3x3 kernel) = 16 matmuls between Winograd's transforms, for each 2x2 results"""
    return in_tiles(op, x, kernel, 2) if suits_winograd(root, op, x, facts) else None


@FAMILY.rule(
    "(conv:op x #kernel)", exact=False, fires=three_by_three, holds_back=lambda s: three_by_three(s, masked=True)
)
def winograd_4x4(root: Node, op: Conv, x: Node, kernel: Node, facts: Facts) -> Node | None:
    """conv(x, 3x3 kernel) = 36 matmuls between Winograd's transforms, for each 4x4 results"""
    return in_tiles(op, x, kernel, 4) if suits_winograd(root, op, x, facts) else None
