"""Softmax, the norms, GELU and attention as exporters write them, and look-alikes that are something else."""

import math

import numpy as np

from tests.fuzz.contractions import linear, matmul
from tests.fuzz.draft import BOOL, FLOAT16, FLOAT32, FLOAT64, is_declarable, is_static, with_dim


def _axis(d, x):
    return d.pick(x.rank - 1, x.rank - 1, d.rng.randrange(x.rank))


def _near(d, usual, other):
    """Mostly what the idiom has; sometimes what makes it a look-alike."""
    return other if d.chance(0.1) else usual


def _square(d, x):
    return d.binary("Pow", x, 2) if d.chance(0.5) else d.binary("Mul", x, x)


def _mean(d, x, axes):
    sizes = [x.shape[axis] for axis in axes]
    if is_static(sizes) and d.chance(0.25):
        return d.binary("Div", d.reduce("ReduceSum", x, axes), _near(d, math.prod(sizes), 1))
    return d.reduce("ReduceMean", x, axes)


def _softmax(d, x, axis):
    if d.chance(0.6):
        return d.emit("Softmax", [x], axis=d.signed(axis, x.rank))
    powers = d.emit("Exp", [d.binary("Sub", x, d.reduce("ReduceMax", x, [axis]))])
    return d.binary("Div", powers, d.reduce("ReduceSum", powers, [axis]))


def softmax(d, x):
    if not (x.is_float and x.rank):
        return None
    axis = _axis(d, x)
    if d.chance(0.15):
        return d.emit("LogSoftmax", [x], axis=axis)
    if d.chance(0.7):
        return _softmax(d, x, axis)
    powers = d.emit("Exp", [d.emit("Tanh", [x])])
    return d.binary("Div", powers, d.reduce("ReduceSum", powers, [_near(d, axis, d.rng.randrange(x.rank))]))


def norm(d, x):
    if not (x.is_float and x.rank):
        return None
    axis = _axis(d, x)
    axes = list(range(axis, x.rank)) if d.chance(0.5) else [axis]
    # A large epsilon keeps the norm of a few nearly equal numbers well conditioned, and shows if it is lost.
    epsilon, centred = d.pick(0.05, 0.3), d.chance(0.6)
    if d.opset >= (17 if centred else 23) and is_static(x.shape[axis:]) and x.dtype != FLOAT64 and d.chance(0.4):
        weights = [d.weight(x.shape[axis:], x.dtype) for _ in range(d.pick(1, 2) if centred else 1)]
        op = "LayerNormalization" if centred else "RMSNormalization"
        return d.emit(op, [x, *weights], axis=d.signed(axis, x.rank), epsilon=epsilon)
    centre = _mean(d, x, axes) if centred else None
    y = d.binary("Sub", x, centre) if centred else x
    if centred and x.exact and x.dtype != FLOAT16 and d.chance(0.4):
        spread = d.binary("Sub", _mean(d, _square(d, x), axes), _square(d, centre))
    else:
        spread = _mean(d, _square(d, _near(d, y, x)), _near(d, axes, [0]))
    root = d.emit("Sqrt", [d.binary("Add", spread, epsilon)])
    if d.chance(0.1):
        d.pool.append(y)
    if d.chance(0.5):
        y = d.binary("Div", y, root)
    else:
        y = d.binary("Mul", y, d.emit("Reciprocal", [root]) if d.chance(0.5) else d.binary("Div", 1, root))
    shape = x.shape[-1:] if is_static(x.shape[-1:]) and d.chance(0.7) else d.smaller_shape(x.shape)
    for op in d.pick([], ["Mul"], ["Mul", "Add"], ["Mul", "Add"]):
        y = d.binary(op, y, d.weight(shape, x.dtype))
    return linear(d, y, d.pick(2, 4)) if is_static(x.shape[-1:]) and d.chance(0.4) else y


