"""An attention layer in plain JAX, around a paged attention kernel."""

import jax
import jax.numpy as jnp

from callwright.kernels_pallas.common.operands import TokenCount
from callwright.kernels_pallas.common.weight import pad_axis
from callwright.kernels_pallas.gated_attention import AttentionHeads
from callwright.kernels_pallas.paged_attention import KVPages, PagedAttention, TokenLayout
from callwright.kernels_pallas.paged_attention.writing import write_tokens


def gated_attention(
    heads: AttentionHeads,
    rotation: jax.Array,  # [2, rows, 1, rotary size / 2]
    cache: KVPages,
    layer: jax.Array,
    layout: TokenLayout,
    tokens: TokenCount,
    *,
    attend: PagedAttention,
) -> tuple[jax.Array, KVPages]:  # [rows, heads * size]
    del tokens
    queries, cache = rotate_and_cache(heads, rotation, cache, layer, layout)
    return apply_gate(heads, attend(queries, cache, layer, layout, heads.scale)), cache


def rotate_and_cache(
    heads: AttentionHeads,
    rotation: jax.Array,  # [2, rows, 1, rotary size / 2]
    cache: KVPages,
    layer: jax.Array,
    layout: TokenLayout,
) -> tuple[jax.Array, KVPages]:
    """Returns queries [rows, heads, the cache's head size], and the updated cache."""
    rows = len(heads.queries)
    queries = heads.queries.reshape(rows, heads.count, -1)[..., : heads.size]
    keys, values = (one.reshape(rows, -1, heads.size) for one in (heads.keys, heads.values))
    if heads.query_norm and heads.key_norm:
        queries, keys = heads.query_norm.apply(queries, layer), heads.key_norm.apply(keys, layer)
    queries, keys, values = (
        pad_axis(one.astype(heads.dtype), 2, cache.keys.shape[-1] // heads.kv_count)
        for one in (rotate(queries, rotation), rotate(keys, rotation), values)
    )
    # The next sequence to use this page multiplies stale values by zero, and 0 * NaN is NaN. So
    # values must be finite. Keys are left as they are, so this sequence's own NaN still shows.
    values = jnp.where(jnp.isfinite(values), values, 0)
    return queries, KVPages(
        write_tokens(cache.keys, layer, layout, keys),
        write_tokens(cache.values, layer, layout, values),
    )


def apply_gate(heads: AttentionHeads, attended: jax.Array) -> jax.Array:
    """[rows, heads, the cache's head size] -> [rows, heads * size]."""
    rows, attended = len(attended), attended[..., : heads.size]
    if heads.has_gate:
        gates = heads.queries.reshape(rows, heads.count, -1)[..., heads.size :]
        attended *= jax.nn.sigmoid(gates.astype(jnp.float32))
    return attended.reshape(rows, -1).astype(heads.dtype)


def rotate(heads: jax.Array, rotation: jax.Array) -> jax.Array:
    """RoPE on float32 [tokens, heads, head size], in the rotate-half (NeoX) layout."""
    cos, sin = rotation
    first, second, rest = jnp.split(heads, [cos.shape[-1], 2 * cos.shape[-1]], axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=-1)
