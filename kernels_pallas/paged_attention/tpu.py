"""Paged attention for TPU. Pages stay in HBM; the next block is fetched while one is used."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from callwright.kernels_pallas.common.precision import dot_transposed, precision_for
from callwright.kernels_pallas.paged_attention import KVPages, TokenLayout, from_cache
from callwright.kernels_pallas.paged_attention.query_tiles import (
    MASKED,
    heads_per_kv_head,
    plan_tiles,
)

PAGE_SIZE = 64
HEAD_ALIGNMENT = 128
"""A head is a slice of a page's lanes, and must start on a register's edge."""

_BLOCK_KEYS = 256
_TILE_ENTRIES = 1 << 18  # of queries, over all heads; bounds the VMEM that a tile needs


def paged_attention(
    queries: jax.Array,  # [tokens, heads, head size]
    cache: KVPages,
    layer: jax.Array,
    layout: TokenLayout,
    scale: float,
    *,
    interpret: Any = False,
) -> jax.Array:  # [tokens, heads, head size]
    _, _, page_size, width = cache.keys.shape
    most_rows = min(256, _TILE_ENTRIES // width)
    group_size = heads_per_kv_head(queries, cache)
    tiled = plan_tiles(layout, group_size, most_rows=most_rows, row_multiple=16)
    tiles = tiled.tile(queries)
    _, kv_heads, rows, head_size = tiles.shape

    tile_spec = pl.BlockSpec((None, kv_heads, rows, head_size), lambda tile, *_: (tile, 0, 0, 0))
    # Scalar memory is too small for the whole page table, so a tile brings in its own row.
    pages_spec = pl.BlockSpec(
        (None, 1, layout.page_table.shape[1]),
        lambda tile, sequences, *_: (sequences[tile], 0, 0),
        memory_space=pltpu.SMEM,
    )
    block_buffers = pltpu.VMEM((2, max(_BLOCK_KEYS, page_size), width), cache.keys.dtype)
    result = pl.pallas_call(
        functools.partial(_kernel, scale=scale),
        out_shape=jax.ShapeDtypeStruct(tiles.shape, queries.dtype),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=3,
            grid=(tiled.tiling.count,),
            in_specs=[
                pages_spec,
                tile_spec,
                pl.BlockSpec((None, rows, 1), lambda tile, *_: (tile, 0, 0)),
                [pl.BlockSpec(memory_space=pl.ANY)] * 2,
            ],
            out_specs=tile_spec,
            scratch_shapes=[
                [block_buffers] * 2,
                pltpu.SemaphoreType.DMA((2,)),
                pltpu.VMEM((kv_heads, rows, 1), jnp.float32),
                pltpu.VMEM((kv_heads, rows, 1), jnp.float32),
                pltpu.VMEM((kv_heads, rows, head_size), jnp.float32),
            ],
        ),
        interpret=interpret,
        name="paged_attention",
    )(
        tiled.tiling.groups,
        tiled.lengths,
        layer[None],
        layout.page_table[:, None],
        tiles,
        tiled.positions[..., None],
        list(cache),
    )
    return tiled.untile(result)


def _kernel(
    _sequences: Any,
    lengths_ref: Any,
    layer_ref: Any,
    pages_ref: Any,
    queries_ref: Any,
    positions_ref: Any,
    cache_refs: list[Any],
    out_ref: Any,
    buffers: list[Any],
    semaphores: Any,
    max_ref: Any,
    sum_ref: Any,
    acc_ref: Any,
    *,
    scale: float,
) -> None:
    kv_heads, rows, head_size = queries_ref.shape
    page_size, block_keys = cache_refs[0].shape[2], buffers[0].shape[1]
    block_pages = block_keys // page_size
    length = lengths_ref[pl.program_id(0)]
    block_count, last_page = pl.cdiv(length, block_keys), lax.div(length - 1, page_size)

    def copies(block: Any) -> list[Any]:
        slot = lax.rem(block, 2)
        # The last page is repeated to fill a block, since an unwritten buffer might hold NaN.
        return [
            pltpu.make_async_copy(
                pages.at[
                    layer_ref[0], pages_ref[0, jnp.minimum(block * block_pages + i, last_page)]
                ],
                buffer.at[slot, pl.ds(i * page_size, page_size)],
                semaphores.at[slot],
            )
            for i in range(block_pages)
            for pages, buffer in zip(cache_refs, buffers, strict=True)
        ]

    def fetch(block: Any) -> None:
        for copy in copies(block):
            copy.start()

    fetch(0)
    max_ref[...] = jnp.full_like(max_ref, MASKED)
    sum_ref[...] = jnp.zeros_like(sum_ref)
    acc_ref[...] = jnp.zeros_like(acc_ref)

    @pl.loop(0, block_count)
    def _(block: Any) -> None:
        pl.when(block + 1 < block_count)(lambda: fetch(block + 1))
        for copy in copies(block):
            copy.wait()
        key_positions = block * block_keys + lax.broadcasted_iota(jnp.int32, (rows, block_keys), 1)
        visible = key_positions <= positions_ref[...]
        for head in range(kv_heads):
            lanes = pl.ds(head * head_size, head_size)
            keys, values = (
                from_cache(buffer[lax.rem(block, 2), :, lanes], queries_ref.dtype)
                for buffer in buffers
            )
            scores = jnp.where(visible, dot_transposed(queries_ref[head], keys) * scale, MASKED)
            row_max = jnp.maximum(max_ref[head], scores.max(-1, keepdims=True))
            probs, rescale = jnp.exp(scores - row_max), jnp.exp(max_ref[head] - row_max)
            max_ref[head] = row_max
            sum_ref[head] = rescale * sum_ref[head] + probs.sum(-1, keepdims=True)
            acc_ref[head] = rescale * acc_ref[head] + jnp.dot(
                probs.astype(values.dtype),
                values,
                precision=precision_for(values.dtype),
                preferred_element_type=jnp.float32,
            )

    out_ref[...] = (acc_ref[...] / sum_ref[...]).astype(out_ref.dtype)
