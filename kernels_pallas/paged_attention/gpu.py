"""Paged attention for Hopper GPUs, with flash decoding.

Each sequence's pages are split among several blocks. A block runs an online softmax for 64 query
rows of one KV head over its split, and the splits are merged afterwards.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from callwright.kernels_pallas.common import hopper
from callwright.kernels_pallas.common.hopper import PER_ROW, WGMMA_ROWS, full, iota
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
TILE_ROWS = WGMMA_ROWS
HEAD_ALIGNMENT = 64
"""64 values of bfloat16 fill one 128-byte swizzle."""

_MAX_SPLITS = 64  # the merge reads them all
_MIN_SPLIT_PAGES = 4  # when the page table is full
_SWIZZLE_ROWS = 8
_MAX_STAGES, _PIPELINE_BYTES = 4, 160 * 1024  # a block may have 227 KiB of SMEM

_Softmax = tuple[jax.Array, jax.Array, jax.Array]  # running max, running sum, and accumulator


class SplitSoftmax(NamedTuple):
    """Each split's online softmax, as [tiles, splits, KV heads, parts of 64 rows, rows, ...]."""

    maxes: jax.Array
    sums: jax.Array
    accs: jax.Array
    bounds: jax.Array  # [tiles, splits + 1] each split's first page, and then the end


def paged_attention(
    queries: jax.Array,  # [tokens, heads, head size]
    cache: KVPages,
    layer: jax.Array,
    layout: TokenLayout,
    scale: float,
    **options: Any,
) -> jax.Array:  # [tokens, heads, head size]
    tiled = layout.query_tiles or query_tiles(layout, heads_per_kv_head(queries, cache))
    tiles = tiled.tile(queries)
    result = _merge(attend_splits(tiles, tiled, cache, layer, layout, scale, **options))
    return tiled.untile(result.reshape(*tiles.shape[:2], -1, tiles.shape[3])).astype(queries.dtype)


def query_tiles(layout: TokenLayout, group_size: int) -> QueryTiles:
    return plan_tiles(layout, group_size, most_rows=TILE_ROWS, row_multiple=TILE_ROWS)


def attend_splits(
    queries: jax.Array,  # [tiles, KV heads, rows, head size]
    tiled: QueryTiles,
    cache: KVPages,
    layer: jax.Array,
    layout: TokenLayout,
    scale: float,
    **options: Any,
) -> SplitSoftmax:
    tiles, kv_heads, rows, head_size = queries.shape
    # wgmma reads a bfloat16 page where TMA puts it. Other dtypes are converted into these buffers.
    page_terms = 0 if cache.keys.dtype == jnp.bfloat16 else term_count(cache.keys.dtype)
    page_buffers = hopper.term_buffers(cache.keys.shape[2], head_size, page_terms)
    parts = rows // WGMMA_ROWS
    splits = split_count(tiles * kv_heads * parts, layout.page_table.shape[1])
    bounds = _split_bounds(tiled, cache.keys.shape[2], splits)
    # At decode most rows are padding, and storing them would cost half as much as reading the keys.
    stored_rows = min(WGMMA_ROWS, round_up(tiled.rows_in_use, _SWIZZLE_ROWS))
    blocks = tiles, splits, kv_heads, parts
    per_row = jax.ShapeDtypeStruct((*blocks, WGMMA_ROWS), jnp.float32)
    plan = layer[None], tiled.tiling.groups, bounds, layout.page_table, tiled.positions
    maxes, sums, accs = hopper.launch(
        "paged_attention",
        [(math.prod(blocks), functools.partial(_attend, scale=scale))],
        (*plan, queries, cache),
        (per_row, per_row, jax.ShapeDtypeStruct((*blocks, stored_rows, head_size), jnp.float32)),
        [hopper.term_buffers(WGMMA_ROWS, head_size, term_count(queries.dtype)), page_buffers],
        **options,
    )
    return SplitSoftmax(maxes, sums, accs, bounds)


