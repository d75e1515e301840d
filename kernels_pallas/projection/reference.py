"""Projections as grouped matmuls."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from callwright.kernels_pallas.common.operands import Matrices, TokenCount
from callwright.kernels_pallas.common.weight import pad_axis, round_up
from callwright.kernels_pallas.grouped_matmul import MatmulKernel, TiledMatmul


def projection(
    x: jax.Array,  # [rows, in]
    matrices: Sequence[Matrices],
    tokens: TokenCount,
    *,
    in_parts: bool = False,
    out_dtype: DTypeLike | None = None,
    matmul: MatmulKernel,
) -> list[jax.Array]:  # [parts, rows, out] for each matrix
    del in_parts
    tiles, count, out_dtype = as_tiles(x, matmul), tokens.actual[0], out_dtype or jnp.float32
    matmuls = [TiledMatmul(tiles, one, None, count, x.dtype, out_dtype) for one in matrices]
    return [as_rows(result, len(x))[None] for result in matmul.run_all(matmuls)]


def as_tiles(x: jax.Array, matmul: MatmulKernel) -> jax.Array:
    """[rows, in] -> [tiles, tile rows, in]."""
    height = matmul.best_tile_rows(len(x), 1)
    return pad_axis(x, 0, round_up(len(x), height)).reshape(-1, height, x.shape[1])


def as_rows(tiles: jax.Array, rows: int) -> jax.Array:
    return tiles.reshape(-1, tiles.shape[-1])[:rows]
