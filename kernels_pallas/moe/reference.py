"""The experts as grouped matmuls, over tokens that are sorted into tiles by expert."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from callwright.kernels_pallas.common.operands import TokenCount
from callwright.kernels_pallas.common.tiling import Tiling, tile_by_group
from callwright.kernels_pallas.grouped_matmul import MatmulKernel, TiledMatmul
from callwright.kernels_pallas.moe import RoutedExperts, SharedExpert
from callwright.kernels_pallas.projection.reference import as_rows, as_tiles

Adapter = Callable[[int, jax.Array, jax.Array, Any], Any]
"""(0 for gate and up or 1 for down, tiles, each row's token, each tile's expert) -> an addend."""


class SortedTokens(NamedTuple):
    tiling: Tiling  # of the (token, rank) pairs, except that its `sources` are tokens
    weights: jax.Array  # [rows, top-k]
    is_local: jax.Array  # [rows, top-k] whether the pair is in a tile


def sort_by_expert(routed: RoutedExperts, tokens: TokenCount, height: int) -> SortedTokens:
    held, count = routed.gate_up.count, routed.logits.shape[1]
    weights, experts = lax.top_k(jax.nn.softmax(routed.logits), routed.chosen)
    if routed.norm_topk_prob:
        weights /= weights.sum(-1, keepdims=True)
    is_local = are_local(experts, routed, tokens)
    groups = jnp.where(is_local, experts - routed.first_held, held).ravel()
    tiling = tile_by_group(groups, held, height, has_gaps=held < count)
    return SortedTokens(replace(tiling, sources=tiling.sources // routed.chosen), weights, is_local)


def are_local(experts: jax.Array, routed: RoutedExperts, tokens: TokenCount) -> jax.Array:
    """[rows, top-k]: false for padding, and for another device's expert."""
    own, is_real = experts - routed.first_held, jnp.arange(len(experts))[:, None] < tokens.actual
    return is_real & (own >= 0) & (own < routed.gate_up.count)


def moe(
    x: jax.Array,  # [rows, hidden]
    routed: RoutedExperts | None,
    shared: SharedExpert | None,
    tokens: TokenCount,
    *,
    matmul: MatmulKernel,
    sort: Callable[[RoutedExperts, TokenCount, int], SortedTokens] = sort_by_expert,
    adapters: Sequence[Adapter] = (),
) -> jax.Array:  # [1, rows, hidden]
    """`adapters` has one for each kind of expert that there is, or is empty."""
    gate_ups: list[TiledMatmul] = []

    def run_all(matmuls: list[TiledMatmul], stage: int) -> list[jax.Array]:
        products = matmul.run_all(matmuls)
        for index, adapter in enumerate(adapters):
            (tiles, rows, _), sources = matmuls[index].tiled_shape, gate_ups[index].sources
            sources = jnp.arange(tiles * rows).reshape(tiles, rows) if sources is None else sources
            change = adapter(stage, matmuls[index].tiles(), sources, matmuls[index].groups)
            products[index] = (products[index] + change).astype(x.dtype)
        return products

    if routed:
        height = matmul.best_tile_rows(len(x) * routed.chosen, routed.logits.shape[1])
        tiling, weights, is_local = sort(routed, tokens, height)
        tiled = tiling.groups, tiling.count, x.dtype, x.dtype, tiling.sources
        gate_ups.append(TiledMatmul(x, routed.gate_up, *tiled))
    if shared:
        tiles, count = as_tiles(x, matmul), tokens.actual[0]
        gate_ups.append(TiledMatmul(tiles, shared.gate_up, None, count, x.dtype, x.dtype))
    downs = [experts.down for experts in (routed, shared) if experts]
    down_matmuls = [
        replace(one, x=wide, matrices=down, sources=None, swiglu=True)
        for one, wide, down in zip(gate_ups, run_all(gate_ups, 0), downs, strict=True)
    ]
    results, total = run_all(down_matmuls, 1), jnp.zeros(x.shape)
    if routed:
        weighted = tiling.untile(results[0]).reshape(*weights.shape, -1) * weights[..., None]
        # A pair in no tile reads another request's row. Multiplying by zero would let NaN through.
        total += jnp.where(is_local[..., None], weighted, 0).sum(1)
    if shared:
        gates = 1 if shared.logits is None else jax.nn.sigmoid(shared.logits)
        total += gates * as_rows(results[-1], len(x))
    return total[None].astype(x.dtype)
