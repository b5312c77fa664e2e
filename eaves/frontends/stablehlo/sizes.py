"""The arithmetic that a polymorphic module does on its sizes, followed symbolically. JAX's sizes are at least 1."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from eaves.frontends.stablehlo.step import HloOp, NeedsSizesError
from tensor_ir import build
from tensor_ir.dims import Dim, Shape, bounds, is_static, maximum, minimum, static, substitute, symbol, symbols
from tensor_ir.fold import constant_value
from tensor_ir.graph import Node
from tensor_ir.ops.leaves import DimValues
from tensor_ir.types import BOOL, MAX_RANK, Array, DType, TensorType

_RELATIONS = {"EQ": (0,), "NE": (-1, 1), "LT": (-1,), "LE": (-1, 0), "GT": (1,), "GE": (0, 1)}


def as_node(dims: Array, dtype: DType) -> Node:
    values = tuple(dims.reshape(-1))
    if is_static(values):
        return build.constant(np.reshape(static(values), dims.shape).astype(dtype))
    return Node(DimValues(values, TensorType(dtype, dims.shape)))


def known_dims(node: Node) -> Array | None:
    """The elements as dims, if they follow from the inputs' shapes."""
    if isinstance(node.op, DimValues):
        return np.array(node.op.values, object).reshape(static(node.shape))
    small = node.dtype.kind in "biu" and is_static(node.shape) and node.tensor.size <= 2 * MAX_RANK
    value = constant_value(node) if small else None
    return None if value is None else value.astype(np.int64).astype(object)


def shape_from(node: Node) -> Shape:
    dims = known_dims(node)
    if dims is None:
        raise NeedsSizesError
    return tuple(dims.reshape(-1))


def direction(op: Any) -> str:
    """Of a comparison, as StableHLO writes it."""
    return str(op.attributes["comparison_direction"]).split()[-1].rstrip(">")


def follow_sizes(step: HloOp) -> Node | None:
    """The result as dims, where the operands are and it can be told at every size."""
    if not any(isinstance(x.op, DimValues) for x in step.operands) or step.name not in _FOLLOWED:
        return None
    operands = [known_dims(x) for x in step.operands]
    wide = step.dtype.kind == "i" and step.dtype.itemsize >= 4
    if any(x is None for x in operands) or not (wide or step.name == "compare"):
        return None
    type_ = step.op.results[0].type
    if not type_.has_static_shape or np.prod(type_.shape) > 2 * MAX_RANK:
        return None
    result = np.asarray(_FOLLOWED[step.name](step, *operands), object).reshape(type_.shape)
    if any(dim is None for dim in result.flat):
        return None
    return as_node(result, BOOL if step.name == "compare" else step.dtype)


def _signs(dim: Dim) -> set[int]:
    low, high = bounds(substitute(dim, {name: symbol(name) + 1 for name in symbols(dim)}))
    return {sign for sign, possible in ((-1, low < 0), (0, low <= 0 <= high), (1, high > 0)) if possible}


def _sign(dim: Dim) -> int | None:
    signs = _signs(dim)
    return signs.pop() if len(signs) == 1 else None


def _compare(step: HloOp, a: Array, b: Array) -> Any:
    def decide(x: Dim, y: Dim) -> int | None:
        answers = {int(sign in _RELATIONS[direction(step.op)]) for sign in _signs(x - y)}
        return answers.pop() if len(answers) == 1 else None

    return np.frompyfunc(decide, 2, 1)(a, b)


def _if_positive(function: Callable[[Any, Any], Dim]) -> Callable[[Dim, Dim], Dim | None]:
    """StableHLO's division truncates where that of dims floors."""
    return lambda a, b: function(a, b) if -1 not in _signs(a) and _signs(b) == {1} else None


def _larger(a: Dim, b: Dim) -> Dim:
    return a if -1 not in (signs := _signs(a - b)) else b if 1 not in signs else maximum(a, b)


def _smaller(a: Dim, b: Dim) -> Dim:
    return b if -1 not in (signs := _signs(a - b)) else a if 1 not in signs else minimum(a, b)


def _stretch(step: HloOp, x: Array) -> Array:
    return np.full(step.op.results[0].type.shape, x.item() if x.size == 1 else None, object)


def _each(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda step, *operands: np.frompyfunc(function, len(operands), 1)(*operands)


_FOLLOWED: dict[str, Callable[..., Any]] = {
    "convert": _each(lambda x: x),
    "reshape": _each(lambda x: x),
    "broadcast_in_dim": _stretch,
    "concatenate": lambda step, *parts: np.concatenate(parts, step.number("dimension")),
    "compare": _compare,
    "select": _each(lambda flag, a, b: a if flag else b),
    "negate": _each(operator.neg),
    "sign": _each(_sign),
    "add": _each(operator.add),
    "subtract": _each(operator.sub),
    "multiply": _each(operator.mul),
    "divide": _each(_if_positive(operator.floordiv)),
    "remainder": _each(_if_positive(operator.mod)),
    "maximum": _each(_larger),
    "minimum": _each(_smaller),
}
