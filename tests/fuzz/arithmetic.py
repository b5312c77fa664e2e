"""Elementwise steps, casts, reductions and control flow."""

import numpy as np
from onnx import helper

from tests.fuzz.draft import BOOL, FLOAT16, FLOAT32, INT32, INT64, SYMBOLS, Value


def unary(d, x):
    if not x.is_float:
        return d.emit("Abs", [x])
    op = d.pick("Relu", "Relu", "Neg", "Abs", "Tanh", "Sigmoid", "Exp", "Sqrt", "Log", "Reciprocal", "Identity", "Clip")
    if op == "Clip" and d.opset >= 12:
        return d.emit(op, [x, d.constant(-0.5, x.dtype), d.constant(1, x.dtype)], exact=True)
    if op == "Clip":
        return d.emit("LeakyRelu", [x], alpha=0.25) if x.dtype == FLOAT32 else None
    if op == "Neg" and d.chance(0.5):
        x = d.emit(op, [x], exact=True)
    if op == "Exp":
        x = d.emit("Tanh", [x])
    if op in ("Sqrt", "Log", "Reciprocal"):
        x = d.binary("Add", d.emit("Abs", [x]), 0.5)
    return d.emit(op, [x], exact=op in ("Relu", "Neg", "Abs", "Identity"))


def scale_or_bias(d, x):
    op = d.pick("Add", "Add", "Sub", "Mul", "Mul", "Div")
    shape = d.smaller_shape(x.shape)
    if d.chance(0.1):
        shape = (2, *(1,) * (x.rank - len(shape)), *shape) if x.rank < 5 else shape
    if d.chance(0.15):
        other = d.constant(np.full(shape, d.pick(1, -1, 2) if op == "Div" else d.pick(0, 1, -1, 2)), x.dtype)
    else:
        other = d.nonzero(shape, x.dtype)
    return d.binary(op, other, x) if op == "Sub" and d.chance(0.5) else d.binary(op, x, other)


def constant_chain(d, x):
    """Constants that an optimizer would like to merge, though one may swallow or overflow the other."""
    if x.dtype != FLOAT32:
        return None
    kind = d.pick("epsilon", "offsets", "scales")
    if kind == "epsilon":
        rest = d.binary("Sub", 1, d.emit("Sigmoid", [x]))
        return d.emit("Log", [d.binary("Add", d.emit("Abs", [rest]) if d.chance(0.2) else rest, d.pick(1e-8, 1e-12))])
    if kind == "offsets":
        return d.binary(d.pick("Add", "Sub"), d.binary("Sub", d.binary("Add", x, 4096), 4096), d.pick(1e-4, 0.5))
    first = d.pick(1e-20, 1e20, 1e-3, 41)
    return d.binary("Mul", d.binary(d.pick("Mul", "Div"), d.binary("Mul", x, first), d.pick(2, 41)), 1 / first)


def partner(d, x):
    """A value that broadcasts to the shape of `x`: an earlier one, perhaps transposed, or a new input."""
    fitting = [
        v
        for v in d.pool
        if v.dtype == x.dtype
        and v.rank <= x.rank
        and all(dim in (1, other) for dim, other in zip(v.shape[::-1], x.shape[::-1], strict=False))
    ]
    permuted = [v for v in d.pool if v.dtype == x.dtype and sorted(map(str, v.shape)) == sorted(map(str, x.shape))]
    if x.rank > 1 and permuted and d.chance(0.3):
        other = d.pick(*permuted)
        free = d.rng.sample(range(x.rank), x.rank)
        order = [free.pop(next(i for i, axis in enumerate(free) if other.shape[axis] == dim)) for dim in x.shape]
        return d.transpose(other, order)
    if fitting and d.chance(0.6):
        return d.pick(*fitting)
    return d.input(d.pick(x.shape, d.smaller_shape(x.shape)), x.dtype)


def combine(d, x):
    other = partner(d, x)
    op = d.pick("Add", "Add", "Sub", "Mul", "Div", *(("Max", "Min") if d.opset >= 12 else ()))
    return d.binary(op, x, d.binary("Add", d.emit("Abs", [other]), 1) if op == "Div" else other)


