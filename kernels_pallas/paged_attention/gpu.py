"""Paged attention for Hopper GPUs, in Mosaic GPU.

A block serves 64 query rows of one KV head, over one split of their sequence's pages.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from callwright.kernels_pallas.common.hopper import (
    PER_ROW,
    WANTED_BLOCKS,
    WGMMA_ROWS,
    across,
    add_product,
    full,
    iota,
    launch,
    pipeline_stages,
    product,
    stage,
    swizzled,
    term_buffers,
    transposed,
    unravel,
)
from callwright.kernels_pallas.common.precision import bfloat16_terms, term_count
from callwright.kernels_pallas.common.weight import round_up
from callwright.kernels_pallas.paged_attention import KVPages, TokenLayout, from_cache
from callwright.kernels_pallas.paged_attention.query_tiles import (
    MASKED,
    QueryTiles,
    heads_per_kv_head,
    plan_tiles,
)

PAGE_SIZE = 64
HEAD_ALIGNMENT = 64
"""64 values of bfloat16 fill one 128-byte swizzle."""

_MOST_SPLITS = 64  # the merge reads them all
_LEAST_SPLIT_PAGES = 4  # when the page table is full
_SWIZZLE_ROWS = 8

_Softmax = tuple[jax.Array, jax.Array, jax.Array]  # each row's peak score, mass and weighted sum


class Splits(NamedTuple):
    """The softmax of each split: [tiles, splits, KV heads, parts of 64 rows, rows, ...]."""

    peaks: jax.Array
    masses: jax.Array
    totals: jax.Array
    bounds: jax.Array  # [tiles, splits + 1]: the pages at which they meet


def paged_attention(
    queries: jax.Array,
    cache: KVPages,
    layer: jax.Array,
    layout: TokenLayout,
    scale: float,
    **options: Any,
) -> jax.Array:
    tiled = query_tiles(layout, heads_per_kv_head(queries, cache))
    tiles = tiled.tile(queries)
    result = _merge(attend_splits(tiles, tiled, cache, layer, layout, scale, **options))
    return tiled.untile(result.reshape(*tiles.shape[:2], -1, tiles.shape[3])).astype(queries.dtype)


def query_tiles(layout: TokenLayout, sharing: int) -> QueryTiles:
    return plan_tiles(layout, sharing, most_rows=WGMMA_ROWS, row_multiple=WGMMA_ROWS)


def attend_splits(
    queries: jax.Array,
    tiled: QueryTiles,
    cache: KVPages,
    layer: jax.Array,
    layout: TokenLayout,
    scale: float,
    **options: Any,
) -> Splits:
    """For queries that are in their tiles."""
    tiles, kv_heads, rows, head_size = queries.shape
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
    plan = layer[None], tiled.tiling.groups, bounds, layout.page_table, tiled.positions
    peaks, masses, totals = launch(
        "paged_attention",
        [(math.prod(blocks), functools.partial(_attend, scale=scale))],
        (*plan, queries, cache),
        (per_row, per_row, jax.ShapeDtypeStruct((*blocks, stored_rows, head_size), jnp.float32)),
        [term_buffers(WGMMA_ROWS, head_size, term_count(queries.dtype)), page_buffers],
        **options,
    )
    return Splits(peaks, masses, totals, bounds)


def split_count(blocks: int, most_pages: int) -> int:
    """How many ways to split each sequence, in a step that would otherwise have `blocks`."""
    return max(1, min(WANTED_BLOCKS // blocks, most_pages // _LEAST_SPLIT_PAGES, _MOST_SPLITS))


def _split_bounds(tiled: QueryTiles, page_size: int, splits: int) -> jax.Array:
    """[tiles, splits + 1]: even shares of the pages in use. A spare tile's are all empty."""
    is_in_use = jnp.arange(len(tiled.positions)) < tiled.tiling.count
    pages = jnp.where(is_in_use, -(-tiled.lengths // page_size), 0)
    return pages[:, None] * jnp.arange(splits + 1) // splits


def _merge(splits: Splits) -> jax.Array:
    """Combine the splits, along axis 1. An empty one stored nothing, so it may hold NaN."""
    peaks, masses, totals, bounds = splits
    peaks, masses = (part[..., : totals.shape[-2], None] for part in (peaks, masses))
    has_pages = jnp.expand_dims(jnp.diff(bounds) > 0, range(2, totals.ndim))
    shares = jnp.exp(peaks - peaks.max(1, keepdims=True, where=has_pages, initial=MASKED))
    return (shares * totals).sum(1, where=has_pages) / (shares * masses).sum(1, where=has_pages)


def _attend(
    block: jax.Array,
    refs: Any,
    out_refs: Any,
    query_buffers: list[Any],
    page_buffers: list[Any],
    *,
    scale: float,
) -> None:
    layer_ref, sequences_ref, bounds_ref, page_table_ref, positions_ref, queries_ref, cache = refs
    (keys_ref, values_ref), (peaks_ref, masses_ref, totals_ref) = cache, out_refs
    tile, split, head, part = unravel(block, *peaks_ref.shape[1:4])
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
            scores = product(queries, transposed(terms_of(key_page)))
            visible = page * page_size + iota(scores.shape, 1) <= across(positions, scores)
            scores = jnp.where(visible, scores * scale, MASKED)
            peak = jnp.maximum(last_peak, scores.max(axis=1))
            odds, decay = jnp.exp(scores - across(peak, scores)), jnp.exp(last_peak - peak)
            odds_terms = bfloat16_terms(odds, len(queries))
            total = add_product(total * across(decay, total), odds_terms, terms_of(value_page))
            return peak, decay * mass + odds.sum(axis=1), total

        def attend_from_memory(page: Any, softmax: _Softmax) -> _Softmax:
            place = layer, page_table_ref[sequence, page], ..., pl.ds(head * head_size, head_size)
            return attend(page, keys_ref.at[place], values_ref.at[place], softmax)

        per_row = (full((WGMMA_ROWS,), value, PER_ROW) for value in (MASKED, 0))
        start = *per_row, full((WGMMA_ROWS, head_size), 0)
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
        own = tile, split, head, part
        peaks_ref[own], masses_ref[own] = peak, mass
        _store_first_rows(total, totals_ref.at[own])


def _store_first_rows(total: jax.Array, out_ref: Any) -> None:
    """Registers cannot be sliced within the 64 rows, but shared memory can."""

    def store(buffer: Any) -> None:
        buffer[...] = total
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(buffer.at[: out_ref.shape[0]], out_ref)
        plgpu.wait_smem_to_gmem(0)

    transforms = swizzled(total.dtype, total.shape[1])
    pl.run_scoped(store, plgpu.SMEM(total.shape, total.dtype, transforms=transforms))
