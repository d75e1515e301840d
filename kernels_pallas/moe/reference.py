"""The experts as grouped matmuls, over tokens that are sorted into tiles by expert."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from callwright.kernels_pallas.common.operands import TokenCount
from callwright.kernels_pallas.common.tiling import Tiling, tile_by_group
from callwright.kernels_pallas.grouped_matmul import MatmulKernel, Product
from callwright.kernels_pallas.moe import RoutedExperts, SharedExpert
from callwright.kernels_pallas.projection.reference import as_rows, as_tiles


class Sorted(NamedTuple):
    tiling: Tiling
    """Of the choices, except that its sources are tokens."""
    shares: jax.Array  # [rows, chosen]
    is_own: jax.Array  # [rows, chosen]: whether the choice is in a tile


def sort_by_expert(routed: RoutedExperts, tokens: TokenCount, height: int) -> Sorted:
    held, count = routed.gate_up.count, routed.logits.shape[1]
    shares, experts = lax.top_k(jax.nn.softmax(routed.logits), routed.chosen)
    if routed.normalize:
        shares /= shares.sum(-1, keepdims=True)
    is_own = are_own(experts, routed, tokens)
    groups = jnp.where(is_own, experts - routed.first_held, held).ravel()
    tiling = tile_by_group(groups, held, height, has_gaps=held < count)
    return Sorted(replace(tiling, sources=tiling.sources // routed.chosen), shares, is_own)


def are_own(experts: jax.Array, routed: RoutedExperts, tokens: TokenCount) -> jax.Array:
    """[rows, chosen]. Padding, and a choice of another device's expert, read nothing."""
    own, is_real = experts - routed.first_held, jnp.arange(len(experts))[:, None] < tokens.actual
    return is_real & (own >= 0) & (own < routed.gate_up.count)


def moe(
    x: jax.Array,
    routed: RoutedExperts | None,
    shared: SharedExpert | None,
    tokens: TokenCount,
    *,
    matmul: MatmulKernel,
    sort: Callable[[RoutedExperts, TokenCount, int], Sorted] = sort_by_expert,
) -> jax.Array:
    first = []
    if routed:
        height = matmul.tile_rows(len(x) * routed.chosen, routed.logits.shape[1])
        tiling, shares, is_own = sort(routed, tokens, height)
        dtypes = x.dtype, x.dtype
        first.append(
            Product(x, routed.gate_up, tiling.groups, tiling.count, *dtypes, tiling.sources)
        )
    if shared:
        tiles, count = as_tiles(x, tokens, matmul)
        first.append(Product(tiles, shared.gate_up, None, count, x.dtype, x.dtype))
    downs = [experts.down for experts in (routed, shared) if experts]
    second = [
        replace(one, x=wide, matrices=down, sources=None, is_gated=True)
        for one, wide, down in zip(first, matmul.run_all(first), downs, strict=True)
    ]
    results, total = matmul.run_all(second), jnp.zeros(x.shape)
    if routed:
        weighted = tiling.untile(results[0]).reshape(*shares.shape, -1) * shares[..., None]
        # Not a product with zero: another request's NaN would come through that.
        total += jnp.where(is_own[..., None], weighted, 0).sum(1)
    if shared:
        gates = 1 if shared.logits is None else jax.nn.sigmoid(shared.logits)
        total += gates * as_rows(results[-1], len(x))
    return total[None].astype(x.dtype)
