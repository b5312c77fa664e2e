"""Norms, and the ops that XLA runs far below the speed of memory, become kernels."""

from collections.abc import Sequence
from dataclasses import replace

from egraph.core.sketch import Sketch
from egraph.rules.kernels.family import FAMILY, with_channels_last
from egraph.rules.shapes import inverse
from tensor_ir import build
from tensor_ir.dims import at_most, is_static, product, static
from tensor_ir.fold import compact_weight
from tensor_ir.graph import Node
from tensor_ir.ops.base import permute
from tensor_ir.ops.composite import LayerNorm, LogSoftmax, RmsNorm, Softmax
from tensor_ir.ops.kernels.rows import GroupNormKernel, NormKernel, PlainKernel
from tensor_ir.ops.movement import Concat, Transpose, moves_only_units
from tensor_ir.ops.reduction import Cumulative, Reduce, TopK
from tensor_ir.ops.window import Pool, Sweep, channels_first, channels_last
from tensor_ir.types import FLOAT32, FLOAT64

_FEW_ELEMENTS = 1 << 12
_FEW_TRANSPOSED = 1 << 16
"""XLA moves so few about as fast, and offering a kernel for them would only widen the search."""
_SHORT_ROW = 16
"""XLA selects from rows this short, as it does a single element, with whole vectors."""


def _moved_last(x: Node, axes: Sequence[int]) -> tuple[Node, tuple[int, ...]]:
    """With those axes last, and the permutation that undoes that."""
    order = [*(axis for axis in range(x.rank) if axis not in axes), *axes]
    return build.transpose(x, order), inverse(order)


@FAMILY.rule(
    "(layer_norm|rms_norm|softmax|log_softmax:op x)",
    exact=False,
    fires=lambda s: build.apply(LayerNorm((0, 2), 1e-5), s.x("2 a 3")),
    holds_back=lambda s: build.apply(RmsNorm((1,), 1e-5), s.x("a 3", FLOAT64)),
)
def norm_kernel(op: LayerNorm | RmsNorm | Softmax | LogSoftmax, x: Node) -> Node | None:
    """norm(x) = a kernel that makes all its passes over a row while that is in cache, and likewise softmax"""
    if x.dtype != FLOAT32 or not op.axes:
        return None
    moved, back = _moved_last(x, op.axes)
    kept = x.rank - len(op.axes)
    rows = build.reshape(moved, (*moved.shape[:kept], product(moved.shape[kept:])))
    if isinstance(op, Softmax | LogSoftmax):
        result = Node(PlainKernel(replace(op, axes=(kept,))), [rows])
    else:
        result = Node(NormKernel(type(op) is LayerNorm, op.epsilon), [rows])
    return build.transpose(build.reshape(result, moved.shape), back)


def _group_norm(s: Sketch, shape: str) -> Node:
    grouped = s.reshape(s.x("b 6 3 5"), shape)
    return s.reshape(build.apply(LayerNorm((2,), 1e-5), grouped), "b 6 3 5")


@FAMILY.rule(
    "(reshape grouped@(layer_norm:op (reshape x)))",
    "grouped@(layer_norm:op x)",
    exact=False,
    fires=lambda s: _group_norm(s, "b 3 30"),
    holds_back=lambda s: _group_norm(s, "b 5 18"),
)
def group_norm_kernel(root: Node, op: LayerNorm, grouped: Node, x: Node) -> Node | None:
    """group_norm(x) = a kernel on x with its channels last, and likewise the instance norm"""
    if x.dtype != FLOAT32 or x.rank < 3 or root.shape != x.shape or not op.axes:
        return None
    if root is grouped and op.axes == tuple(range(1, x.rank - 1)) and is_static(x.shape[-1:]):
        return Node(GroupNormKernel(static(x.shape[-1:])[0], op.epsilon), [x]) if x.shape[-1] else None
    # Over the last of three axes alone, it is far more likely a sequence's layer norm.
    if op.axes != tuple(range(2, grouped.rank)) or (root is grouped and x.rank == 3):
        return None
    if grouped.shape[0] != x.shape[0] or not is_static((grouped.shape[1], x.shape[1])):
        return None
    groups, channels = static((grouped.shape[1], x.shape[1]))
    if not groups or channels % groups:
        return None
    kernel = GroupNormKernel(groups, op.epsilon)
    return with_channels_last(x, channels_first(x.rank), lambda image: Node(kernel, [image]))


@FAMILY.rule(
    "(pool:op x)",
    exact=False,
    fires=lambda s: build.apply(Pool("mean_inside", (Sweep(), Sweep(), Sweep(3, 2, 1, 2))), s.x("b c 5")),
    holds_back=lambda s: build.apply(Pool("max", (Sweep(2), Sweep(), Sweep(3))), s.x("2 c 5")),
)
def pool_kernel(op: Pool, x: Node) -> Node | None:
    """pool(x) = a kernel on x with its channels last, which visits only the taps that lie inside x"""
    if x.rank < 3:
        return None
    layout = channels_last(x.rank) if op.sweeps[-1] == Sweep() else channels_first(x.rank)
    kernel = PlainKernel(replace(op, sweeps=permute(op.sweeps, permute(layout, inverse(channels_last(x.rank))))))
    return with_channels_last(x, layout, lambda image: Node(kernel, [image])) if kernel.runs(x.tensor) else None


def _last_axes_first(op: Reduce, x: Node) -> Node | None:
    """The kernel takes only adjacent axes. It reduces the last run of them, which leaves little for the others."""
    start = max(axis for axis in op.axes if axis - 1 not in op.axes)
    kernel = PlainKernel(replace(op, axes=tuple(axis for axis in op.axes if axis >= start)))
    rest = replace(op, axes=tuple(axis for axis in op.axes if axis < start))
    return build.apply(rest, Node(kernel, [x])) if kernel.runs(x.tensor) else None


@FAMILY.rule(
    "(reduce|cumulative|top_k|transpose|concat:op *operands)",
    exact=False,
    fires=lambda s: build.reduce("mean", build.transpose(s.x("b 100 800"), (0, 2, 1)), [1]),
    holds_back=lambda s: build.reduce("prod", s.x("2 3 800"), [0, 2]),
)
def memory_kernel(
    root: Node, op: Reduce | Cumulative | TopK | Transpose | Concat, operands: Sequence[Node]
) -> Node | None:
    """reduce(x), cumsum(x), top_k(x), transpose(x) and concat(x, y) = kernels that run at the speed of memory"""
    x, kernel = operands[0], PlainKernel(op)
    few = _FEW_TRANSPOSED if isinstance(op, Transpose) else _FEW_ELEMENTS
    if all(at_most(product(each.shape), few) for each in (root, x)):
        return None
    if not kernel.runs(x.tensor):
        return _last_axes_first(op, x) if isinstance(op, Reduce) and op.axes else None
    if isinstance(op, TopK) and (op.count == 1 or at_most(x.shape[op.axis], _SHORT_ROW)):
        return None
    if isinstance(op, Transpose) and (moves_only_units(op.perm, x.shape) or compact_weight(x) is not None):
        return None
    return Node(kernel, operands)
