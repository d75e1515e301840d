"""An attention layer of a small step for Hopper GPUs, in three launches.

The first normalizes and rotates a head a block, and writes it to the cache or to its query tile.
The second is flash decoding, with each sequence's pages split among blocks. The third merges the
splits and applies the gate. Neither can join the second: there a block needs other blocks' keys,
and leaves only its own split.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from callwright.kernels_pallas.common.hopper import (
    WGMMA_ROWS,
    full,
    joined,
    launch,
    load,
    sigmoid,
    unravel,
    vector_layout,
)
from callwright.kernels_pallas.common.operands import MAX_DECODE_TOKENS, NormWeights, TokenCount
from callwright.kernels_pallas.gated_attention import AttentionHeads, reference
from callwright.kernels_pallas.paged_attention import KVPages, PagedAttention, TokenLayout, to_cache
from callwright.kernels_pallas.paged_attention.gpu import attend_splits, query_tiles
from callwright.kernels_pallas.paged_attention.query_tiles import MASKED

_SPLITS_AT_ONCE = 16  # their loads are in flight together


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
    rotation: jax.Array,
    cache: KVPages,
    layer: jax.Array,
    layout: TokenLayout,
    tokens: TokenCount,
    *,
    attend: PagedAttention,
    **options: Any,
) -> tuple[jax.Array, KVPages]:
    if tokens.most > MAX_DECODE_TOKENS:
        operands = heads, rotation, cache, layer, layout, tokens
        return reference.gated_attention(*operands, attend=attend)
    most, sharing = tokens.most, heads.count // heads.kv_count
    layout = layout._replace(sequences=layout.sequences[:most], positions=layout.positions[:most])
    tiles = query_tiles(layout, sharing)
    places, per_tile = tiles.tiling.places, tiles.tiling.sources.shape[1]
    shape = len(tiles.positions), heads.kv_count, tiles.positions.shape[1]
    cache_refs = [jax.new_ref(part) for part in cache]
    queries = launch(
        "rope_and_cache",
        [(most * heads.count, functools.partial(_query, per_tile)), (most * heads.kv_count, _key)],
        _Refs(heads, rotation, cache_refs, layer[None], layout, places, tokens.actual),
        jax.ShapeDtypeStruct((*shape, cache.keys.shape[-1] // heads.kv_count), heads.dtype),
        **options,
    )
    cache = KVPages(*map(jax.freeze, cache_refs))
    splits = attend_splits(queries, tiles, cache, layer, layout, heads.scale, **options)
    mixed = launch(
        "merge_and_gate",
        [(most * heads.count, functools.partial(_merge, per_tile))],
        (heads, places, tokens.actual, splits),
        jax.ShapeDtypeStruct((len(heads.queries), heads.count * heads.size), heads.dtype),
        **options,
    )
    return mixed, cache


def _tiled_place(
    heads: AttentionHeads, per_tile: int, place: jax.Array, head: jax.Array
) -> list[jax.Array]:
    """The tile, KV head and row of one head of a token."""
    sharing = heads.count // heads.kv_count
    (tile, offset), (kv_head, rank) = unravel(place, per_tile), unravel(head, sharing)
    return [tile, kv_head, offset * sharing + rank]


def _query(per_tile: int, block: jax.Array, refs: _Refs, queries_ref: Any) -> None:
    heads = refs.heads
    token, head = unravel(block, heads.count)

    @pl.when(token < refs.count[0])
    def _() -> None:
        source = heads.queries.at[
            token, pl.ds(head * heads.size * (1 + heads.has_gate), heads.size)
        ]
        place = _tiled_place(heads, per_tile, refs.places[token], head)
        query = joined(_rotated(source, heads.query_norm, token, refs), queries_ref.shape[-1])
        queries_ref[*place] = query.astype(queries_ref.dtype)


def _key(block: jax.Array, refs: _Refs, _queries_ref: Any) -> None:
    heads, (keys_ref, values_ref), layout = refs.heads, refs.cache, refs.layout
    token, head = unravel(block, heads.kv_count)

    @pl.when(token < refs.count[0])
    def _() -> None:
        own, width = pl.ds(head * heads.size, heads.size), keys_ref.shape[-1] // heads.kv_count
        entry, offset = unravel(layout.positions[token], keys_ref.shape[2])
        page = layout.page_table[layout.sequences[token], entry]
        place = refs.layer[0], page, offset, pl.ds(head * width, width)
        key = _rotated(heads.keys.at[token, own], heads.key_norm, token, refs)
        value = load(heads.values.at[token, own])
        value = jnp.where(jnp.abs(value) < jnp.inf, value, 0)  # as the reference says
        for ref, pieces in ((keys_ref, key), (values_ref, [value])):
            rounded = joined(pieces, width).astype(heads.dtype)
            ref[place] = to_cache(rounded.astype(jnp.float32), ref.dtype)


def _rotated(ref: Any, norm: NormWeights | None, token: jax.Array, refs: _Refs) -> list[jax.Array]:
    """A head in pieces: the two halves that turn, and any rest."""
    half, size = refs.rotation.shape[-1], ref.shape[0]
    spans = [slice(0, half), slice(half, 2 * half), *[slice(2 * half, size)] * (2 * half < size)]
    pieces = [load(ref.at[span]) for span in spans]
    if norm:
        factor = lax.rsqrt(sum((one * one).sum() for one in pieces) / size + norm.epsilon)
        scales = (load(norm.scales.at[refs.layer[0], span]) + norm.offset for span in spans)
        pieces = [one * factor * scale for one, scale in zip(pieces, scales, strict=True)]
    (first, second, *rest), (cos, sin) = (
        pieces,
        (load(refs.rotation.at[n, token, 0]) for n in (0, 1)),
    )
    return [first * cos - second * sin, second * cos + first * sin, *rest]


def _merge(per_tile: int, block: jax.Array, refs: Any, out_ref: Any) -> None:
    heads, places_ref, count_ref, splits = refs
    (token, head), size, count = unravel(block, heads.count), heads.size, splits.peaks.shape[1]
    at_once = min(count, _SPLITS_AT_ONCE)

    @pl.when(token < count_ref[0])
    def _() -> None:
        tile, kv_head, row = _tiled_place(heads, per_tile, places_ref[token], head)

        def read(index: jax.Array) -> tuple[jax.Array, ...]:
            """An empty split stored nothing. It reads the last, which never is, at no weight."""
            split = jnp.minimum(index, count - 1)
            start, end = (splits.bounds[tile, split + side] for side in (0, 1))
            is_used = (index < count) & (start < end)
            place = tile, jnp.where(is_used, split, count - 1), kv_head, *unravel(row, WGMMA_ROWS)
            peak = jnp.where(is_used, splits.peaks[place], MASKED)
            return peak, splits.masses[place], load(splits.totals.at[*place, :size])

        def add_group(group: jax.Array, merged: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            softmaxes = [merged, *(read(group * at_once + index) for index in range(at_once))]
            peaks, masses, totals = zip(*softmaxes, strict=True)
            peak = functools.reduce(jnp.maximum, peaks)
            shares = [jnp.exp(one - peak) for one in peaks]
            sums = (
                functools.reduce(jnp.add, map(jnp.multiply, shares, n)) for n in (masses, totals)
            )
            return peak, *sums

        nothing = jnp.float32(MASKED), jnp.float32(0), full((size,), 0, vector_layout(size))
        _, mass, total = lax.fori_loop(0, -(-count // at_once), add_group, nothing)
        if heads.has_gate:
            total *= sigmoid(load(heads.queries.at[token, pl.ds((2 * head + 1) * size, size)]))
        out_ref[token, pl.ds(head * size, size)] = (total / mass).astype(heads.dtype)
