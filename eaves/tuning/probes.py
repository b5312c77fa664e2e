"""Small graphs whose times fix a profile. Each function gives the forms that the rules offer for one computation."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeAlias

import numpy as np

from egraph.cost.pricing import Pricing
from egraph.cost.profile import load_profile
from egraph.cost.roofline import Roofline
from egraph.extract.plan import plan
from egraph.rules import algorithm
from egraph.rules.winograd import in_tiles
from tensor_ir import build
from tensor_ir.dims import static
from tensor_ir.graph import Graph, Node
from tensor_ir.ops.attention import Attention
from tensor_ir.ops.byte_dot import INT8, ByteDot
from tensor_ir.ops.composite import LayerNorm, Softmax
from tensor_ir.ops.control import Store
from tensor_ir.ops.dot import Dot
from tensor_ir.ops.leaves import Parameter
from tensor_ir.ops.window import Conv, Pool, Sweep, channels_first, channels_last
from tensor_ir.ops.winograd import TILES
from tensor_ir.types import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, DType, TensorType

Forms: TypeAlias = dict[str, Node]
Probe: TypeAlias = Callable[[], Forms]

_MAX_ROWS_AFTER_WEIGHT = 128


def new_input(*shape: int, dtype: DType = FLOAT32, name: str = "x") -> Node:
    return build.parameter(name, TensorType(dtype, shape))


def new_weight(*shape: int, dtype: DType = FLOAT32) -> Node:
    return placeholder_weight(TensorType(dtype, shape))


def placeholder_weight(type_: TensorType) -> Node:
    """Its pages are never touched, and so take no memory: the stopwatch brings its own values."""
    return build.constant(np.zeros(static(type_.shape), type_.dtype))


def as_graph(value: Node) -> Graph:
    """With the barriers that a search would leave around it."""
    inputs = tuple(node for node in Graph((), (value,)).nodes if isinstance(node.op, Parameter))
    return plan(Graph(inputs, (value,)), Pricing(Roofline(load_profile("cpu")), {})).graph


def _activated(x: Node) -> Node:
    return build.call("max", x, 0)


def matmul(rows: int, depth: int, columns: int) -> Forms:
    x = new_input(rows, depth)
    forms = {
        "weight K by N": build.apply(Dot.of("ik", "kj", "ij"), x, new_weight(depth, columns)),
        "weight N by K": build.apply(Dot.of("ik", "jk", "ij"), x, new_weight(columns, depth)),
    }
    if 1 < rows <= _MAX_ROWS_AFTER_WEIGHT:
        forms["weight first"] = build.apply(
            Dot.of("jk", "ki", "ji"), new_weight(columns, depth), new_input(depth, rows)
        )
    return {name: _activated(form) for name, form in forms.items()}


def convolution(side: int, depth: int, features: int, window: int, stride: int = 1, groups: int = 1) -> Forms:
    sweeps = (Sweep(window, stride, window // 2, window // 2),) * 2
    op = Conv(sweeps, groups, channels_last(4), (3, 2, 0, 1))
    x, kernel = new_input(1, side, side, depth), new_weight(window, window, depth // groups, features)
    captures = {"root": build.apply(op, x, kernel), "op": op, "x": x, "kernel": kernel}
    rules = (algorithm.conv_as_patches, algorithm.grouped_conv_as_patches, algorithm.depthwise_conv_as_shifts)
    forms = {"channels last": build.apply(op, x, kernel)} | {rule.name: rule.apply(captures) for rule in rules}
    if (window, stride, groups) == (3, 1, 1):
        forms |= {f"winograd {tile}": in_tiles(op, x, kernel, tile) for tile in TILES}
    first = replace(op, layout=channels_first(4), kernel_layout=channels_first(4))
    plain = new_input(1, depth, side, side), new_weight(features, depth // groups, window, window)
    forms["channels first"] = build.apply(first, *plain)
    return {name: _activated(form) for name, form in forms.items() if form}


def attention(heads: int, length: int, depth: int) -> Forms:
    op = Attention(Dot.of("hik", "hkj", "hij"), Dot.of("hij", "hjd", "hid"))
    q, v = (new_input(heads, length, depth, name=name) for name in "qv")
    operands = q, new_input(heads, depth, length, name="k"), v
    return {"whole": build.apply(op, *operands), "by head": build.apply(replace(op, looped=1), *operands)}


def max_pool(side: int, channels: int, window: int, stride: int) -> Forms:
    sweep = Sweep(window, stride, window // 2, window // 2)
    op, x = Pool("max", (Sweep(), sweep, sweep, Sweep())), new_input(1, side, side, channels)
    forms = {"window": build.apply(op, x), "shifts": algorithm.max_pool_as_shifts.apply({"op": op, "x": x})}
    return {name: form for name, form in forms.items() if form}


def alone(make: Callable[[Node], Node], *shape: int, dtype: DType = FLOAT32) -> Probe:
    return lambda: {"only": make(new_input(*shape, dtype=dtype))}


def _square_matmul(x: Node) -> Node:
    op, weight = Dot.of("ik", "kj", "ij"), new_weight(512, 512, dtype=x.dtype)
    return build.apply(ByteDot(op) if x.dtype == INT8 else op, x, weight)


def _many_kernels(x: Node) -> Node:
    for _ in range(12):
        x = build.apply(LayerNorm((1,), 1e-5), build.matmul(x, new_weight(128, 128)))
    return x


def _loops() -> Iterator[Probe]:
    kinds: Sequence[Callable[[Node], Node]] = (
        lambda x: build.add(x, 1),
        lambda x: build.call("gelu", x),
        lambda x: build.transpose(x, (0, 3, 1, 2)),
        lambda x: build.transpose(x, (0, 2, 1, 3)),
        lambda x: build.apply(LayerNorm((3,), 1e-5), x),
        lambda x: build.apply(Softmax((3,)), x),
        lambda x: build.reduce("sum", x, (1, 2)),
        lambda x: build.reduce("max", Node(Store(), [build.concat([x, build.add(x, 1)], 3)]), (3,)),
    )
    yield from (alone(kind, 1, side, side, depth) for kind in kinds for side, depth in ((24, 192), (56, 256)))
    yield from (alone(kinds[0], megabytes << 18) for megabytes in (14, 48))


def reference() -> Node:
    """What every other time is measured against."""
    return _square_matmul(new_input(256, 512))


_MATMULS = (
    *((1, 512, 2048), (1, 1024, 4096), (4, 1024, 1024), (16, 768, 2048), (32, 2048, 512), (48, 192, 1024)),
    *((56, 512, 2048), (64, 640, 1536), (100, 1024, 1024), (200, 64, 384), (200, 512, 96), (200, 256, 1024)),
    *((256, 768, 2048), (512, 384, 384), (800, 32, 192), (1024, 1024, 512), (3000, 128, 32), (3000, 96, 384)),
    (12000, 16, 96),
)
_CONVOLUTIONS = (
    *((64, 32, 32, 3), (48, 64, 64, 3), (24, 128, 128, 3), (32, 192, 192, 3), (16, 256, 256, 3), (8, 512, 512, 3)),
    *((32, 128, 256, 3, 2), (192, 3, 64, 7, 2), (192, 3, 32, 3, 2), (16, 384, 384, 3, 1, 12)),
    *((48, 128, 128, 3, 1, 128), (16, 384, 384, 7, 1, 384), (96, 64, 64, 3, 2, 64)),
)
_ATTENTIONS = ((12, 64, 64), (96, 48, 32), (12, 200, 64), (8, 512, 64), (6, 1280, 64))

PROBES: tuple[Probe, ...] = (
    *(partial(matmul, *sizes) for sizes in _MATMULS),
    *(partial(convolution, *sizes) for sizes in _CONVOLUTIONS),
    *(partial(max_pool, *sizes) for sizes in ((96, 64, 3, 2), (20, 256, 5, 1))),
    *(partial(attention, *sizes) for sizes in _ATTENTIONS),
    *(alone(_square_matmul, 128, 512, dtype=dtype) for dtype in (FLOAT64, FLOAT16, BFLOAT16, INT8)),
    *(alone(_many_kernels, rows, 128) for rows in (1, 16, 128, 1024)),
    *_loops(),
)
