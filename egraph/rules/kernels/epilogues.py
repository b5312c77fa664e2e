"""The scales, biases, residuals and activations after a kernel move into its epilogue."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from egraph.core.sketch import Sketch
from egraph.rules.constants import is_about, is_moderate, uniform
from egraph.rules.kernels.family import FAMILY
from egraph.rules.kernels.matmul import times_matrix
from tensor_ir import build
from tensor_ir.build import add, call, mul
from tensor_ir.dims import is_static
from tensor_ir.fold import compact_weight
from tensor_ir.graph import Node
from tensor_ir.ops.elementwise import Elementwise
from tensor_ir.ops.kernels.epilogue import Epilogue, KernelWithEpilogue
from tensor_ir.ops.kernels.packing import written_out
from tensor_ir.ops.movement import Broadcast
from tensor_ir.ops.table import OP_TABLE

_KINDS = "|".join(sorted(kind for kind, op in OP_TABLE.items() if issubclass(op, KernelWithEpilogue)))
_KERNEL = f"y@({_KINDS}:op *operands)"


def _kernel(s: Sketch, **epilogue: Any) -> Node:
    plain = times_matrix(s.x("a 3 5"), s.w("5 4"))
    return _extended(plain.op, plain.inputs, **epilogue)


def _extended(op: Any, operands: Sequence[Node], *more: Node, **changes: Any) -> Node:
    return Node(replace(op, epilogue=replace(op.epilogue, **changes)), [*operands, *more])


def _along_columns(value: Node) -> Node | None:
    """The vector that a value repeats in each of its rows, if it does."""
    source = value.inputs[0] if isinstance(value.op, Broadcast) else value
    if any(dim != 1 for dim in source.shape[:-1]) or not is_static(value.shape[-1:]):
        return None
    vector = build.broadcast(build.reshape(source, source.shape[-1:]), value.shape[-1:])
    return vector if compact_weight(vector) is None else build.constant(written_out(vector))


@FAMILY.rule(
    f"(mul {_KERNEL} factor)",
    exact=False,
    fires=lambda s: mul(mul(_kernel(s), s.x("4")), s.x("3 4")),
    holds_back=lambda s: mul(_extended((y := _kernel(s)).op, y.inputs, y, join="add_after"), 2),
)
def factor_into_kernel(op: KernelWithEpilogue, operands: Sequence[Node], y: Node, factor: Node) -> Node | None:
    """kernel(x) * c = the kernel with c in its epilogue: as its scale if c varies only by column"""
    scale, epilogue = _along_columns(factor), op.epilogue
    if uniform(factor) == 1:
        return None
    if scale and epilogue == Epilogue():
        return _extended(op, operands, scale, scale=True)
    if scale and not epilogue.join and not epilogue.activation:
        own, vectors = operands[: -epilogue.arity], [mul(vector, scale) for vector in operands[-epilogue.arity :]]
        if all(map(is_moderate, (scale, *operands[-epilogue.arity :], *vectors))):
            return _extended(op, own, *[scale] * (not epilogue.scale), *vectors, scale=True)
    return None if epilogue.join or factor is y else _extended(op, operands, factor, join="mul_after")


@FAMILY.rule(
    f"(add {_KERNEL} term)",
    exact=False,
    fires=lambda s: add(add(_kernel(s), s.w("4")), s.x("3 4")),
    holds_back=lambda s: add(_extended((y := _kernel(s)).op, y.inputs, y, join="mul_after"), 2),
)
def term_into_kernel(op: KernelWithEpilogue, operands: Sequence[Node], y: Node, term: Node) -> Node | None:
    """kernel(x) + c = the kernel with c in its epilogue: as its bias if c varies only by column"""
    bias, epilogue = _along_columns(term), op.epilogue
    if epilogue.join or term is y:
        return None
    if bias and not epilogue.bias and not epilogue.activation:
        return _extended(op, operands, bias, bias=True)
    return _extended(op, operands, term, join="add_after" if epilogue.activation else "add_before")


def _activated(
    op: KernelWithEpilogue, operands: Sequence[Node], activation: str, *settings: Node | float
) -> Node | None:
    numbers = [uniform(each) if isinstance(each, Node) else each for each in settings]
    if op.epilogue.activation or op.epilogue.join.endswith("after") or any(x is None or x != x for x in numbers):
        return None
    return _extended(op, operands, activation=activation, **dict(zip(("alpha", "beta"), numbers, strict=False)))


@FAMILY.rule(
    f"(elementwise:function {_KERNEL})",
    exact=False,
    fires=lambda s: call("gelu", _kernel(s)),
    holds_back=lambda s: call("gelu", _kernel(s, activation="sigmoid")),
)
def activation_into_kernel(function: Elementwise, op: KernelWithEpilogue, operands: Sequence[Node]) -> Node | None:
    """f(kernel(x)) = the kernel with f in its epilogue, for ReLU, GELU and the sigmoid"""
    if function.function == "relu":
        return _activated(op, operands, "clip", 0.0, math.inf)
    known = function.function in ("gelu", "gelu_tanh", "sigmoid")
    return _activated(op, operands, function.function) if known else None


@FAMILY.rule(
    f"(clamp {_KERNEL} #low #high)",
    f"(max {_KERNEL} #low)",
    exact=False,
    fires=lambda s: call("clamp", _kernel(s), -1, 6),
    holds_back=lambda s: call("max", _kernel(s), s.w("4")),
)
def clip_into_kernel(
    op: KernelWithEpilogue, operands: Sequence[Node], low: Node, high: Node | float = math.inf
) -> Node | None:
    """clamp(kernel(x), a, b) = the kernel with the clamp in its epilogue"""
    return _activated(op, operands, "clip", low, high)


def _gated(s: Sketch, slope: Node | float) -> Node:
    return mul(y := _kernel(s), call("sigmoid", mul(y, slope)))


@FAMILY.rule(
    f"(mul {_KERNEL} (sigmoid y))",
    f"(mul {_KERNEL} (sigmoid (mul y #slope)))",
    exact=False,
    fires=lambda s: _gated(s, 1.702),
    holds_back=lambda s: _gated(s, s.w("4")),
)
def silu_into_kernel(op: KernelWithEpilogue, operands: Sequence[Node], slope: Node | float = 1.0) -> Node | None:
    """y * sigmoid(c * y) = y's kernel with that in its epilogue"""
    return _activated(op, operands, "silu", slope)


