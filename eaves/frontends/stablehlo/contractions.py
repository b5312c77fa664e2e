"""Matmuls, convolutions and reductions."""

import math
from functools import reduce

from jax.extend.mlir.dialects import stablehlo

from eaves.frontends.stablehlo.elementwise import uniform_value
from eaves.frontends.stablehlo.movement import reversed_axes
from eaves.frontends.stablehlo.step import HloOp, converts
from tensor_ir import build
from tensor_ir.dims import is_static, static
from tensor_ir.graph import Node
from tensor_ir.ops.dot import Dot
from tensor_ir.ops.reduction import Cumulative, neutral_element
from tensor_ir.ops.window import Conv, Pool, Sweep, taps
from tensor_ir.types import BOOL, INT32, is_float

_MAX_WINDOW = 1024
"""Folding a pool of constants takes memory for each tap."""

_REDUCERS = {"add": "sum", "multiply": "prod", "maximum": "max", "minimum": "min"}
_BOOLEAN_REDUCERS = {"or": "max", "add": "max", "maximum": "max", "and": "min", "multiply": "min", "minimum": "min"}


def _factors(step: HloOp) -> list[Node] | None:
    """The operands in the result's type. On XLA a matmul that widens as it sums is quicker left as it is."""
    widens = any(x.dtype != step.dtype for x in step.operands)
    if not step.plain or step.dtype == BOOL or (widens and not step.decomposes):
        return None
    if any(x.dtype != step.dtype and x.dtype.itemsize >= step.dtype.itemsize for x in step.operands):
        return None
    return [build.convert(x, step.dtype) for x in step.operands]


@converts("dot_general", "dot")
def _dot(step: HloOp) -> Node | None:
    if (factors := _factors(step)) is None or step.attribute("algorithm") is not None:
        return None
    a, b = factors
    if step.name == "dot":
        return build.matmul(a, b)
    numbers = stablehlo.DotDimensionNumbers(step.attribute("dot_dimension_numbers"))
    shared = dict(
        zip(
            [*numbers.rhs_batching_dimensions, *numbers.rhs_contracting_dimensions],
            [*numbers.lhs_batching_dimensions, *numbers.lhs_contracting_dimensions],
            strict=True,
        )
    )
    right = [shared.get(axis, a.rank + axis) for axis in range(b.rank)]
    rows = [axis for axis in range(a.rank) if axis not in shared.values()]
    result = [*numbers.lhs_batching_dimensions, *rows, *(label for label in right if label >= a.rank)]
    return build.apply(Dot.of(range(a.rank), right, result), a, b)


@converts("convolution")
def _convolution(step: HloOp) -> Node | None:
    if (factors := _factors(step)) is None or not is_float(step.dtype) or step.number("batch_group_count") != 1:
        return None
    x, kernel = factors
    numbers = stablehlo.ConvDimensionNumbers(step.attribute("dimension_numbers"))
    layout = (numbers.input_batch_dimension, numbers.input_feature_dimension, *numbers.input_spatial_dimensions)
    wanted = (numbers.output_batch_dimension, numbers.output_feature_dimension, *numbers.output_spatial_dimensions)
    window_axes = numbers.kernel_spatial_dimensions
    kernel_layout = (numbers.kernel_output_feature_dimension, numbers.kernel_input_feature_dimension, *window_axes)
    window, ones = [kernel.shape[axis] for axis in window_axes], [1] * len(window_axes)
    padding, spread = step.padding(len(window)), step.numbers("lhs_dilation", ones)
    if not window or not is_static(window) or 0 in (*x.shape, *kernel.shape) or min(map(min, padding)) < 0:
        return None
    flags = step.numbers("window_reversal", [0] * len(window))
    kernel = reversed_axes(kernel, [axis for axis, flag in zip(window_axes, flags, strict=True) if flag])
    strides, dilations = step.numbers("window_strides", ones), step.numbers("rhs_dilation", ones)
    sweeps = tuple(map(Sweep, static(window), strides, *zip(*padding, strict=True), dilations))
    if step.decomposes:  # ONNX has one layout.
        x, kernel = build.transpose(x, layout), build.transpose(kernel, kernel_layout)
        layout = kernel_layout = tuple(range(x.rank))
    op = Conv(
        sweeps, step.number("feature_group_count"), layout, kernel_layout, () if spread == ones else tuple(spread)
    )
    return build.transpose(build.apply(op, x, kernel), (layout[wanted.index(axis)] for axis in range(x.rank)))


def _reducer(step: HloOp) -> str | None:
    """What a region of one op on its two arguments computes, if the reduction starts from that op's neutral value.

    XLA may fold any other first value in once or many times.
    """
    body = step.op.regions[0].blocks[0]
    ops = [view.operation for view in body]
    if len(step.operands) != 2 or len(ops) != 2 or not step.plain or step.operands[0].dtype != step.dtype:
        return None
    combine, end = ops
    if set(combine.operands) != set(body.arguments) or list(end.operands) != list(combine.results):
        return None
    reducer = (_BOOLEAN_REDUCERS if step.dtype == BOOL else _REDUCERS).get(combine.name.removeprefix("stablehlo."))
    return reducer if reducer and uniform_value(step.operands[1]) == neutral_element(reducer, step.dtype) else None


@converts("reduce")
def _reduce(step: HloOp) -> Node | None:
    if (reducer := _reducer(step)) is None:
        return None
    x, axes = step.operands[0], step.numbers("dimensions")
    x = build.convert(x, INT32) if step.decomposes and x.dtype == BOOL else x
    return build.convert(build.squeeze(build.reduce(reducer, x, axes), axes), step.dtype)


@converts("reduce_window")
def _reduce_window(step: HloOp) -> Node | None:
    x = step.operands[0]
    ones, padding = [1] * x.rank, step.padding(x.rank)
    if (reducer := _reducer(step)) is None or not x.rank or step.dtype == BOOL:
        return None
    if step.numbers("base_dilations", ones) != ones or min(map(min, padding)) < 0:
        return None
    sizes, strides = step.numbers("window_dimensions"), step.numbers("window_strides", ones)
    sweeps = tuple(map(Sweep, sizes, strides, *zip(*padding, strict=True), step.numbers("window_dilations", ones)))
    swept = [axis for axis, sweep in enumerate(sweeps) if sweep != Sweep()]
    running = [axis for axis in swept if sweeps[axis] == Sweep(sizes[axis], low=x.shape[axis] - 1)]
    if len(swept) == 1 and running and sizes[swept[0]] == x.shape[swept[0]] and not step.decomposes:
        return build.apply(Cumulative(reducer, swept[0]), x)
    if reducer not in ("max", "sum") or math.prod(sizes) > _MAX_WINDOW:
        return None
    pooled = build.apply(Pool(reducer, sweeps), x)
    if not step.decomposes:
        return pooled
    # The ONNX writer has no pools.
    padded = build.pad(x, (low for low, _ in padding), (high for _, high in padding), step.operands[1])
    slices = (build.slice_(padded, tap.starts, tap.sizes, tap.steps) for tap in taps(sweeps, pooled.shape))
    return reduce(lambda a, b: build.call("add" if reducer == "sum" else "max", a, b), slices)
