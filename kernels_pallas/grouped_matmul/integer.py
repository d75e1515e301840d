"""int8 weights on a CPU, multiplied as integers and in place.

A library's product must first widen the matrix, which for a few rows is most of its time. XLA
vectorizes one pass that feeds several sums only if they are of integers.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from callwright.kernels_pallas.weight import Weight, WeightFormat

TILE_ROWS = (1, 2, 4, 8, 16, 32)
ROWS_AT_ONCE = 8  # more sums than this spill from the registers

_LARGEST_LEVEL = 2**15 - 1
_LARGEST_TOTAL = 2**24 - 2**17  # of a row's levels, so that times 128 and rounded they fit an int32


def suits(weight: Weight, dtype: DTypeLike) -> bool:
    """Rows are rounded to 16 bits, which loses less than bfloat16 did but more than float32."""
    per_channel = WeightFormat("int8", (1, weight.in_features))
    return weight.format == per_channel and dtype == jnp.bfloat16


def to_levels(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """int16 rows, and the step between each one's levels."""
    x = x.astype(jnp.float32)
    sizes = jnp.abs(x)
    steps = jnp.maximum(sizes.max(-1) / _LARGEST_LEVEL, sizes.sum(-1) / _LARGEST_TOTAL)[..., None]
    levels = jnp.round(x / jnp.where(steps > 0, steps, 1)).astype(jnp.int16)
    return lax.optimization_barrier(levels), steps


def multiply(weight: Weight, levels: jax.Array, groups: jax.Array) -> jax.Array:
    """int32 [tiles, rows, out], before any scale."""
    values = weight.values.at[groups].get(mode="promise_in_bounds").astype(jnp.int32)
    rows = levels.astype(jnp.int32)
    products = tuple(values * rows[:, row, None] for row in range(rows.shape[1]))
    return jnp.stack(lax.reduce(products, (0,) * len(products), _add_each, (2,)), axis=1)


def _add_each(left: tuple[jax.Array, ...], right: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
    return tuple(map(jnp.add, left, right))