def gelu(d, x):
    if not x.is_float:
        return None
    if d.opset >= 20 and x.dtype == FLOAT32 and d.chance(0.3):
        return d.emit("Gelu", [x], approximate=d.pick("none", "tanh"))
    if d.opset >= 9 and x.dtype != FLOAT64 and d.chance(0.6):
        root = _near(d, math.sqrt(2), 1.4)
        curve = d.emit("Erf", [d.binary("Div", x, root) if d.chance(0.5) else d.binary("Mul", x, 1 / root)])
    else:
        cube = d.binary("Pow", x, 3) if d.chance(0.5) else d.binary("Mul", x, _square(d, x))
        inner = d.binary("Add", x, d.binary("Mul", cube, _near(d, 0.044715, 0.04)))
        curve = d.emit("Tanh", [d.binary("Mul", inner, math.sqrt(2 / math.pi))])
    factors = [x, d.binary("Add", curve, _near(d, 1, 1.01)), d.constant(_near(d, 0.5, 0.51), x.dtype)]
    d.rng.shuffle(factors)
    return d.binary("Mul", d.binary("Mul", *factors[:2]), factors[2])


def _heads(d, x, heads, size):
    y = d.reshape(linear(d, x, heads * size), (*x.shape[:-1], heads, size))
    return d.transpose(y, [*range(x.rank - 2), x.rank - 1, x.rank - 2, x.rank])


def _mask(d, scores):
    """The masked scores, and whether a whole row may be minus infinity."""
    shape = scores.shape[-2:]
    kind = d.pick("none", "zeros", "causal", "added", "where", "where") if d.opset >= 9 else "none"
    if kind == "none" or not is_declarable(shape):
        return scores, False
    if kind in ("zeros", "causal") and is_static(shape):
        mask = np.triu(np.full(shape, -np.inf if kind == "causal" else 0), 1)
        return d.binary("Add", scores, d.constant(mask, scores.dtype)), False
    keep = d.input(d.pick(shape[1:], shape), BOOL)
    low = d.pick(-np.inf, -np.inf, *([] if scores.dtype == FLOAT16 else [np.finfo(scores.dtype).min]))
    if kind == "added":
        bias = d.where(keep, d.constant(0, scores.dtype), d.constant(low, scores.dtype))
        return d.binary("Add", scores, bias), low == -np.inf
    return d.where(keep, scores, d.constant(low, scores.dtype)), low == -np.inf


def attention(d, x):
    if not (x.is_float and 2 <= x.rank <= 4 and isinstance(x.shape[-1], int)) or x.size > 200:
        return None
    heads, size = d.pick(1, 2, 2, 4), d.pick(2, 3, 4)
    shared = heads > 1 and d.opset >= 8 and d.chance(0.3)
    if d.opset >= 17 and x.dtype == FLOAT32 and d.chance(0.5):
        x = d.emit("LayerNormalization", [x, d.weight(x.shape[-1:], x.dtype)], epsilon=0.05)
    crossed = is_declarable(x.shape) and d.chance(0.3)
    memory = d.input(with_dim(x.shape, x.rank - 2, d.pick(d.dim(), d.dim(), 1)), x.dtype) if crossed else x
    q = _heads(d, x, heads, size)
    k, v = (_heads(d, memory, heads // 2 if shared else heads, size) for _ in range(2))
    if shared:
        wide, repeated = (*k.shape[:-2], 2, *k.shape[-2:]), with_dim(k.shape, k.rank - 3, heads)
        k, v = (
            d.reshape(d.emit("Expand", [d.unsqueeze(t, t.rank - 2), d.shape_vector(wide, t)], wide), repeated)
            for t in (k, v)
        )
    k, scaling = d.swap_last(k), d.pick("query", "both", "scores", "divide")
    q = d.binary("Mul", q, size**-0.25) if scaling in ("query", "both") else q
    k = d.binary("Mul", k, size**-0.25) if scaling == "both" else k
    scores = matmul(d, q, k)
    if scaling in ("scores", "divide"):
        scores = d.binary("Mul", scores, size**-0.5) if scaling == "scores" else d.binary("Div", scores, size**0.5)
    scores, may_be_nan = _mask(d, scores)
    shares = _softmax(d, scores, scores.rank - (1 if may_be_nan else _near(d, 1, 2)))
    if d.opset >= 9 and d.chance(0.6 if may_be_nan else 0.2):
        shares = d.where(d.emit("IsNaN", [shares], dtype=BOOL), d.constant(0, x.dtype), shares)
        may_be_nan = False
    y = d.transpose(matmul(d, shares, v), [*range(x.rank - 2), x.rank - 1, x.rank - 2, x.rank])
    y = d.reshape(y, (*x.shape[:-1], heads * size))
    if may_be_nan:
        d.terminals.append(y)
        return None
    if d.chance(0.1):
        d.terminals.append(shares)
    return y


STEPS = {"idioms": [softmax, norm, norm, gelu], "attention": [attention]}
