"""Running totals and the places of the largest elements. XLA's own forms of them are slow on the CPU."""

import itertools
import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from tensor_ir.ops.reduction import ArgReduce, ArgSort, Cumulative, TopK, neutral_element

_Form: TypeAlias = Callable[[jax.Array], Any]

_FEW_ELEMENTS = 4096
_UNROLLED = 8
_LANES = 64
"""With this many totals running side by side, a loop's iteration costs less than its arithmetic."""
_LEAST_BLOCK = 16
"""A reduction over this many neighbours is vectorized, where one that also tracks their places is not."""
_SHORT_ROW = 16
_HEAP_SHARE = 0.2
"""To select more of a row than this, sorting it is faster."""
_COMBINERS = {"sum": jnp.add, "prod": jnp.multiply, "max": jnp.maximum, "min": jnp.minimum}


def _is_large(x: jax.Array) -> bool:
    return all(isinstance(dim, int) for dim in x.shape) and x.size >= _FEW_ELEMENTS and x.dtype != bool


def _in_blocks(x: jax.Array, axis: int, size: int, reducer: str) -> jax.Array:
    """An axis split in two. The last block is filled up with what the reducer ignores."""
    padding = [(0, -dim % size * (each == axis), 0) for each, dim in enumerate(x.shape)]
    whole = lax.pad(x, jnp.array(neutral_element(reducer, x.dtype), x.dtype), padding)
    return whole.reshape(*x.shape[:axis], -1, size, *x.shape[axis + 1 :])


