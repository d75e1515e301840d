"""The MoE router's softmax and top-k, for GPUs."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from callwright.kernels_pallas.common import mosaic
from callwright.kernels_pallas.common.mosaic import PER_COLUMN, full, iota, load
from callwright.kernels_pallas.common.operands import TokenCount
from callwright.kernels_pallas.common.weight import round_up
from callwright.kernels_pallas.moe import RoutedExperts

_UNCHOSEN = -1.0


class Routes(NamedTuple):
    experts: jax.Array  # int32 [top-k, rows padded to 128]
    weights: jax.Array  # [rows, experts] routing weights, or _UNCHOSEN


class ChosenExpert(NamedTuple):
    """One token's choice of an expert, with which rows chose it too, and at what weight."""

    expert: jax.Array
    is_chosen: jax.Array  # [rows]
    weights: jax.Array  # [rows]


def route(routed: RoutedExperts, tokens: TokenCount, **options: Any) -> Routes:
    def work(token: jax.Array, logits_ref: Any, routes: Any) -> None:
        experts, weights = _top_k(logits_ref.at[token], routed)
        routes.weights[token] = weights
        for rank, expert in enumerate(experts):
            routes.experts[rank, token] = expert

    rows, count = routed.logits.shape
    shape: Any = jax.ShapeDtypeStruct
    outputs = shape((routed.chosen, round_up(rows)), jnp.int32), shape((rows, count), jnp.float32)
    routes: Routes = mosaic.launch(
        "moe_routing", [(tokens.most, work)], routed.logits, Routes._make(outputs), **options
    )
    return routes


def chosen_expert(
    routed: RoutedExperts, routes: Routes | None, token: jax.Array, rank: jax.Array, count: Any
) -> ChosenExpert:
    """Inside a kernel. With no `routes` it routes the only token. `count` is the real tokens'."""
    rows, size = routed.logits.shape
    places = iota((rows,), layout=PER_COLUMN)
    if routes is None:
        experts, all_weights = _top_k(routed.logits.at[0], routed)
        expert = experts[0]
        for other in range(1, len(experts)):
            expert = jnp.where(rank == other, experts[other], expert)
        weight = jnp.where(
            iota((size,), layout=mosaic.vector_layout(size)) == expert, all_weights, 0
        ).sum()
        return ChosenExpert(expert, places == 0, full((rows,), 0, PER_COLUMN) + weight)
    expert = routes.experts[rank, token]
    weights = load_column(routes.weights, expert)
    return ChosenExpert(expert, (weights != _UNCHOSEN) & (places < count), weights)


def load_column(ref: Any, column: jax.Array | int) -> jax.Array:
    """`ref[:, column]`. A vector load must be contiguous, so this one is built from scalars."""
    rows = ref.shape[0]
    places, vector = iota((rows,), layout=PER_COLUMN), full((rows,), 0, PER_COLUMN)

    def add_eight(group: jax.Array, vector: jax.Array) -> jax.Array:
        for row in (pl.multiple_of(group * 8, 8) + offset for offset in range(8)):
            vector = jnp.where(places == row, ref[row, column], vector)
        return vector

    return jnp.asarray(lax.fori_loop(0, rows // 8, add_eight, vector))


def _top_k(logits_ref: Any, routed: RoutedExperts) -> tuple[list[jax.Array], jax.Array]:
    """The chosen experts, and a routing weight for every expert."""
    logits, count = load(logits_ref), logits_ref.shape[0]
    ids, experts = iota((count,), layout=mosaic.vector_layout(count)), []
    # Even logits that are not finite must name distinct experts.
    remaining = jnp.where(jnp.abs(logits) < jnp.inf, logits, 0)
    for _ in range(routed.chosen):
        experts.append(jnp.where(remaining == remaining.max(), ids, count - 1).min())
        remaining = jnp.where(ids == experts[-1], -jnp.inf, remaining)
    probs, is_chosen = jnp.exp(logits - logits.max()), remaining == -jnp.inf
    denominator = jnp.where(is_chosen, probs, 0).sum() if routed.norm_topk_prob else probs.sum()
    return experts, jnp.where(is_chosen, probs / denominator, _UNCHOSEN)
