"""Paged attention for Hopper GPUs, in Mosaic GPU. A block serves 64 query rows of one KV head."""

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
from callwright.kernels_pallas.paged_attention.query_tiles import MASKED, tile_queries
from callwright.kernels_pallas.precision import bfloat16_terms, term_count

PAGE_SIZE = 64
HEAD_ALIGNMENT = 64
"""64 values of bfloat16 fill one 128-byte swizzle."""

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
    result = plgpu.kernel(
        functools.partial(_kernel, scale=scale),
        out_type=jax.ShapeDtypeStruct(tiled.queries.shape, jnp.float32),
        scratch_types=[term_buffers(WGMMA_ROWS, head_size, terms), page_buffers],
        grid=(tiles, kv_heads, rows // WGMMA_ROWS),
        grid_names=("tile", "head", "part"),
        interpret=interpret,
        kernel_name="paged_attention",
    )(
        tiled.tiling.count[None],
        layer[None],
        tiled.tiling.groups,
        tiled.lengths,
        layout.page_table,
        tiled.positions,
        tiled.queries,
        *cache,
    )
    return tiled.untile(result).astype(queries.dtype)


def _kernel(
    count_ref: Any,
    layer_ref: Any,
    sequences_ref: Any,
    lengths_ref: Any,
    page_table_ref: Any,
    positions_ref: Any,
    queries_ref: Any,
    keys_ref: Any,
    values_ref: Any,
    out_ref: Any,
    query_buffers: list[Any],
    page_buffers: list[Any],
    *,
    scale: float,
) -> None:
    tile, head = lax.axis_index("tile"), lax.axis_index("head")
    own_rows = pl.ds(lax.axis_index("part") * WGMMA_ROWS, WGMMA_ROWS)
    page_size, head_size = keys_ref.shape[2], queries_ref.shape[3]

    @pl.when(tile < count_ref[0])
    def _() -> None:
        layer, sequence = layer_ref[0], sequences_ref[tile]
        page_count = pl.cdiv(lengths_ref[tile], page_size)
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
            _, mass, total = lax.fori_loop(0, page_count, attend_from_memory, start)
        else:
            page_spec = plgpu.BlockSpec(
                (None, None, page_size, head_size),
                lambda page: (layer, page_table_ref[sequence, page], 0, head),
                transforms=swizzled(keys_ref.dtype, head_size),
            )
            _, mass, total = plgpu.emit_pipeline(
                lambda indices, *rest: attend(*indices, *rest),
                grid=(page_count,),
                in_specs=[page_spec, page_spec],
                max_concurrent_steps=pipeline_stages(2 * page_size * head_size * 2),
                init_carry=start,
            )(keys_ref, values_ref)
        out_ref[tile, head, own_rows] = total / across(mass, total)