def _block_size(length: int, wanted: int) -> int:
    """A divisor of the length where one is near, which saves a padded copy."""
    near = sorted(range(max(wanted // 2, _LEAST_BLOCK), 2 * wanted), key=lambda size: abs(size - wanted))
    return next((size for size in near if length % size == 0), wanted)


def _unless_nan(x: jax.Array, by_blocks: _Form, plain: _Form) -> Any:
    """On the CPU, `by_blocks` if x holds no NaN. JAX 0.10's vectorized maximum loses NaNs, but its sum does not."""

    def checked(x: jax.Array) -> Any:
        if not jnp.issubdtype(x.dtype, jnp.floating):
            return by_blocks(x)
        return lax.cond(jnp.isnan(x.sum()), plain, by_blocks, x)

    return lax.platform_dependent(x, cpu=checked, default=plain)


def cumulative(op: Cumulative, x: jax.Array) -> Any:
    plain: _Form = partial(getattr(lax, f"cum{op.reducer}"), axis=op.axis)
    if not _is_large(x):
        return plain(x)

    def tuned(x: jax.Array) -> jax.Array:
        narrow = jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize < 4
        run = _by_loop if math.prod(x.shape[op.axis + 1 :]) >= _LANES else _by_blocks
        return run(op, x.astype(jnp.float32) if narrow else x).astype(x.dtype)

    return lax.platform_dependent(x, cpu=tuned, default=plain)


def _by_loop(op: Cumulative, x: jax.Array) -> jax.Array:
    def step(iteration: Any, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        item = lax.dynamic_slice_in_dim(x, iteration, 1, op.axis, allow_negative_indices=False)
        total = _COMBINERS[op.reducer](state[0], item)
        return total, lax.dynamic_update_slice_in_dim(state[1], total, iteration, op.axis, allow_negative_indices=False)

    totals: jax.Array = lax.fori_loop(1, x.shape[op.axis], step, (lax.slice_in_dim(x, 0, 1, axis=op.axis), x))[1]
    return totals


def _by_blocks(op: Cumulative, x: jax.Array) -> jax.Array:
    """Short blocks are written out step by step. Each starts from the running total of those before it."""
    axis, length, combine = op.axis, x.shape[op.axis], _COMBINERS[op.reducer]
    blocks = _in_blocks(x, axis, min(length, _UNROLLED), op.reducer)
    items = list(jnp.unstack(blocks, axis=axis + 1))
    if length > _UNROLLED:
        totals = reduce(combine, items)
        neutral = jnp.array(neutral_element(op.reducer, x.dtype), x.dtype)
        one_later = [(1, -1, 0) if each == axis else (0, 0, 0) for each in range(x.ndim)]
        items[0] = combine(lax.pad(cumulative(op, totals), neutral, one_later), items[0])
    running = jnp.stack(list(itertools.accumulate(items, combine)), axis + 1)
    return lax.slice_in_dim(lax.collapse(running, axis, axis + 2), 0, length, axis=axis)


def arg_reduce(op: ArgReduce, x: jax.Array) -> Any:
    def plain(x: jax.Array) -> jax.Array:
        return (jnp.argmax if op.reducer == "max" else jnp.argmin)(x, op.axis, keepdims=True).astype(jnp.int64)

    def by_blocks(x: jax.Array) -> jax.Array:
        """The first best element is in the first best block."""
        size = _block_size(length, 2 * math.isqrt(length))
        blocks = _in_blocks(x.reshape(x.shape[: op.axis + 1]), op.axis, size, op.reducer)
        best = plain(getattr(jnp, op.reducer)(blocks, -1))
        inside = plain(jnp.take_along_axis(blocks, best[..., None], -2, mode="clip")[..., 0, :])
        return (best * size + inside).reshape(*best.shape, *after)

    length, *after = x.shape[op.axis :]
    if _is_large(x) and length >= _LEAST_BLOCK**2 and math.prod(after) == 1:
        return _unless_nan(x, by_blocks, plain)
    return plain(x)


def arg_sort(op: ArgSort, x: jax.Array) -> jax.Array:
    return jnp.argsort(x, op.axis, stable=True, descending=op.descending).astype(jnp.int64)


def top_k(op: TopK, x: jax.Array) -> Any:
    """XLA selects without sorting only among float32 values."""
    count: Any = op.count

    def by_sorting(x: jax.Array) -> jax.Array:
        return lax.slice_in_dim(arg_sort(ArgSort(op.axis, op.descending), x), 0, count, axis=op.axis)

    def by_selecting(x: jax.Array) -> jax.Array:
        moved = jnp.moveaxis(x, op.axis, -1).astype(jnp.float32)
        rows = moved.reshape(-1, moved.shape[-1])
        plain, tuned = (partial(form, count, op.descending) for form in (_select, _select_by_blocks))
        few_of_many = _is_large(rows) and count * _LEAST_BLOCK**2 <= rows.shape[1]
        places = _unless_nan(rows, tuned, plain) if few_of_many else plain(rows)
        return jnp.moveaxis(places.reshape(*moved.shape[:-1], count), -1, op.axis).astype(jnp.int64)

    is_float = jnp.issubdtype(x.dtype, jnp.floating)
    if not all(isinstance(dim, int) for dim in (count, *x.shape)):
        return by_sorting(x)
    if count == 1 and (op.descending or not is_float):  # ArgReduce takes a NaN for the least as well.
        return arg_reduce(ArgReduce("max" if op.descending else "min", op.axis), x)
    if x.dtype == jnp.float32 or x.dtype.itemsize < 4:
        return by_selecting(x)
    if is_float or not _is_large(x):
        return by_sorting(x)
    return lax.cond(jnp.max(jnp.abs(x.astype(jnp.float32))) < 2**24, by_selecting, by_sorting, x)


def _select(count: int, descending: bool, rows: jax.Array) -> Any:
    # XLA takes the largest, in an order that tells zeros and NaNs apart by their signs.
    nan = jnp.float32(math.copysign(math.nan, 1 if descending else -1))
    keys = jnp.where(rows != rows, nan, jnp.where(rows == 0, 0, rows if descending else -rows))

    def by_heap(keys: jax.Array) -> jax.Array:
        return lax.top_k(keys, count)[1]

    length = rows.shape[1]
    if not _is_large(rows) or (length > _SHORT_ROW and count < length * _HEAP_SHARE):
        return by_heap(keys)
    tuned = _select_in_iterations if length <= _SHORT_ROW else _select_by_one_sort
    return lax.platform_dependent(keys, cpu=lambda keys: tuned(count, _as_ordered_integers(keys)), default=by_heap)


def _as_ordered_integers(keys: jax.Array) -> jax.Array:
    bits = keys.view(jnp.int32)
    return jnp.where(bits < 0, bits ^ jnp.int32(2**31 - 1), bits)


def _select_in_iterations(count: int, keys: jax.Array) -> jax.Array:
    places, found = lax.broadcasted_iota(jnp.int32, keys.shape, 1), []
    for _ in range(count):
        found.append(lax.argmax(keys, 1, jnp.int32)[:, None])
        keys = jnp.where(places == found[-1], jnp.int32(-(2**31)), keys)
    return jnp.concatenate(found, 1)


def _select_by_one_sort(count: int, keys: jax.Array) -> jax.Array:
    """XLA sorts one array of integers several times as fast as it sorts keys along with their places."""
    packed = (~keys).astype(jnp.int64) << 32 | lax.broadcasted_iota(jnp.int64, keys.shape, 1)
    return lax.sort(packed, is_stable=False)[:, :count].astype(jnp.int32)


def _select_by_blocks(count: int, descending: bool, rows: jax.Array) -> Any:
    """The k best elements are in the k best blocks."""
    length, reducer = rows.shape[1], "max" if descending else "min"
    size = _block_size(length, 2 * math.isqrt(length // count))
    blocks = _in_blocks(rows, 1, size, reducer)
    chosen = jnp.sort(_select(count, descending, getattr(jnp, reducer)(blocks, 2)))
    candidates = jnp.take_along_axis(blocks, chosen[..., None], 1, mode="clip")
    places = _select(count, descending, candidates.reshape(len(rows), -1))
    return jnp.take_along_axis(chosen, places // size, 1, mode="clip") * size + places % size
