"""Paged attention for GPUs, with flash decoding.

Each sequence's pages are split among several blocks. A block runs an online softmax for 64 query
rows of one KV head over its split, and the splits are merged afterwards.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from callwright.kernels_pallas.common import mosaic
from callwright.kernels_pallas.common.conversions import fp8_to_float
from callwright.kernels_pallas.common.gpu import Gpu
from callwright.kernels_pallas.common.mosaic import MMA_ROWS, PER_ROW, full, iota
from callwright.kernels_pallas.common.pipeline import Stream, run_pipeline, stage_bytes
from callwright.kernels_pallas.common.precision import bfloat16_terms, term_count
from callwright.kernels_pallas.common.tensor_cores import matmul, matmul_add
from callwright.kernels_pallas.common.weight import round_up
from callwright.kernels_pallas.paged_attention import FP8_BITS, KVPages, TokenLayout, from_cache
from callwright.kernels_pallas.paged_attention.query_tiles import (
    MASKED,
    QueryTiles,
    heads_per_kv_head,
    plan_tiles,
)

PAGE_SIZE = 64
TILE_ROWS = MMA_ROWS
HEAD_ALIGNMENT = 64
"""64 values of bfloat16 fill one 128-byte swizzle."""

_MAX_SPLITS = 64  # the merge reads them all
_MIN_SPLIT_PAGES = 4  # when the page table is full
_SWIZZLE_ROWS = 8
_MAX_STAGES = 4
_COMPILERS_SMEM = 8 << 10 if jax.__version_info__ < (0, 12, 1) else 0  # older Mosaic takes this too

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
    *,
    gpu: Gpu,
    **options: Any,
) -> SplitSoftmax:
    tiles, kv_heads, rows, head_size = queries.shape
    # A bfloat16 page is multiplied where its copy lands. Others are converted into these buffers.
    page_terms = 0 if cache.keys.dtype == jnp.bfloat16 else term_count(cache.keys.dtype)
    keys_per_step = _keys_per_step(gpu, cache.keys.shape[2], head_size)
    page_buffers = mosaic.term_buffers(keys_per_step, head_size, page_terms)
    parts = rows // MMA_ROWS
    splits = split_count(gpu, tiles * kv_heads * parts, layout.page_table.shape[1])
    lengths, count = tiled.lengths, tiled.tiling.count[None]
    # At decode most rows are padding, and storing them would cost half as much as reading the keys.
    stored_rows = min(MMA_ROWS, round_up(tiled.rows_in_use, _SWIZZLE_ROWS))
    blocks = tiles, splits, kv_heads, parts
    per_row = jax.ShapeDtypeStruct((*blocks, MMA_ROWS), jnp.float32)
    plan = layer[None], tiled.tiling.groups, (lengths, count), layout.page_table, tiled.positions
    maxes, sums, accs = mosaic.launch(
        "paged_attention",
        [(math.prod(blocks), functools.partial(_attend, gpu=gpu, scale=scale))],
        (*plan, queries, cache),
        (per_row, per_row, jax.ShapeDtypeStruct((*blocks, stored_rows, head_size), jnp.float32)),
        [mosaic.term_buffers(MMA_ROWS, head_size, term_count(queries.dtype)), page_buffers],
        gpu=gpu,
        **options,
    )
    # Each block works its own out too, which spares a prefill, with its one split, a launch.
    lengths = jnp.where(jnp.arange(tiles) < count, lengths, 0)
    bounds = _first_page(lengths[:, None], cache.keys.shape[2], jnp.arange(splits + 1), splits)
    return SplitSoftmax(maxes, sums, accs, bounds)


def split_count(gpu: Gpu, blocks: int, most_pages: int) -> int:
    """How many ways to split each sequence, in a step that would otherwise have `blocks`."""
    return max(1, min(gpu.wanted_blocks // blocks, most_pages // _MIN_SPLIT_PAGES, _MAX_SPLITS))


def _first_page(length: jax.Array, page_size: int, split: jax.Array, splits: int) -> jax.Array:
    """The splits take even shares of the pages that hold this many keys."""
    return lax.div(lax.div(length + (page_size - 1), page_size) * split, splits)


def _merge(splits: SplitSoftmax) -> jax.Array:
    """Combine the splits along axis 1. An empty split stored nothing, so it may hold NaN."""
    maxes, sums, accs, bounds = splits
    maxes, sums = (part[..., : accs.shape[-2], None] for part in (maxes, sums))
    if accs.shape[1] == 1:  # then only a spare tile is empty, and no token reads one
        return (accs / sums)[:, 0]
    has_pages = jnp.expand_dims(jnp.diff(bounds) > 0, range(2, accs.ndim))
    rescales = jnp.exp(maxes - maxes.max(1, keepdims=True, where=has_pages, initial=MASKED))
    return (rescales * accs).sum(1, where=has_pages) / (rescales * sums).sum(1, where=has_pages)


def _keys_per_step(gpu: Gpu, page_size: int, head_size: int) -> int:
    """For a long head, half a page leaves `mma` enough registers, and SMEM room for two stages."""
    return page_size if gpu.uses_wgmma or head_size <= 128 else page_size // 2


def _attend(
    block: jax.Array,
    refs: Any,
    out_refs: Any,
    query_buffers: list[Any],
    page_buffers: list[Any],
    *,
    gpu: Gpu,
    scale: float,
) -> None:
    layer_ref, sequences_ref, sizes, page_table_ref, positions_ref, queries_ref, cache = refs
    maxes_ref, sums_ref, accs_ref = out_refs
    tile, split, head, part = mosaic.unravel(block, *maxes_ref.shape[1:4])
    own_rows = pl.ds(part * MMA_ROWS, MMA_ROWS)
    page_size, head_size = cache.keys.shape[2], queries_ref.shape[3]
    size = _keys_per_step(gpu, page_size, head_size)
    (lengths_ref, count_ref), splits = sizes, maxes_ref.shape[1]
    length = jnp.where(tile < count_ref[0], lengths_ref[tile], 0)
    first, end = (_first_page(length, page_size, split + side, splits) for side in (0, 1))
    buffers = *query_buffers, *page_buffers
    free = gpu.buffer_bytes() - sum(math.prod(one.shape) * one.dtype.itemsize for one in buffers)
    free -= _COMPILERS_SMEM

    def widen(stored: jax.Array) -> jax.Array:
        is_emulated = stored.dtype == FP8_BITS and not gpu.has_fp8
        return fp8_to_float(stored) if is_emulated else from_cache(stored, jnp.float32)

    @pl.when(first < end)
    def _() -> None:
        layer, sequence = layer_ref[0], sequences_ref[tile]
        positions = plgpu.load(positions_ref.at[tile, own_rows], layout=PER_ROW, optimized=False)
        queries = mosaic.stage_in_smem(gpu, queries_ref.at[tile, head, own_rows], query_buffers)

        def terms_of(ref: Any) -> list[Any]:
            return mosaic.stage_in_smem(gpu, ref, page_buffers, widen) if page_buffers else [ref]

        def place(step: jax.Array) -> tuple[Any, ...]:
            page, piece = mosaic.unravel(step, page_size // size)
            return layer, page_table_ref[sequence, first + page], piece, head

        def attend(step: jax.Array, pages: Sequence[Any], softmax: _Softmax) -> _Softmax:
            last_max, row_sum, acc = softmax
            scores = matmul(gpu, queries, mosaic.transposed(terms_of(pages[0])))
            last_visible = positions - (first * page_size + step * size)
            visible = iota(scores.shape, 1) <= mosaic.broadcast_column(last_visible, scores)
            scores = jnp.where(visible, scores * scale, MASKED)
            row_max = jnp.maximum(last_max, scores.max(axis=1))
            probs = jnp.exp(scores - mosaic.broadcast_column(row_max, scores))
            rescale = jnp.exp(last_max - row_max)
            prob_terms = bfloat16_terms(probs, len(queries))
            acc *= mosaic.broadcast_column(rescale, acc)
            acc = matmul_add(gpu, acc, prob_terms, terms_of(pages[1]))
            if not gpu.uses_wgmma:
                mosaic.commit_smem(gpu)  # the pipeline will overwrite what the threads read
            return row_max, rescale * row_sum + probs.sum(axis=1), acc

        def attend_from_memory(step: jax.Array, softmax: _Softmax) -> _Softmax:
            return attend(step, [one.in_place(step) for one in streams], softmax)

        streams = [Stream(ref, (None, None, size, head_size), place) for ref in cache]
        steps = (end - first) * (page_size // size)
        per_row = (full((MMA_ROWS,), value, PER_ROW) for value in (MASKED, 0))
        start = *per_row, full((MMA_ROWS, head_size), 0)
        if cache.keys.dtype == jnp.float32:
            # The two bfloat16 terms of a float32 page leave no room in SMEM for a pipeline.
            row_max, row_sum, acc = lax.fori_loop(0, steps, attend_from_memory, start)
        else:
            stages = max(1, min(_MAX_STAGES, free // stage_bytes(gpu, streams)))
            row_max, row_sum, acc = run_pipeline(gpu, attend, streams, steps, stages, start)
        own = tile, split, head, part
        maxes_ref[own], sums_ref[own] = row_max, row_sum
        # Registers cannot be sliced within the 64 rows, but SMEM can.
        width = head_size if acc.size * acc.dtype.itemsize <= free else head_size // 2
        for columns in (slice(at, at + width) for at in range(0, head_size, width)):
            target, shape = accs_ref.at[*own, :, columns], (MMA_ROWS, width)
            mosaic.store_through_smem(gpu, target, shape, lambda buffer: buffer, acc[:, columns])
