"""Paged attention for Hopper GPUs, in Mosaic GPU.

A block serves 64 query rows of one KV head, over one split of their sequence's pages.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from callwright.kernels_pallas.hopper import (
    PER_ENTRY,
    PER_ROW,
    WANTED_BLOCKS,
    WGMMA_ROWS,
    across,
    add_product,
    pipeline_stages,
    product,
    stage,
    swizzled,
    term_buffers,
)
from callwright.kernels_pallas.paged_attention import KVPages, TokenLayout, from_cache
from callwright.kernels_pallas.paged_attention.query_tiles import MASKED, QueryTiles, tile_queries
from callwright.kernels_pallas.precision import bfloat16_terms, term_count
from callwright.kernels_pallas.weight import round_up

PAGE_SIZE = 64
HEAD_ALIGNMENT = 64
"""64 values of bfloat16 fill one 128-byte swizzle."""

_MOST_SPLITS = 64  # the merge reads them all
_LEAST_SPLIT_PAGES = 4  # when the page table is full
_SWIZZLE_ROWS = 8

_Softmax = tuple[jax.Array, jax.Array, jax.Array]  # each row's peak score, mass and weighted sum


def paged_attention(
    queries: jax.Array,
    cache: KVPages,
    layer: jax.Array,
    layout: TokenLayout,
    scale: float,
    *,
    interpret: Any = None,
) -> jax.Array:
    tiled = tile_queries(queries, cache, layout, most_rows=WGMMA_ROWS, row_multiple=WGMMA_ROWS)
    tiles, kv_heads, rows, head_size = tiled.queries.shape
    terms = term_count(queries.dtype)
    # The tensor cores read a bfloat16 page where it lands. Any other is first rewritten.
    page_terms = 0 if cache.keys.dtype == jnp.bfloat16 else term_count(cache.keys.dtype)
    page_buffers = term_buffers(cache.keys.shape[2], head_size, page_terms)
    parts = rows // WGMMA_ROWS
    splits = split_count(tiles * kv_heads * parts, layout.page_table.shape[1])
    bounds = _split_bounds(tiled, cache.keys.shape[2], splits)
    # At decode most rows are padding, and storing them would cost half as much as reading the keys.
    stored_rows = min(WGMMA_ROWS, round_up(tiled.rows_in_use, _SWIZZLE_ROWS))
    blocks = tiles, splits, kv_heads, parts
    per_row = jax.ShapeDtypeStruct((*blocks, WGMMA_ROWS), jnp.float32)
    totals = jax.ShapeDtypeStruct((*blocks, stored_rows, head_size), jnp.float32)
    softmaxes = plgpu.kernel(
        functools.partial(_kernel, scale=scale),
        out_type=(per_row, per_row, totals),
        scratch_types=[term_buffers(WGMMA_ROWS, head_size, terms), page_buffers],
        grid=(tiles, splits, kv_heads * parts),
        grid_names=("tile", "split", "rows"),
        interpret=interpret,
        kernel_name="paged_attention",
    )(
        layer[None],
        tiled.tiling.groups,
        bounds,
        layout.page_table,
        tiled.positions,
        tiled.queries,
        *cache,
    )
    result = _merge(softmaxes, bounds).reshape(tiles, kv_heads, -1, head_size)
    return tiled.untile(result).astype(queries.dtype)


def split_count(blocks: int, most_pages: int) -> int:
    """How many ways to split each sequence, in a step that would otherwise have `blocks`."""
    return max(1, min(WANTED_BLOCKS // blocks, most_pages // _LEAST_SPLIT_PAGES, _MOST_SPLITS))


def _split_bounds(tiled: QueryTiles, page_size: int, splits: int) -> jax.Array:
    """[tiles, splits + 1]: even shares of the pages in use. A spare tile's are all empty."""
    is_in_use = jnp.arange(len(tiled.queries)) < tiled.tiling.count
    pages = jnp.where(is_in_use, -(-tiled.lengths // page_size), 0)
    return pages[:, None] * jnp.arange(splits + 1) // splits


def _merge(softmaxes: _Softmax, bounds: jax.Array) -> jax.Array:
    """Combine the splits, along axis 1. An empty one stored nothing, so it may hold NaN."""
    peaks, masses, totals = softmaxes
    peaks, masses = (part[..., : totals.shape[-2], None] for part in (peaks, masses))
    has_pages = jnp.expand_dims(jnp.diff(bounds) > 0, range(2, totals.ndim))
    shares = jnp.exp(peaks - peaks.max(1, keepdims=True, where=has_pages, initial=MASKED))
    return (shares * totals).sum(1, where=has_pages) / (shares * masses).sum(1, where=has_pages)


def _kernel(
    layer_ref: Any,
    sequences_ref: Any,
    bounds_ref: Any,
    page_table_ref: Any,
    positions_ref: Any,
    queries_ref: Any,
    keys_ref: Any,
    values_ref: Any,
    peaks_ref: Any,
    masses_ref: Any,
    totals_ref: Any,
    query_buffers: list[Any],
    page_buffers: list[Any],
    *,
    scale: float,
) -> None:
    tile, split, rows = map(lax.axis_index, ("tile", "split", "rows"))
    parts = queries_ref.shape[2] // WGMMA_ROWS
    head, part = lax.div(rows, parts), lax.rem(rows, parts)
    own_rows = pl.ds(part * WGMMA_ROWS, WGMMA_ROWS)
    page_size, head_size = keys_ref.shape[2], queries_ref.shape[3]
    first, end = bounds_ref[tile, split], bounds_ref[tile, split + 1]

    @pl.when(first < end)
    def _() -> None:
        layer, sequence = layer_ref[0], sequences_ref[tile]
        positions = plgpu.load(positions_ref.at[tile, own_rows], layout=PER_ROW, optimized=False)
        queries = stage(queries_ref.at[tile, head, own_rows], query_buffers)

        def attend(page: Any, key_page: Any, value_page: Any, softmax: _Softmax) -> _Softmax:
            def terms_of(ref: Any) -> list[Any]:
                return stage(ref, page_buffers, from_cache) if page_buffers else [ref]

            last_peak, mass, total = softmax
            scores = product(queries, [ref.transpose((1, 0)) for ref in terms_of(key_page)])
            offsets = plgpu.broadcasted_iota(jnp.int32, scores.shape, 1, layout=PER_ENTRY)
            visible = page * page_size + offsets <= across(positions, scores)
            scores = jnp.where(visible, scores * scale, MASKED)
            peak = jnp.maximum(last_peak, scores.max(axis=1))
            odds, decay = jnp.exp(scores - across(peak, scores)), jnp.exp(last_peak - peak)
            odds_terms = bfloat16_terms(odds, len(queries))
            total = add_product(total * across(decay, total), odds_terms, terms_of(value_page))
            return peak, decay * mass + odds.sum(axis=1), total

        def attend_from_memory(page: Any, softmax: _Softmax) -> _Softmax:
            place = layer, page_table_ref[sequence, page], ..., pl.ds(head * head_size, head_size)
            return attend(page, keys_ref.at[place], values_ref.at[place], softmax)

        start = (
            plgpu.layout_cast(jnp.full(WGMMA_ROWS, MASKED, jnp.float32), PER_ROW),
            plgpu.layout_cast(jnp.zeros(WGMMA_ROWS, jnp.float32), PER_ROW),
            plgpu.layout_cast(jnp.zeros((WGMMA_ROWS, head_size), jnp.float32), PER_ENTRY),
        )
        if keys_ref.dtype == jnp.float32:
            # float32 pages pass through registers to be split, and leave no room for a pipeline.
            peak, mass, total = lax.fori_loop(first, end, attend_from_memory, start)
        else:
            page_spec = plgpu.BlockSpec(
                (None, None, page_size, head_size),
                lambda step: (layer, page_table_ref[sequence, first + step], 0, head),
                transforms=swizzled(keys_ref.dtype, head_size),
            )
            peak, mass, total = plgpu.emit_pipeline(
                lambda indices, *rest: attend(first + indices[0], *rest),
                grid=(end - first,),
                in_specs=[page_spec, page_spec],
                max_concurrent_steps=pipeline_stages(2 * page_size * head_size * 2),
                init_carry=start,
            )(keys_ref, values_ref)
        block = tile, split, head, part
        peaks_ref[block], masses_ref[block] = peak, mass
        _store_first_rows(total, totals_ref.at[block])


def _store_first_rows(total: jax.Array, out_ref: Any) -> None:
    """Registers cannot be sliced within the 64 rows, but shared memory can."""

    def store(buffer: Any) -> None:
        buffer[...] = total
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(buffer.at[: out_ref.shape[0]], out_ref)
        plgpu.wait_smem_to_gmem(0)

    transforms = swizzled(total.dtype, total.shape[1])
    pl.run_scoped(store, plgpu.SMEM(total.shape, total.dtype, transforms=transforms))
