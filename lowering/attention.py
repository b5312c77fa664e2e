"""Attention, one index of its leading axes at a time."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax


def map_leading_axes(body: Callable[[list[jax.Array]], jax.Array], operands: Sequence[jax.Array], count: int) -> Any:
    """Run `body` on blocks of size 1 along the first `count` axes. An operand of size 1 there is shared."""
    outer = operands[0].shape[:count]

    def one(flat: jax.Array) -> jax.Array:
        index = jnp.unravel_index(flat, outer)
        # dynamic_slice clamps its start, which is what shares an axis of size 1.
        starts = [[*index, *[jnp.zeros_like(flat)] * (x.ndim - count)] for x in operands]
        sizes = [(*[1] * count, *x.shape[count:]) for x in operands]
        return body([lax.dynamic_slice(*block) for block in zip(operands, starts, sizes, strict=True)])

    blocks = lax.map(one, jnp.arange(math.prod(outer)))
    return blocks.reshape(*outer, *blocks.shape[1 + count :])
