"""Integer weights on a CPU, multiplied as integers and in place.

A float matmul must first convert the matrix, which for a few rows is most of its time. So in
decoding, activations are quantized to 16 bits, and one vectorized pass over the matrix accumulates
every row. In prefill they are split into two int8 terms, for XLA's int8 matmul.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from callwright.kernels_pallas.common.encodings import ALIGNMENT, LEVELS, join_planes
from callwright.kernels_pallas.common.tile_loop import map_tiles
from callwright.kernels_pallas.common.weight import Weight, WeightFormat
from callwright.kernels_pallas.grouped_matmul import activations

TILE_ROWS = (1, 2, 4, 8, 16, 32)
PREFILL_TILE_ROWS = (32, 256)
"""For `prefill_matmul`. It is as quick on low tiles, and they hold less padding."""
ROWS_AT_ONCE = 4  # more spill from AVX2's registers

_WAYS = 2
_LOW_TERM_LEVELS = 128  # in one step of the high term
_LARGEST_LEVEL = 2**15 - 1
_LARGEST_SUM = 2**31 - 2**24  # which leaves an int32 room for the levels' rounding


def suits(weight: Weight, dtype: DTypeLike) -> bool:
    """Rows are rounded to 16 bits, which loses less than bfloat16 did but more than float32."""
    per_channel = WeightFormat("int8", (1, weight.in_features))
    return weight.format == per_channel and dtype == jnp.bfloat16


def suits_blocks(weight: Weight, dtype: DTypeLike) -> bool:
    """Whether `multiply_blocks` takes this weight. A longer block's sum could overflow."""
    has_short_blocks = weight.block_shape[0] == 1 and weight.block_shape[1] <= ALIGNMENT
    return weight.encoding in LEVELS and has_short_blocks and dtype == jnp.bfloat16


def to_levels(x: jax.Array, peak: int = 128) -> tuple[jax.Array, jax.Array]:
    """int16 rows, and each one's step. With weights of up to `peak`, no sum overflows an int32."""
    x = x.astype(jnp.float32)
    sizes = jnp.abs(x)
    least = sizes.sum(-1) / (_LARGEST_SUM // peak)
    steps = jnp.maximum(sizes.max(-1) / _LARGEST_LEVEL, least)[..., None]
    levels = jnp.round(x / jnp.where(steps > 0, steps, 1)).astype(jnp.int16)
    return lax.optimization_barrier(levels), steps


def multiply(weight: Weight, levels: jax.Array, groups: jax.Array) -> jax.Array:
    """int32 [tiles, rows, out], before any scale.

    With few rows it reads several parts of the matrix side by side, to keep more loads in flight.
    """
    rows = levels.astype(jnp.int32)
    ways = _WAYS if rows.shape[1] <= 2 else 1
    parts = weight.values.reshape(-1, weight.out_features // ways, weight.in_features)
    own = [parts.at[groups * ways + way].get(mode="promise_in_bounds") for way in range(ways)]
    products = tuple(
        values.astype(jnp.int32) * rows[:, row, None]
        for row in range(rows.shape[1])
        for values in own
    )
    return jnp.stack(sum_each(products), axis=1).reshape(*levels.shape[:2], -1)


def multiply_blocks(weight: Weight, x: jax.Array, groups: jax.Array) -> jax.Array:
    """Tiles of one row, by weights that have a scale for each short block of inputs."""
    chosen = weight.map(lambda part: part.at[groups].get(mode="promise_in_bounds"))
    (levels, steps), span = to_levels(x), weight.block_shape[1]
    blocks = levels.astype(jnp.int32).reshape(len(x), 1, -1, span)
    planes = chosen.planes(jnp.int32)
    products = tuple(plane * blocks.reshape(len(x), 1, *plane.shape[2:]) for plane in planes)
    sums = join_planes([one.reshape(*one.shape[:2], -1) for one in sum_each(products)])
    x_sums = lax.optimization_barrier(blocks.sum(-1).astype(jnp.float32))
    # With the outputs last, as the scales have them, the rest is vectorized too.
    by_block = lax.optimization_barrier(sums.mT.astype(jnp.float32))
    factors = chosen.factors().map(jnp.matrix_transpose)
    return factors.apply(by_block, x_sums.mT).sum(1, keepdims=True) * steps


def prefill_matmul(
    x: jax.Array, weight: Weight, groups: jax.Array, count: jax.Array, out_dtype: DTypeLike
) -> jax.Array:
    """The grouped matmul in 8 bits, by a library that takes VNNI or AMX where the CPU has them.

    A row has one scale, since a library's product cannot stop to scale its sums. Eight bits at that
    scale cost Granite 2% in perplexity, so a second int8 term holds what the first rounds away.
    """

    def multiply_tile(terms: jax.Array, groups: jax.Array) -> jax.Array:
        values = lax.dynamic_index_in_dim(weight.values, groups[0], keepdims=False)
        sums = jnp.einsum("trk,ok->tro", terms, values, preferred_element_type=jnp.int32)
        high, low = jnp.split(sums, 2, axis=1)
        return high + low / _LOW_TERM_LEVELS

    assert weight.scales is not None
    x = x.astype(jnp.float32)
    high, steps = activations.to_levels(x, jnp.abs(x).max(-1, keepdims=True), "int8")
    low = jnp.round((x / jnp.where(steps > 0, steps, 1) - high) * _LOW_TERM_LEVELS)
    terms = jnp.concatenate([high, low.astype(jnp.int8)], axis=1)
    sums = map_tiles(multiply_tile, (terms, groups), count, 1)
    return (sums * steps * weight.scales[groups]).astype(out_dtype)


def sum_each(arrays: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
    """Over the last axis, and in one pass, which reads what they have in common once."""

    def add_each(
        left: tuple[jax.Array, ...], right: tuple[jax.Array, ...]
    ) -> tuple[jax.Array, ...]:
        return tuple(map(jnp.add, left, right))

    return tuple(lax.reduce(arrays, (0,) * len(arrays), add_each, (arrays[0].ndim - 1,)))
