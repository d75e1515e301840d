"""The attention layer of a decode step for GPUs, in three launches.

1. `rope_and_cache`: each block applies QK-norm and RoPE to one head of one token, and writes it to
   its query tile or to the cache.
2. Flash decoding, from `paged_attention`. It reads keys that other blocks of 1 wrote.
3. `merge_and_gate`: combines the splits that other blocks of 2 wrote, and applies the output gate.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from callwright.kernels_pallas.common import mosaic
from callwright.kernels_pallas.common.conversions import float_to_fp8
from callwright.kernels_pallas.common.gpu import Gpu
from callwright.kernels_pallas.common.mosaic import MMA_ROWS, full, load
from callwright.kernels_pallas.common.operands import MAX_DECODE_TOKENS, NormWeights, TokenCount
from callwright.kernels_pallas.gated_attention import AttentionHeads, reference
from callwright.kernels_pallas.paged_attention import (
    FP8_BITS,
    KVPages,
    PagedAttention,
    TokenLayout,
    to_cache,
)
from callwright.kernels_pallas.paged_attention.gpu import attend_splits, query_tiles
from callwright.kernels_pallas.paged_attention.query_tiles import MASKED

_SPLITS_AT_ONCE = 16  # the merge keeps this many loads in flight


class _Refs(NamedTuple):
    heads: Any
    rotation: Any
    cache: Any
    layer: Any
    layout: Any
    places: Any
    count: Any


def gated_attention(
    heads: AttentionHeads,
    rotation: jax.Array,  # [2, rows, 1, rotary size / 2]
    cache: KVPages,
    layer: jax.Array,
    layout: TokenLayout,
    tokens: TokenCount,
    *,
    attend: PagedAttention,
    gpu: Gpu,
    **options: Any,
) -> tuple[jax.Array, KVPages]:  # [rows, heads * size]
    if tokens.most > MAX_DECODE_TOKENS:
        operands = heads, rotation, cache, layer, layout, tokens
        return reference.gated_attention(*operands, attend=attend)
    most, group_size = tokens.most, heads.count // heads.kv_count
    layout = TokenLayout(layout.sequences[:most], layout.positions[:most], layout.page_table)
    tiles = query_tiles(layout, group_size)
    places, per_tile = tiles.tiling.places, tiles.tiling.sources.shape[1]
    shape = len(tiles.positions), heads.kv_count, tiles.positions.shape[1]
    cache_refs = [jax.new_ref(part) for part in cache]
    queries = mosaic.launch(
        "rope_and_cache",
        [
            (most * heads.count, functools.partial(_write_query, per_tile)),
            (most * heads.kv_count, functools.partial(_write_key_and_value, gpu)),
        ],
        _Refs(heads, rotation, cache_refs, layer[None], layout, places, tokens.actual),
        jax.ShapeDtypeStruct((*shape, cache.keys.shape[-1] // heads.kv_count), heads.dtype),
        gpu=gpu,
        **options,
    )
    cache = KVPages(*map(jax.freeze, cache_refs))
    splits = attend_splits(queries, tiles, cache, layer, layout, heads.scale, gpu=gpu, **options)
    attended = mosaic.launch(
        "merge_and_gate",
        [(most * heads.count, functools.partial(_merge, per_tile))],
        (heads, places, tokens.actual, splits),
        jax.ShapeDtypeStruct((len(heads.queries), heads.count * heads.size), heads.dtype),
        gpu=gpu,
        **options,
    )
    return attended, cache


def _tiled_place(
    heads: AttentionHeads, per_tile: int, place: jax.Array, head: jax.Array
) -> list[jax.Array]:
    """The tile, KV head and row of one head of a token."""
    group_size = heads.count // heads.kv_count
    tile, offset = mosaic.unravel(place, per_tile)
    kv_head, rank = mosaic.unravel(head, group_size)
    return [tile, kv_head, offset * group_size + rank]


def _write_query(per_tile: int, block: jax.Array, refs: _Refs, queries_ref: Any) -> None:
    heads = refs.heads
    token, head = mosaic.unravel(block, heads.count)

    @pl.when(token < refs.count[0])
    def _() -> None:
        start = head * heads.size * (1 + heads.has_gate)
        source = heads.queries.at[token, pl.ds(start, heads.size)]
        place = _tiled_place(heads, per_tile, refs.places[token], head)
        query = mosaic.concatenate(
            _rotated(source, heads.query_norm, token, refs), queries_ref.shape[-1]
        )
        queries_ref[*place] = query.astype(queries_ref.dtype)


def _write_key_and_value(gpu: Gpu, block: jax.Array, refs: _Refs, _queries_ref: Any) -> None:
    heads, (keys_ref, values_ref), layout = refs.heads, refs.cache, refs.layout
    token, head = mosaic.unravel(block, heads.kv_count)

    @pl.when(token < refs.count[0])
    def _() -> None:
        own, width = pl.ds(head * heads.size, heads.size), keys_ref.shape[-1] // heads.kv_count
        entry, offset = mosaic.unravel(layout.positions[token], keys_ref.shape[2])
        page = layout.page_table[layout.sequences[token], entry]
        place = refs.layer[0], page, offset, pl.ds(head * width, width)
        key = _rotated(heads.keys.at[token, own], heads.key_norm, token, refs)
        value = load(heads.values.at[token, own])
        value = jnp.where(jnp.abs(value) < jnp.inf, value, 0)  # the reference explains why
        for ref, pieces in ((keys_ref, key), (values_ref, [value])):
            rounded = mosaic.concatenate(pieces, width).astype(heads.dtype).astype(jnp.float32)
            is_emulated = ref.dtype == FP8_BITS and not gpu.has_fp8
            ref[place] = float_to_fp8(rounded) if is_emulated else to_cache(rounded, ref.dtype)


def _rotated(ref: Any, norm: NormWeights | None, token: jax.Array, refs: _Refs) -> list[jax.Array]:
    """A head after QK-norm and RoPE, in pieces: the two rotated halves, and any rest."""
    half, size = refs.rotation.shape[-1], ref.shape[0]
    spans = [slice(0, half), slice(half, 2 * half), *[slice(2 * half, size)] * (2 * half < size)]
    pieces = [load(ref.at[span]) for span in spans]
    if norm:
        factor = lax.rsqrt(sum((one * one).sum() for one in pieces) / size + norm.epsilon)
        scales = (load(norm.scales.at[refs.layer[0], span]) + norm.offset for span in spans)
        pieces = [one * factor * scale for one, scale in zip(pieces, scales, strict=True)]
    first, second, *rest = pieces
    cos, sin = (load(refs.rotation.at[n, token, 0]) for n in (0, 1))
    return [first * cos - second * sin, second * cos + first * sin, *rest]


def _merge(per_tile: int, block: jax.Array, refs: Any, out_ref: Any) -> None:
    heads, places_ref, count_ref, splits = refs
    token, head = mosaic.unravel(block, heads.count)
    size, count = heads.size, splits.maxes.shape[1]
    at_once = min(count, _SPLITS_AT_ONCE)

    @pl.when(token < count_ref[0])
    def _() -> None:
        tile, kv_head, row = _tiled_place(heads, per_tile, places_ref[token], head)

        def read(index: jax.Array) -> tuple[jax.Array, ...]:
            """For an empty split, read the last one, which is never empty, at zero weight."""
            split = jnp.minimum(index, count - 1)
            start, end = (splits.bounds[tile, split + side] for side in (0, 1))
            is_used = (index < count) & (start < end)
            split = jnp.where(is_used, split, count - 1)
            place = tile, split, kv_head, *mosaic.unravel(row, MMA_ROWS)
            row_max = jnp.where(is_used, splits.maxes[place], MASKED)
            return row_max, splits.sums[place], load(splits.accs.at[*place, :size])

        def add_group(group: jax.Array, merged: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            softmaxes = [merged, *(read(group * at_once + index) for index in range(at_once))]
            maxes, sums, accs = zip(*softmaxes, strict=True)
            row_max = functools.reduce(jnp.maximum, maxes)
            rescales = [jnp.exp(one - row_max) for one in maxes]
            scaled = (map(jnp.multiply, rescales, parts) for parts in (sums, accs))
            return row_max, *(functools.reduce(jnp.add, parts) for parts in scaled)

        nothing = jnp.float32(MASKED), jnp.float32(0), full((size,), 0, mosaic.vector_layout(size))
        _, row_sum, acc = lax.fori_loop(0, -(-count // at_once), add_group, nothing)
        if heads.has_gate:
            acc *= mosaic.sigmoid(load(heads.queries.at[token, pl.ds((2 * head + 1) * size, size)]))
        out_ref[token, pl.ds(head * size, size)] = (acc / row_sum).astype(heads.dtype)
