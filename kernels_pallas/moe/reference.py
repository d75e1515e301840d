"""The experts as grouped matmuls, over tokens that are sorted into tiles by expert."""

import jax
import jax.numpy as jnp
from jax import lax

from callwright.kernels_pallas.grouped_matmul import MatmulKernel
from callwright.kernels_pallas.moe import RoutedExperts, SharedExpert
from callwright.kernels_pallas.operands import Matrices, TokenCount
from callwright.kernels_pallas.projection.reference import projection
from callwright.kernels_pallas.tiling import tile_by_group


def moe(
    x: jax.Array,
    routed: RoutedExperts | None,
    shared: SharedExpert | None,
    tokens: TokenCount,
    *,
    matmul: MatmulKernel,
) -> jax.Array:
    total = _routed(x, routed, tokens, matmul)[None] if routed else jnp.zeros((1, *x.shape))
    if shared:
        (gate_up,) = projection(x, [shared.gate_up], tokens, matmul=matmul)
        hidden = _swiglu(gate_up[0]).astype(x.dtype)
        (result,) = projection(hidden, [shared.down], tokens, matmul=matmul)
        total += result if shared.logits is None else jax.nn.sigmoid(shared.logits) * result
    return total


def _routed(
    x: jax.Array, routed: RoutedExperts, tokens: TokenCount, matmul: MatmulKernel
) -> jax.Array:
    held, count = routed.gate_up.count, routed.logits.shape[1]
    shares, experts = lax.top_k(jax.nn.softmax(routed.logits), routed.chosen)
    if routed.normalize:
        shares /= shares.sum(-1, keepdims=True)

    # Padding, and a choice of another device's expert, make the kernel read nothing.
    experts -= routed.first_held
    is_own = (jnp.arange(len(x))[:, None] < tokens.actual) & (experts >= 0) & (experts < held)
    tiling = tile_by_group(
        jnp.where(is_own, experts, held).ravel(),
        held,
        matmul.tile_rows(experts.size, count),
        has_gaps=held < count,
    )

    def multiply(tiles: jax.Array, matrices: Matrices) -> jax.Array:
        groups = matrices.first + tiling.groups
        return matmul.run(tiles.astype(x.dtype), matrices.stack, groups, tiling.count, x.dtype)

    hidden = _swiglu(multiply(x[tiling.sources // routed.chosen], routed.gate_up))
    results = tiling.untile(multiply(hidden, routed.down)).reshape(*experts.shape, -1)
    # Not a product with zero: another request's NaN would come through that.
    return jnp.where(is_own[..., None], results * shares[..., None], 0).sum(1)


def _swiglu(gate_up: jax.Array) -> jax.Array:
    gate, up = jnp.split(gate_up.astype(jnp.float32), 2, axis=-1)
    return jax.nn.silu(gate) * up