def split_count(blocks: int, most_pages: int) -> int:
    """How many ways to split each sequence, in a step that would otherwise have `blocks`."""
    return max(1, min(hopper.WANTED_BLOCKS // blocks, most_pages // _MIN_SPLIT_PAGES, _MAX_SPLITS))


def _split_bounds(tiled: QueryTiles, page_size: int, splits: int) -> jax.Array:
    """[tiles, splits + 1]: even shares of the pages in use. A spare tile's are all empty."""
    is_in_use = jnp.arange(len(tiled.positions)) < tiled.tiling.count
    pages = jnp.where(is_in_use, -(-tiled.lengths // page_size), 0)
    return pages[:, None] * jnp.arange(splits + 1) // splits


def _merge(splits: SplitSoftmax) -> jax.Array:
    """Combine the splits along axis 1. An empty split stored nothing, so it may hold NaN."""
    maxes, sums, accs, bounds = splits
    maxes, sums = (part[..., : accs.shape[-2], None] for part in (maxes, sums))
    if accs.shape[1] == 1:  # then only a spare tile is empty, and no token reads one
        return (accs / sums)[:, 0]
    has_pages = jnp.expand_dims(jnp.diff(bounds) > 0, range(2, accs.ndim))
    rescales = jnp.exp(maxes - maxes.max(1, keepdims=True, where=has_pages, initial=MASKED))
    return (rescales * accs).sum(1, where=has_pages) / (rescales * sums).sum(1, where=has_pages)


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
    (keys_ref, values_ref), (maxes_ref, sums_ref, accs_ref) = cache, out_refs
    tile, split, head, part = hopper.unravel(block, *maxes_ref.shape[1:4])
    own_rows = pl.ds(part * WGMMA_ROWS, WGMMA_ROWS)
    page_size, head_size = keys_ref.shape[2], queries_ref.shape[3]
    first, end = bounds_ref[tile, split], bounds_ref[tile, split + 1]

    @pl.when(first < end)
    def _() -> None:
        layer, sequence = layer_ref[0], sequences_ref[tile]
        positions = plgpu.load(positions_ref.at[tile, own_rows], layout=PER_ROW, optimized=False)
        queries = hopper.stage_in_smem(queries_ref.at[tile, head, own_rows], query_buffers)

        def attend(page: Any, key_page: Any, value_page: Any, softmax: _Softmax) -> _Softmax:
            def terms_of(ref: Any) -> list[Any]:
                if not page_buffers:
                    return [ref]
                return hopper.stage_in_smem(ref, page_buffers, from_cache)

            last_max, row_sum, acc = softmax
            scores = hopper.matmul(queries, hopper.transposed(terms_of(key_page)))
            key_positions = page * page_size + iota(scores.shape, 1)
            visible = key_positions <= hopper.broadcast_column(positions, scores)
            scores = jnp.where(visible, scores * scale, MASKED)
            row_max = jnp.maximum(last_max, scores.max(axis=1))
            probs = jnp.exp(scores - hopper.broadcast_column(row_max, scores))
            rescale = jnp.exp(last_max - row_max)
            prob_terms = bfloat16_terms(probs, len(queries))
            acc = hopper.matmul_add(
                acc * hopper.broadcast_column(rescale, acc), prob_terms, terms_of(value_page)
            )
            return row_max, rescale * row_sum + probs.sum(axis=1), acc

        def attend_from_memory(page: Any, softmax: _Softmax) -> _Softmax:
            place = layer, page_table_ref[sequence, page], ..., pl.ds(head * head_size, head_size)
            return attend(page, keys_ref.at[place], values_ref.at[place], softmax)

        per_row = (full((WGMMA_ROWS,), value, PER_ROW) for value in (MASKED, 0))
        start = *per_row, full((WGMMA_ROWS, head_size), 0)
        if keys_ref.dtype == jnp.float32:
            # The two bfloat16 terms of a float32 page leave no room in SMEM for a pipeline.
            row_max, row_sum, acc = lax.fori_loop(first, end, attend_from_memory, start)
        else:
            stage_bytes = 2 * page_size * head_size * 2  # a page of keys and one of values
            page_spec = plgpu.BlockSpec(
                (None, None, page_size, head_size),
                lambda step: (layer, page_table_ref[sequence, first + step], 0, head),
                transforms=hopper.swizzled(keys_ref.dtype, head_size),
            )
            row_max, row_sum, acc = plgpu.emit_pipeline(
                lambda indices, *rest: attend(first + indices[0], *rest),
                grid=(end - first,),
                in_specs=[page_spec, page_spec],
                max_concurrent_steps=max(1, min(_MAX_STAGES, _PIPELINE_BYTES // stage_bytes)),
                init_carry=start,
            )(keys_ref, values_ref)
        own = tile, split, head, part
        maxes_ref[own], sums_ref[own] = row_max, row_sum
        # Registers cannot be sliced within the 64 rows, but SMEM can.
        hopper.store_through_smem(accs_ref.at[own], acc.shape, lambda buffer: buffer, acc)
