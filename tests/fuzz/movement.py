"""Steps that move numbers without changing them. A step returns None where it does not apply."""

import math

import numpy as np

from tests.fuzz.draft import INT64, is_declarable, is_static, with_dim

FAR = 2**63 - 1


def transpose(d, x):
    return d.transpose(x, d.rng.sample(range(x.rank), x.rank)) if x.rank > 1 else None


def split_axis(d, x):
    if not x.static_axes() or x.rank > 5:
        return None
    axis = d.pick(*x.static_axes())
    size = x.shape[axis]
    factor = d.pick(*([f for f in range(2, size) if size % f == 0] or [1, size]))
    return d.reshape(x, (*x.shape[:axis], factor, size // factor, *x.shape[axis + 1 :]))


def merge_axes(d, x):
    if x.rank < 2:
        return None
    start = d.rng.randrange(x.rank - 1)
    stop = d.rng.randint(start + 2, min(start + 3, x.rank))
    dims = x.shape[start:stop]
    return d.reshape(x, (*x.shape[:start], math.prod(dims) if is_static(dims) else d.derived_dim(), *x.shape[stop:]))


def reshape_freely(d, x):
    """The same dims in another order: a reshape that looks like a transpose."""
    return d.reshape(x, tuple(d.rng.sample(x.shape, x.rank)))


def flatten(d, x):
    if d.opset < 9 and not x.is_float:
        return None
    axis = d.rng.randint(0, x.rank)
    halves = (x.shape[:axis], x.shape[axis:])
    shape = [math.prod(half) if is_static(half) else d.derived_dim() for half in halves]
    return d.emit("Flatten", [x], shape, exact=True, axis=axis)


def unit_axis(d, x):
    units = [axis for axis, dim in enumerate(x.shape) if dim == 1]
    if not units or d.chance(0.3):
        return d.unsqueeze(x, d.rng.randint(0, x.rank)) if x.rank < 6 else None
    axes = d.some_axes(units)
    shape = [dim for axis, dim in enumerate(x.shape) if axis not in axes]
    return d.emit_lists("Squeeze", x, shape, 13, {"axes": [d.signed(axis, x.rank) for axis in axes]})


def expand(d, x):
    if d.opset < 8 or x.rank > 5:
        return None
    if 1 not in x.shape or d.chance(0.3):
        x = d.unsqueeze(x, d.rng.randint(0, x.rank))
    shape = [d.pick(1, 2, 3, *x.shape) if dim == 1 else dim for dim in x.shape]
    asked = [1 if old == new and d.chance(0.5) else new for old, new in zip(x.shape, shape, strict=True)]
    return d.emit("Expand", [x, d.shape_vector(asked, x)], shape, exact=True)


def tile(d, x):
    if not x.static_axes():
        return None
    axis = d.pick(*x.static_axes())
    repeats = d.constant(with_dim((1,) * x.rank, axis, 2))
    return d.emit("Tile", [x, repeats], with_dim(x.shape, axis, 2 * x.shape[axis]), exact=True)


def _range(d, dim):
    """A start, an end and a step, and the size that they leave."""
    step = d.pick(1, 1, 1, 2, 3, -1, -2) if d.opset >= 10 else 1
    if not isinstance(dim, int):
        start, end = d.pick((0, FAR), (1, FAR), (0, -1), (-2, FAR), (0, 2)) if step > 0 else (-1, -FAR)
        return start, end, step, dim if abs(step) == 1 and end in (FAR, -FAR) and start in (0, -1) else d.derived_dim()
    first = d.rng.randrange(dim)
    end = d.pick(FAR, d.rng.randint(first + 1, dim)) if step > 0 else d.pick(-FAR, d.rng.randrange(-1, first) - dim)
    return d.pick(first, first - dim), end, step, len(range(dim)[first:end:step])


def slice_(d, x):
    if not x.rank:
        return None
    axes = d.some_axes(range(x.rank))
    starts, ends, steps, sizes = zip(*[_range(d, x.shape[axis]) for axis in axes], strict=True)
    shape = [sizes[axes.index(axis)] if axis in axes else dim for axis, dim in enumerate(x.shape)]
    lists = {"starts": starts, "ends": ends, "axes": [d.signed(axis, x.rank) for axis in axes]}
    return d.emit_lists("Slice", x, shape, 10, lists | ({"steps": steps} if d.opset >= 10 else {}))


def split(d, x):
    """Cut in two; then keep both, swap them, or put them back together."""
    axes = [axis for axis in x.static_axes() if x.shape[axis] > 1]
    if not axes or not x.is_float:
        return None
    axis = d.pick(*axes)
    size = d.pick(x.shape[axis] // 2, d.rng.randrange(1, x.shape[axis]))
    first, second = d.emit_split(x, axis, [size, x.shape[axis] - size])
    if d.chance(0.5):
        d.pool.append(first)
        return second
    parts = d.pick([first, second], [second, first], None) or [d.emit("Neg", [second], exact=True), first]
    return d.emit("Concat", parts, x.shape, exact=True, axis=axis)


def concat(d, x):
    if not x.rank:
        return None
    axis = d.rng.randrange(x.rank)
    rest = with_dim(x.shape, axis, 1)
    fitting = [v for v in d.pool if (v.dtype, v.rank) == (x.dtype, x.rank) and with_dim(v.shape, axis, 1) == rest]
    parts = [x, *d.rng.choices([x, *fitting], k=d.pick(0, 1, 1, 2))]
    if is_static(rest) and d.chance(0.3):
        parts.append(d.weight(with_dim(rest, axis, d.pick(1, 2)), x.dtype))
    elif is_declarable(rest) and d.chance(0.4):
        parts.append(d.input(with_dim(rest, axis, d.dim()), x.dtype))
    d.rng.shuffle(parts)
    sizes = [part.shape[axis] for part in parts]
    shape = with_dim(x.shape, axis, sum(sizes) if is_static(sizes) else d.derived_dim())
    return d.emit("Concat", parts, shape, exact=True, axis=d.signed(axis, x.rank))


def pad_axes(d, x, axes):
    mode = d.pick("constant", "constant", "constant", "reflect", "edge")
    if not all(isinstance(x.shape[axis], int) and x.shape[axis] > 2 for axis in axes):
        mode = "constant"
    low, high, shape = [0] * x.rank, [0] * x.rank, list(x.shape)
    for axis in axes:
        dim = x.shape[axis]
        crops = [-1] if mode == "constant" and isinstance(dim, int) and dim > 2 else []
        low[axis], high[axis] = d.pick(0, 1, 1, 2, *crops), d.pick(0, 1, 1, 2, *crops)
        shape[axis] = dim + low[axis] + high[axis] if isinstance(dim, int) else d.derived_dim()
    fill = d.pick(0.0, 0.0, 0.0, 1.0, -2.0)
    if d.opset < 11:
        return d.emit("Pad", [x], shape, exact=True, pads=low + high, mode=mode, value=fill)
    return d.emit("Pad", [x, d.constant(low + high), d.constant(fill, x.dtype)], shape, exact=True, mode=mode)


def pad(d, x):
    return pad_axes(d, x, d.some_axes(range(x.rank))) if x.rank and (x.is_float or d.opset >= 11) else None


def gather(d, x):
    if not x.static_axes() or x.rank > 5:
        return None
    axis = d.pick(*x.static_axes())
    size = x.shape[axis]
    if d.opset >= 10 and d.chance(0.3):
        indices = d.binary("Mod", d.input(d.pick((), (d.dim(),), (2, d.dim())), INT64), size)
    else:
        shape = d.pick((), (), (1,), (3,), (2, 2))
        numbers = d.numbers.integers(-size if d.opset >= 11 else 0, size, shape)
        indices = d.constant(d.pick(numbers, numbers, np.arange(size), d.numbers.permutation(size)))
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    return d.emit("Gather", [x, indices], shape, exact=True, axis=d.signed(axis, x.rank))


STEPS = {
    "transposes": [transpose],
    "reshapes": [split_axis, split_axis, merge_axes, merge_axes, reshape_freely, flatten, unit_axis],
    "broadcasts": [expand, expand, tile],
    "cuts": [slice_, slice_, slice_, split, concat, concat, pad, gather],
}
