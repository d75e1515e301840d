"""Projections as a grouped matmul each."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from callwright.kernels_pallas.grouped_matmul import MatmulKernel
from callwright.kernels_pallas.operands import Matrices, TokenCount
from callwright.kernels_pallas.weight import pad_axis, round_up


def projection(
    x: jax.Array,
    matrices: Sequence[Matrices],
    tokens: TokenCount,
    *,
    in_parts: bool = False,
    matmul: MatmulKernel,
) -> list[jax.Array]:
    """Padding gives zeros, since the chunked delta rule multiplies it."""
    del in_parts
    rows, count = len(x), tokens.actual[0]
    height = matmul.tile_rows(rows, 1)
    tiles = pad_axis(x, 0, round_up(rows, height)).reshape(-1, height, x.shape[1])

    def multiply(one: Matrices) -> jax.Array:
        groups = jnp.broadcast_to(one.first, len(tiles))
        product = matmul.run(tiles, one.stack, groups, -(-count // height), jnp.float32)
        product = product.reshape(1, -1, product.shape[-1])[:, :rows]
        return jnp.where(jnp.arange(rows)[:, None] < count, product, 0)

    return [multiply(one) for one in matrices]
