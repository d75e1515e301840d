"""Scales and zero points in the form that the TPU kernel reads."""

import jax
import jax.numpy as jnp

from callwright.kernels_pallas.common.weight import ALIGNMENT, Weight


def row_scales(weight: Weight, groups: jax.Array) -> tuple[list[jax.Array], jax.Array]:
    """The scales, then any zero points, as [stack, in blocks, out], and each tile's entry."""
    parts = [part for part in (weight.scales, weight.zero_points) if part is not None]
    block_rows, block_columns = weight.block_shape
    if parts and block_columns % ALIGNMENT and block_columns not in (32, 64):
        raise ValueError(
            f"scale blocks must span 32, 64 or a multiple of 128 inputs, not {block_columns}"
        )
    if block_rows == 1:
        return parts, groups
    # Blocks that span rows are few, so the chosen ones are cheap to spread out here.
    spread = [jnp.repeat(part[groups], block_rows, axis=-1) for part in parts]
    return spread, jnp.arange(len(groups))
