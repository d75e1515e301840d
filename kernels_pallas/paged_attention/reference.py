"""Paged attention in plain JAX: an online softmax over only the blocks of keys that are in use."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax

from callwright.kernels_pallas.common.precision import precision_for
from callwright.kernels_pallas.common.tile_loop import map_tiles
from callwright.kernels_pallas.paged_attention import KVPages, TokenLayout, from_cache
from callwright.kernels_pallas.paged_attention.query_tiles import (
    MASKED,
    heads_per_kv_head,
    plan_tiles,
)

PAGE_SIZE = 16
HEAD_ALIGNMENT = 1

_FEW_ROWS = 4  # for so few, a CPU's library spends longer packing the keys than multiplying them


def paged_attention(
    queries: jax.Array,  # [tokens, heads, head size]
    cache: KVPages,
    layer: jax.Array,
    layout: TokenLayout,
    scale: float,
    *,
    platform: str,
) -> jax.Array:  # [tokens, heads, head size]
    """A CPU is quickest a tile at a time, in float32. An accelerator gets many at once."""
    on_cpu = platform == "cpu"
    most_rows, block_keys, at_once = (128, 256, 1) if on_cpu else (256, 1024, 64)
    dtype = jnp.float32 if on_cpu else queries.dtype
    group_size = heads_per_kv_head(queries, cache)
    tiled = plan_tiles(layout, group_size, most_rows=most_rows, row_multiple=1)
    tiled_queries = tiled.tile(queries)
    _, kv_heads, rows, head_size = tiled_queries.shape
    page_size = cache.keys.shape[2]
    score, weigh = _score, _weighted_sum
    if on_cpu and rows <= _FEW_ROWS:
        score, weigh, block_keys = _score_in_place, _weighted_sum_in_place, block_keys // 2
    block_pages = max(1, block_keys // page_size)

    def attend(tiles: jax.Array, positions: jax.Array, sequences: jax.Array) -> jax.Array:
        last_pages = positions.max(axis=1, keepdims=True) // page_size

        def add_block(block: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            last_max, row_sum, acc = carry
            entries = jnp.minimum(block * block_pages + jnp.arange(block_pages), last_pages)
            pages = layout.page_table[sequences[:, None], entries]
            keys, values = (
                from_cache(part[layer, pages], dtype).reshape(len(tiles), -1, kv_heads, head_size)
                for part in cache
            )
            key_positions = block * keys.shape[1] + jnp.arange(keys.shape[1])
            visible = key_positions <= positions[:, None, :, None]
            scores = jnp.where(visible, score(tiles.astype(dtype), keys) * scale, MASKED)
            row_max = jnp.maximum(last_max, scores.max(-1, keepdims=True))
            probs, rescale = jnp.exp(scores - row_max), jnp.exp(last_max - row_max)
            row_sum = rescale * row_sum + probs.sum(-1, keepdims=True)
            return row_max, row_sum, rescale * acc + weigh(probs.astype(dtype), values)

        per_row = jnp.zeros((*tiles.shape[:-1], 1), jnp.float32)
        start = (per_row + MASKED, per_row, jnp.zeros(tiles.shape, jnp.float32))
        _, row_sum, acc = lax.fori_loop(0, last_pages.max() // block_pages + 1, add_block, start)
        return jnp.asarray(acc / row_sum)

    operands = (tiled_queries, tiled.positions, tiled.tiling.groups)
    result = map_tiles(attend, operands, tiled.tiling.count, at_once)
    return tiled.untile(result).astype(queries.dtype)


def _score(queries: jax.Array, keys: jax.Array) -> jax.Array:
    return _product("thrd,tkhd->thrk", queries, keys)


def _weighted_sum(probs: jax.Array, values: jax.Array) -> jax.Array:
    return _product("thrk,tkhd->thrd", probs, values)


def _product(pattern: str, left: jax.Array, right: jax.Array) -> jax.Array:
    precision = precision_for(right.dtype)
    return jnp.einsum(pattern, left, right, precision=precision, preferred_element_type=jnp.float32)


def _score_in_place(queries: jax.Array, keys: jax.Array) -> jax.Array:
    return jnp.moveaxis((queries[:, None] * keys[:, :, :, None]).sum(-1), 1, -1)


def _weighted_sum_in_place(probs: jax.Array, values: jax.Array) -> jax.Array:
    """XLA does not vectorize a sum over a leading axis, so most of this one is unrolled."""
    probs, ways = jnp.moveaxis(probs, -1, 1)[..., None], math.gcd(16, values.shape[1])
    terms = (probs[:, way::ways] * values[:, way::ways, :, None] for way in range(ways))
    return jnp.asarray(lax.optimization_barrier(functools.reduce(jnp.add, terms))).sum(1)
