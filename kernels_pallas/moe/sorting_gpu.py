"""Sorts a prefill step's tokens into tiles by expert, for GPUs, with a block an expert."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from callwright.kernels_pallas.common.mosaic import iota, launch, vector_layout
from callwright.kernels_pallas.common.operands import TokenCount
from callwright.kernels_pallas.common.tiling import Tiling, most_tiles
from callwright.kernels_pallas.common.weight import round_up
from callwright.kernels_pallas.moe import RoutedExperts
from callwright.kernels_pallas.moe.reference import SortedTokens, are_local
from callwright.kernels_pallas.moe.routing_gpu import route


def sort_by_expert(
    routed: RoutedExperts, tokens: TokenCount, height: int, **options: Any
) -> SortedTokens:
    """Like the reference, but entries for spare tiles and untiled pairs may hold anything."""
    rows, held, chosen = len(routed.logits), routed.gate_up.count, routed.chosen
    routes = route(routed, tokens, **options)
    experts = routes.experts[:, :rows].T
    is_local = are_local(experts, routed, tokens)
    candidates = routed.first_held + jnp.arange(round_up(held))
    sizes = ((candidates[:, None, None] == experts) & is_local).sum((1, 2))

    def work(expert: jax.Array, refs: Any, out_refs: Any) -> None:
        experts_ref, sizes_ref, first_held_ref, tokens_ref = refs
        groups_ref, count_ref, sources_ref, places_ref = out_refs
        tile_counts = lax.div(_integers(sizes_ref) + (height - 1), height)
        first = jnp.where(_indices(sizes_ref) < expert, tile_counts, 0).sum()
        size, token, beyond = sizes_ref[expert], _indices(experts_ref.at[0]), rows * chosen
        own_tiles = lax.div(size + (height - 1), height)
        choices = jnp.zeros_like(token) + beyond
        for rank in range(chosen):
            is_chosen = _integers(experts_ref.at[rank]) == first_held_ref[0] + expert
            choices = jnp.where(is_chosen & (token < tokens_ref[0]), token * chosen + rank, choices)

        # Each of this expert's pairs in turn, as token * top-k + rank, takes the next place.
        def place_next(place: jax.Array, last: jax.Array) -> jax.Array:
            choice = jnp.where(choices > last, choices, beyond).min()
            sources_ref[place], places_ref[choice] = lax.div(choice, chosen), place
            return choice

        lax.fori_loop(first * height, first * height + size, place_next, jnp.int32(-1))

        @pl.loop(first * height + size, (first + own_tiles) * height)
        def _(place: jax.Array) -> None:
            sources_ref[place] = jnp.int32(0)

        @pl.loop(first, first + own_tiles)
        def _(tile: jax.Array) -> None:
            groups_ref[tile] = expert

        @pl.when(expert == held - 1)
        def _() -> None:
            count_ref[0] = first + own_tiles

    tiles = most_tiles(rows * chosen, held, height)
    groups, count, sources, places = launch(
        "moe_sorting",
        [(held, work)],
        (routes.experts, sizes, routed.first_held, tokens.actual),
        [jax.ShapeDtypeStruct((n,), jnp.int32) for n in (tiles, 1, tiles * height, rows * chosen)],
        **options,
    )
    weights = jnp.take_along_axis(routes.weights, experts, 1, mode="clip")
    return SortedTokens(
        Tiling(groups, count[0], sources.reshape(tiles, height), places), weights, is_local
    )


def _integers(ref: Any) -> jax.Array:
    return jnp.asarray(plgpu.load(ref, layout=vector_layout(ref.shape[0]), optimized=False))


def _indices(ref: Any) -> jax.Array:
    return iota(ref.shape, layout=vector_layout(ref.shape[0]))