def _hard_swish(s: Sketch, top: float) -> Node:
    return mul(y := _kernel(s), call("clamp", add(mul(y, 0.2), 0.5), 0, top))


@FAMILY.rule(
    f"(mul {_KERNEL} (clamp (add (mul y #slope) #offset) #low #high))",
    f"(mul (mul {_KERNEL} (clamp (add y #offset) #low #high)) #factor)",
    f"(mul {_KERNEL} (mul (clamp (add y #offset) #low #high) #factor))",
    exact=False,
    fires=lambda s: _hard_swish(s, 1),
    holds_back=lambda s: _hard_swish(s, 2),
)
def hard_swish_into_kernel(
    op: KernelWithEpilogue,
    operands: Sequence[Node],
    offset: Node,
    low: Node,
    high: Node,
    slope: Node | None = None,
    factor: Node | None = None,
) -> Node | None:
    """y * clamp(a * y + b, 0, 1) = y's kernel with that in its epilogue, and so is y * clamp(y + 3, 0, 6) / 6"""
    shift, top, times = uniform(offset), uniform(high), uniform(factor) if factor else 1
    if uniform(low) != 0 or shift is None or not top or not times or top < 0 or not is_about(top * times, 1):
        return None
    return _activated(op, operands, "hard_swish", slope or times, shift * times)


def _leaky(s: Sketch, limit: float) -> Node:
    return call("select", call("lt", y := _kernel(s), limit), mul(y, 0.1), y)


@FAMILY.rule(
    f"(select (lt {_KERNEL} #zero) (mul y #slope) y)",
    exact=False,
    fires=lambda s: _leaky(s, 0),
    holds_back=lambda s: _leaky(s, 1),
)
def leaky_relu_into_kernel(op: KernelWithEpilogue, operands: Sequence[Node], zero: Node, slope: Node) -> Node | None:
    """select(y < 0, c * y, y) = y's kernel with that in its epilogue"""
    return _activated(op, operands, "leaky_relu", slope) if uniform(zero) == 0 else None
