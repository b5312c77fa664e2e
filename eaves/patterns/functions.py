"""The ops that are not operators or methods of `Tensor`. An attribute left at None is whatever the model has."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

from eaves.patterns.steps import MOVE, PatternError
from eaves.patterns.tensor import (
    Axes,
    Operand,
    Tensor,
    apply,
    axes_of,
    axis_of,
    dim_of,
    elementwise,
    quotient,
    recording_of,
)
from tensor_ir import build, layout
from tensor_ir.dims import static
from tensor_ir.graph import Node
from tensor_ir.ops.base import require
from tensor_ir.ops.composite import LayerNorm, RmsNorm, Softmax
from tensor_ir.ops.dot import Dot
from tensor_ir.ops.indexing import Gather
from tensor_ir.ops.window import Conv, Sweep
from tensor_ir.types import FLOAT32, INT64


def _unary(function: str) -> Callable[[Tensor], Tensor]:
    def op(x: Tensor) -> Tensor:
        return elementwise(function, x)

    op.__name__ = op.__qualname__ = function
    return op


cos, erf, exp, is_nan, log, relu = map(_unary, ("cos", "erf", "exp", "is_nan", "log", "relu"))
rsqrt, sigmoid, sin, sqrt, tanh = map(_unary, ("rsqrt", "sigmoid", "sin", "sqrt", "tanh"))


def gelu(x: Tensor, *, approximate: bool = False) -> Tensor:
    """With erf or, if `approximate`, with tanh."""
    return elementwise("gelu_tanh" if approximate else "gelu", x)


def maximum(a: Operand, b: Operand) -> Tensor:
    return elementwise("max", a, b)


def minimum(a: Operand, b: Operand) -> Tensor:
    return elementwise("min", a, b)


def equal(a: Operand, b: Operand) -> Tensor:
    return elementwise("eq", a, b)


def clip(x: Tensor, low: Operand, high: Operand) -> Tensor:
    return elementwise("clamp", x, low, high)


def where(condition: Tensor, yes: Operand, no: Operand) -> Tensor:
    if isinstance(yes, Tensor) or isinstance(no, Tensor):
        return elementwise("select", condition, yes, no)
    model = recording_of([condition]).counterpart("select")
    return elementwise("select", condition, yes, no, dtype=model.dtype if model else FLOAT32)


def softmax(x: Tensor, axis: Axes = -1) -> Tensor:
    return apply("softmax", [x], lambda x: build.apply(Softmax(axes_of(axis, x.rank)), x))


def layer_norm(x: Tensor, axis: Axes = -1, epsilon: float | None = None) -> Tensor:
    """(x - mean) / sqrt(variance + epsilon). Multiply by the weight and add the bias yourself."""
    return _norm(LayerNorm, x, axis, epsilon)


def rms_norm(x: Tensor, axis: Axes = -1, epsilon: float | None = None) -> Tensor:
    """x / sqrt(mean(x * x) + epsilon). Multiply by the weight yourself."""
    return _norm(RmsNorm, x, axis, epsilon)


def _norm(kind: type[LayerNorm | RmsNorm], x: Tensor, axis: Axes, epsilon: float | None) -> Tensor:
    def make(node: Node) -> Node:
        number = _model_op(x, kind.kind, "epsilon").epsilon if epsilon is None else float(epsilon)
        return build.apply(kind(axes_of(axis, node.rank), number), node)

    return apply(kind.kind, [x], make)


def _model_op(beside: Tensor, kind: str, attribute: str) -> Any:
    node = recording_of([beside]).counterpart(kind)
    if node is None:
        raise PatternError(f"give {kind} its {attribute}: the pattern has no {kind} to take that from")
    return node.op


def einsum(equation: str, a: Operand, b: Operand) -> Tensor:
    """A contraction of two tensors, such as "bik,bjk->bij"."""
    operands, arrow, result = equation.replace(" ", "").partition("->")
    if not arrow or operands.count(",") != 1 or "." in equation:
        raise PatternError(f"einsum takes two operands, a result and no ellipsis, as in 'ik,jk->ij', not {equation!r}")
    left, right = operands.split(",")
    return apply("dot", [a, b], lambda a, b: build.apply(Dot.of(left, right, result), a, b))


def conv(
    x: Tensor,
    kernel: Operand,
    *,
    strides: Sequence[int] | None = None,
    padding: Sequence[tuple[int, int]] | None = None,
    dilations: Sequence[int] | None = None,
    groups: int | None = None,
) -> Tensor:
    """An NCHW input and an OIHW kernel, with any number of spatial axes, and no bias."""

    def make(node: Node, weights: Node) -> Node:
        plain, window = tuple(range(node.rank)), static(weights.shape[2:])
        model = recording_of([x]).counterpart("conv")
        like = model.op if model and isinstance(model.op, Conv) else Conv((Sweep(),) * len(window), 1, plain, plain)
        attributes: tuple[Sequence[Any], ...] = (
            window,
            strides or [sweep.stride for sweep in like.sweeps],
            padding if padding else [(sweep.low, sweep.high) for sweep in like.sweeps],
            dilations or [sweep.dilation for sweep in like.sweeps],
        )
        require(len(set(map(len, attributes))) == 1, "conv needs a stride, a padding and a dilation for each axis")
        axes = zip(*attributes, strict=True)
        sweeps = tuple(Sweep(size, step, low, high, gap) for size, step, (low, high), gap in axes)
        return build.apply(Conv(sweeps, groups or like.groups, plain, plain), node, weights)

    return apply("conv", [x, kernel], make)


def concat(tensors: Sequence[Operand], axis: int) -> Tensor:
    return apply("concat", tensors, lambda *parts: build.concat(parts, axis_of(axis, parts[0].rank)))


def split(x: Tensor, parts: int | Sequence[Any], axis: int) -> tuple[Tensor, ...]:
    """Into this many equal parts, or into parts of these sizes."""
    count = len(parts) if isinstance(parts, Sequence) else parts

    def part(index: int) -> Tensor:
        def make(node: Node) -> Node:
            along = axis_of(axis, node.rank)
            length = node.shape[along]
            sizes = list(map(dim_of, parts)) if isinstance(parts, Sequence) else [quotient(length, count)] * count
            starts = list(accumulate(sizes, initial=0))
            require(starts[-1] == length, "parts of {} do not make up axis {} of {}", sizes, along, node.type)
            return build.slice_axis(node, along, starts[index], sizes[index])

        return apply(MOVE, [x], make)

    return tuple(map(part, range(count)))


def broadcast_to(x: Tensor, shape: Sequence[Any]) -> Tensor:
    return apply(MOVE, [x], lambda node: build.broadcast(node, map(dim_of, shape)))


def pad(x: Tensor, widths: Sequence[tuple[int, int]], value: float = 0) -> Tensor:
    """`widths` has the amounts before and after, for every axis."""
    low, high = ([pair[side] for pair in widths] for side in (0, 1))
    return apply("pad", [x, value], lambda node, fill: build.pad(node, map(dim_of, low), map(dim_of, high), fill))


def take(x: Tensor, indices: Operand, axis: int = 0) -> Tensor:
    return apply("gather", [x, indices], lambda x, at: build.apply(Gather(axis_of(axis, x.rank)), x, at), INT64)


def layout_transform(x: Tensor, change: str) -> Tensor:
    """x in another layout, as in "NCHW->NHWC" or "NCHW->NCHW4c"."""
    parsed = layout.LayoutChange.parse(change)
    return apply(MOVE, [x], lambda node: layout.layout_transform(node, parsed))
