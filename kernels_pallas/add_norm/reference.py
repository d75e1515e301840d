"""The residual add and RMSNorm in plain JAX."""

from collections.abc import Sequence

import jax
from jax.typing import DTypeLike

from callwright.kernels_pallas.add_norm import Normalized
from callwright.kernels_pallas.common.operands import NormWeights, TokenCount
from callwright.kernels_pallas.common.precision import dot_transposed


def add_norm(
    stream: jax.Array,  # [rows, hidden]
    update: jax.Array,  # [parts, rows, hidden]
    norm: NormWeights,
    dense: Sequence[tuple[jax.Array, jax.Array]],
    layer: jax.Array,
    tokens: TokenCount,
    *,
    update_scale: float,
    dtype: DTypeLike,
) -> Normalized:
    del tokens
    stream += update_scale * update.sum(0, dtype=stream.dtype)
    x = norm.apply(stream, layer)
    return Normalized(stream, x.astype(dtype), [dot_transposed(x, one[at]) for one, at in dense])
