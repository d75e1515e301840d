"""Top-k routing inside a Hopper kernel."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from callwright.kernels_pallas.common.hopper import (
    PER_COLUMN,
    full,
    iota,
    launch,
    load,
    vector_layout,
)
from callwright.kernels_pallas.common.operands import TokenCount
from callwright.kernels_pallas.common.weight import round_up
from callwright.kernels_pallas.moe import RoutedExperts

_UNCHOSEN = -1.0


class Routes(NamedTuple):
    experts: jax.Array  # int32 [chosen, rows padded to 128]
    shares: jax.Array  # [rows, experts]


class Choice(NamedTuple):
    """An expert that a token chose, and how every row stands to it."""

    expert: jax.Array
    is_chosen: jax.Array  # [rows]
    shares: jax.Array  # [rows]


def route(routed: RoutedExperts, tokens: TokenCount, **options: Any) -> Routes:
    def work(token: jax.Array, logits_ref: Any, routes: Any) -> None:
        experts, shares = _top_k(logits_ref.at[token], routed)
        routes.shares[token] = shares
        for rank, expert in enumerate(experts):
            routes.experts[rank, token] = expert

    rows, count = routed.logits.shape
    shape: Any = jax.ShapeDtypeStruct
    outputs = shape((routed.chosen, round_up(rows)), jnp.int32), shape((rows, count), jnp.float32)
    routes: Routes = launch(
        "moe_routing", [(tokens.most, work)], routed.logits, Routes._make(outputs), **options
    )
    return routes


def choice_of(
    routed: RoutedExperts, routes: Routes | None, token: jax.Array, rank: jax.Array, count: Any
) -> Choice:
    """Inside a kernel, from references. `count` is that of the real tokens."""
    rows, size = routed.logits.shape
    places = iota((rows,), layout=PER_COLUMN)
    if routes is None:
        experts, all_shares = _top_k(routed.logits.at[0], routed)
        expert = experts[0]
        for other in range(1, len(experts)):
            expert = jnp.where(rank == other, experts[other], expert)
        share = jnp.where(iota((size,), layout=vector_layout(size)) == expert, all_shares, 0).sum()
        return Choice(expert, places == 0, full((rows,), 0, PER_COLUMN) + share)
    expert = routes.experts[rank, token]
    shares = load_column(routes.shares, expert)
    return Choice(expert, (shares != _UNCHOSEN) & (places < count), shares)


def load_column(ref: Any, column: jax.Array | int) -> jax.Array:
    """A vector load must be contiguous, so this one is put together from scalars."""
    rows = ref.shape[0]
    places, vector = iota((rows,), layout=PER_COLUMN), full((rows,), 0, PER_COLUMN)

    def add_eight(group: jax.Array, vector: jax.Array) -> jax.Array:
        for row in (pl.multiple_of(group * 8, 8) + offset for offset in range(8)):
            vector = jnp.where(places == row, ref[row, column], vector)
        return vector

    return jnp.asarray(lax.fori_loop(0, rows // 8, add_eight, vector))


def _top_k(logits_ref: Any, routed: RoutedExperts) -> tuple[list[jax.Array], jax.Array]:
    """The chosen experts, and the share of each of all the experts."""
    logits, count = load(logits_ref), logits_ref.shape[0]
    ids, experts = iota((count,), layout=vector_layout(count)), []
    # Even logits that are not finite must name distinct experts.
    left = jnp.where(jnp.abs(logits) < jnp.inf, logits, 0)
    for _ in range(routed.chosen):
        experts.append(jnp.where(left == left.max(), ids, count - 1).min())
        left = jnp.where(ids == experts[-1], -jnp.inf, left)
    odds, is_chosen = jnp.exp(logits - logits.max()), left == -jnp.inf
    mass = jnp.where(is_chosen, odds, 0).sum() if routed.normalize else odds.sum()
    return experts, jnp.where(is_chosen, odds / mass, _UNCHOSEN)