def select(d, x):
    if d.opset < 9:
        return None
    if x.exact and d.chance(0.5):
        condition = d.binary(d.pick("Less", "Greater"), x, d.pick(0, 1), BOOL)
    elif d.chance(0.7):
        condition = d.input(d.pick(x.shape, d.smaller_shape(x.shape)), BOOL)
    else:
        condition = d.constant(d.numbers.random(d.smaller_shape(x.shape)) < d.pick(0, 0.5, 1), BOOL)
    if d.chance(0.2):
        condition = d.binary("And", d.emit("Not", [condition]), d.chance(0.8))
    if d.chance(0.3):
        return d.binary("Mul", x, d.cast(condition, x.dtype))
    return d.where(condition, x, partner(d, x) if d.chance(0.5) else d.constant(d.pick(0, 1), x.dtype))


def cast(d, x):
    if not x.is_float:
        return d.cast(x, d.pick(d.float, d.float, INT32, INT64))
    if not x.exact:
        return d.cast(d.cast(x, np.dtype("f8")), x.dtype)
    narrow = d.cast(x, d.pick(INT32, INT64, FLOAT16, BOOL))
    return narrow if narrow.dtype.kind == "i" and d.chance(0.6) else d.cast(narrow, x.dtype)


def integers(d, x):
    """Integer arithmetic that floats could reorder, on values that start a chain of their own."""
    x = d.input(x.shape, d.pick(INT32, INT64)) if x.is_float else x
    for _ in range(d.pick(2, 3)):
        op = d.pick("Mul", "Div", "Add", *(("Mod",) if d.opset >= 10 else ()))
        x = d.binary(op, x, d.nonzero(d.smaller_shape(x.shape), x.dtype))
    return x


def reduce(d, x):
    op = d.pick("ReduceSum", "ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin")
    if not x.is_float and (op == "ReduceMean" or d.opset < 13):
        return None
    # The mean of nothing is undefined, and derived dims can be 0 whatever the symbols are.
    axes = [axis for axis, dim in enumerate(x.shape) if op == "ReduceSum" or isinstance(dim, int) or dim in SYMBOLS]
    if not axes:
        return None
    axes = d.some_axes(axes)
    if op != "ReduceSum":
        d.never_empty.update(x.shape[axis] for axis in axes)
    return d.reduce(op, x, axes, keep=d.chance(0.5))


def arg_max(d, x):
    if not (x.exact and x.dtype == FLOAT32 and x.static_axes()):
        return None
    axis = d.pick(*x.static_axes())
    return d.emit("ArgMax", [x], x.shape[:axis] + x.shape[axis + 1 :], INT64, axis=axis, keepdims=0)


def _info(value):
    return helper.make_tensor_value_info(value.name, helper.np_dtype_to_tensor_dtype(value.dtype), [None] * value.rank)


def _region(d, parameters, build):
    """A subgraph. What it computes is out of scope afterwards, while it may read any earlier value."""
    outer, weights, d.nodes = d.nodes, list(d.weights), []
    results = build()
    graph = helper.make_graph(d.nodes, d.name("region"), list(map(_info, parameters)), list(map(_info, results)))
    d.nodes, d.weights = outer, weights
    return graph


def branch(d, x):
    def side():
        return [d.binary("Add", d.binary("Mul", x, d.nonzero((), x.dtype)), partner(d, x))]

    branches = {"then_branch": _region(d, [], side), "else_branch": _region(d, [], side)}
    condition = d.input((), BOOL) if d.chance(0.8) else d.constant(d.chance(0.5), BOOL)
    return d.emit("If", [condition], x.shape, x.dtype, **branches)


def loop(d, x):
    if not x.is_float or d.opset < 11:
        return None
    index, going = Value(d.name("p"), INT64, ()), Value(d.name("p"), BOOL, ())
    state = Value(d.name("p"), x.dtype, x.shape)

    def body():
        invariant = d.emit("Tanh", [partner(d, x)])
        step = d.binary("Add", d.binary("Mul", state, invariant), d.cast(index, x.dtype))
        return [d.emit("Identity", [going]), step]

    region = _region(d, [index, going, state], body)
    return d.emit("Loop", [d.constant(d.pick(0, 1, 3)), d.constant(True, BOOL), x], x.shape, x.dtype, body=region)


STEPS = {
    "elementwise": [unary, unary, combine, combine, select],
    "scales": [scale_or_bias],
    "constants": [constant_chain, constant_chain, scale_or_bias],
    "types": [cast, cast, integers],
    "reductions": [reduce, reduce, reduce, arg_max],
    "control": [branch, loop, unary, combine],
}
