"""The padded forms of the CPU kernels. They are told the true sizes, and skip what lies beyond them."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from lowering.kernels.calls import kernel_call
from lowering.kernels.partial import PartialKernel
from lowering.padding.forms import FORMS, applied, pads, pointwise
from lowering.padding.mixing import swept
from lowering.padding.values import Axis, Padded, Padder, Run, is_full, joined
from tensor_ir.dims import Dim, Shape, maximum
from tensor_ir.graph import Node
from tensor_ir.ops.base import permute
from tensor_ir.ops.composite import OverAxes
from tensor_ir.ops.kernels.attention import AttentionKernel, RotaryKernel
from tensor_ir.ops.kernels.epilogue import Kernel, KernelWithEpilogue
from tensor_ir.ops.kernels.integer import ByteKernel, QuantizedSumKernel, QuantizeKernel, RequantizingKernel
from tensor_ir.ops.kernels.matmul import (
    BottleneckKernel,
    ConvKernel,
    DepthwiseKernel,
    GatherKernel,
    MatmulKernel,
    WinogradKernel,
)
from tensor_ir.ops.kernels.recurrent import RecurrentKernel
from tensor_ir.ops.kernels.rows import GroupNormKernel, NormKernel, PlainKernel
from tensor_ir.ops.window import Pool


def _extent(axes: Iterable[Axis]) -> Dim:
    """How many places there are up to the last true one."""
    last: Dim = 0
    for size, room in (run for axis in axes for run in axis):
        last = last * room + size - 1
    return last + 1


def _limited(p: Padder, whole: Padded, limits: Sequence[Dim], period: int = 1) -> Padded | None:
    """The kernel within these limits, if it can be called so."""
    assert isinstance(whole.node.op, Kernel)
    sizes = p.vector(*(limit if p.span(limit).low > 0 else maximum(limit, 1) for limit in limits))
    node = Node(PartialKernel(whole.node.op, period), [*whole.node.inputs, sizes])
    return Padded(node, whole.axes) if p.kernels and kernel_call(node) else None


def _leading(p: Padder, whole: Padded, axes: Sequence[Axis]) -> Padded:
    """Up to the last true one of the rows or images that these axes count."""
    return (not all(map(is_full, axes)) and _limited(p, whole, [_extent(axes), 1])) or whole


def _by_rows(p: Padder, whole: Padded) -> Padded:
    """Without the padding between the sequences of a batch either."""
    *outer, (size, room) = joined(run for axis in whole.axes[:-1] for run in axis)
    return (size != room and _limited(p, whole, [_extent([tuple(outer)]) * size, size], room)) or whole


def _joinable(p: Padder, op: KernelWithEpilogue, operands: Sequence[Padded], count: int) -> list[Padded]:
    """With the first `count` axes alike in the first operand and in the tensor that the result is joined with."""
    if not op.epilogue.join:
        return list(operands)
    (x, other), _ = p.aligned([operands[0], operands[-1]], [range(count)] * 2)
    return [x, *operands[1:-1], other]


@pads(MatmulKernel, NormKernel)
def _rows(p: Padder, op: KernelWithEpilogue, shape: Shape, *given: Padded) -> Padded | None:
    operands = _joinable(p, op, given, len(shape) - 1)
    if not all(is_full(x.axes[-1]) for x in operands if x.axes):
        return None
    return _by_rows(p, applied(op, operands, (*operands[0].axes[:-1], p.axis(shape[-1]))))


@pads(ConvKernel, DepthwiseKernel, ByteKernel)
def _windows(p: Padder, op: ConvKernel | DepthwiseKernel | ByteKernel, shape: Shape, *given: Padded) -> Padded | None:
    if not op.sweeps:
        return _rows(p, op, shape, *given)
    x, *others = _joinable(p, op, given, 1)
    if not is_full(x.axes[-1]):
        return None
    fill, spatial = others[0].node if isinstance(op, ByteKernel) else 0, range(1, len(shape) - 1)
    x, sweeps, axes = swept(p, p.plain(x, *spatial), spatial, op.sweeps, shape, fill)
    axes[-1] = p.axis(shape[-1])
    if op.epilogue.join:
        for axis in spatial:
            others[-1] = p.resized(others[-1], axis, *axes[axis])
    return _leading(p, applied(replace(op, sweeps=sweeps), [x, *others], axes), axes[:1])


@pads(RequantizingKernel)
def _requantizing(p: Padder, op: RequantizingKernel, shape: Shape, *operands: Padded) -> Padded | None:
    if (floats := _windows(p, op.inner, shape, *operands)) is None:
        return None
    outer = floats.node.op
    inner = outer.inner if isinstance(outer, PartialKernel) else outer
    assert isinstance(inner, ByteKernel)
    op = replace(op, inner=inner)
    return Padded(
        Node(replace(outer, inner=op) if isinstance(outer, PartialKernel) else op, floats.node.inputs), floats.axes
    )


@pads(WinogradKernel, BottleneckKernel, GroupNormKernel)
def _images(p: Padder, op: KernelWithEpilogue, shape: Shape, *given: Padded) -> Padded | None:
    operands = _joinable(p, op, given, 1)
    if all(map(is_full, operands[0].axes[1:])) and (not op.epilogue.join or all(map(is_full, operands[-1].axes[1:]))):
        batch = operands[0].axes[:1]
        return _leading(p, applied(op, operands, (*batch, *map(p.axis, shape[1:]))), batch)
    return None


@pads(GatherKernel)
def _gather(p: Padder, op: GatherKernel, shape: Shape, table: Padded, indices: Padded) -> Padded:
    return _leading(p, applied(op, [table, indices], (*indices.axes, p.axis(shape[-1]))), indices.axes)


@pads(QuantizeKernel, QuantizedSumKernel)
def _quantize(p: Padder, op: Kernel, shape: Shape, *operands: Padded) -> Padded:
    whole = pointwise(p, op, shape, *operands)
    return _leading(p, whole, whole.axes)


@pads(RotaryKernel)
def _rotary(p: Padder, op: RotaryKernel, shape: Shape, *operands: Padded) -> Padded:
    whole = pointwise(p, op, shape, *operands)
    return _limited(p, whole, [_extent([axis]) for axis in whole.axes[:-1]]) or whole


@pads(AttentionKernel)
def _attention(p: Padder, op: AttentionKernel, shape: Shape, *given: Padded) -> Padded | None:
    (q, k, v, *mask), heads = given, range(len(shape) - 2)
    if not is_full(q.axes[-1]) or not is_full(v.axes[-1]) or p.span(k.size(-2)).low < 1:
        return None
    given = (q, *(p.plain(x, len(heads)) for x in (k, v)), *(p.plain(x, len(heads) + 1) for x in mask))
    labels = [[*heads, *last] for last in (("query", "depth"), ("key", "depth"), ("key", "feature"), ("query", "key"))]
    pairs = zip(given, labels, strict=False)
    shared = [[None if x.size(axis) == 1 else a for axis, a in enumerate(own)] for x, own in pairs]
    (q, k, v, *mask), _ = p.aligned(given, shared)
    if not op.fits(*(x.node.tensor for x in (q, k, v, *mask))):
        return None
    whole = applied(op, [q, k, v, *mask], permute((*q.axes[:-1], v.axes[-1]), op.perm))
    return _limited(p, whole, [*(_extent([axis]) for axis in q.axes[:-1]), k.size(-2)])


@pads(RecurrentKernel)
def _recurrent(p: Padder, op: RecurrentKernel, shape: Shape, *given: Padded) -> Padded | None:
    inputs, *others = given
    labels = [(None, "batch"), (), (), *[("batch",)] * (len(others) - 2)]
    (inputs, *others), _ = p.aligned([p.plain(inputs, 0), *others], labels)
    ((steps, room),), states = inputs.axes[0], len(others) - 2
    whole = applied(op, [inputs, *others], ((Run(steps + states, room + states),), inputs.axes[1], p.axis(shape[2])))
    return whole if steps == room else _limited(p, whole, [steps]) if p.span(steps).low > 0 else None


@pads(PlainKernel)
def _plain(p: Padder, op: PlainKernel, shape: Shape, *operands: Padded) -> Padded | None:
    result = FORMS[type(op.op)](p, op.op, shape, *operands)
    if result is None or not isinstance(inner := result.node.op, type(op.op)):
        return result
    kernel = PlainKernel(inner)
    if not kernel.runs(result.node.inputs[0].tensor):
        return result
    whole = Padded(Node(kernel, result.node.inputs), result.axes)
    if isinstance(inner, OverAxes):
        return _leading(p, whole, whole.axes[:-1])
    return _leading(p, whole, whole.axes[:1]) if isinstance(inner, Pool) else whole
