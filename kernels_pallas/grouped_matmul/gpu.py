"""The grouped matmul for Hopper GPUs, in Mosaic GPU.

A block computes one band of outputs for one tile, over one split of the inputs.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from callwright.kernels_pallas.grouped_matmul import activations, wgmma
from callwright.kernels_pallas.grouped_matmul.scales import row_scales
from callwright.kernels_pallas.grouped_matmul.wgmma import STEP, Slabs, slab_outputs, split_count
from callwright.kernels_pallas.hopper import WGMMA_ROWS, launch, store_transposed, unravel
from callwright.kernels_pallas.precision import bfloat16_terms, term_count
from callwright.kernels_pallas.weight import ALIGNMENT, Weight

TILE_ROWS = (8, 16, 32, 64, 128)
"""The tile heights to choose from. Beyond 128 the accumulators outgrow the registers."""


def grouped_matmul(
    x: jax.Array,
    weight: Weight,
    groups: jax.Array,
    count: jax.Array,
    out_dtype: DTypeLike,
    *,
    quantize_x: bool = False,
    **options: Any,
) -> jax.Array:
    tiles, rows, inputs = x.shape
    parts, scale_entries = row_scales(weight, groups)
    scales, zero_points = [*parts, None, None][:2]
    weight = dataclasses.replace(
        weight, scales=scales, zero_points=zero_points, block_shape=(1, weight.block_shape[1])
    )
    if is_8bit := quantize_x and activations.suits(weight, x.dtype, "gpu"):
        levels, x_scales = activations.quantize(x, weight.encoding)
        x_parts = [levels, x_scales.mT]
        values = lax.bitcast_convert_type(weight.values, levels.dtype)
        weight = dataclasses.replace(weight, values=values)
    else:
        x_parts = bfloat16_terms(x, term_count(x.dtype))
    bands, per_band = weight.out_features // ALIGNMENT, ALIGNMENT // slab_outputs(weight)
    splits = split_count(tiles * bands, rows, inputs)
    steps = inputs // STEP // splits

    def work(block: jax.Array, refs: Any, out_ref: Any) -> None:
        count_ref, groups_ref, entries_ref, weight_refs, x_refs = refs
        # Blocks that run together share a tile of x, and neighbouring tiles share an expert.
        tile, band, split = unravel(block, bands, splits)

        @pl.when(tile < count_ref[0])
        def _() -> None:
            indices = [band * per_band + slab for slab in range(per_band)]
            matrix = groups_ref[tile], entries_ref[tile]
            slabs = Slabs(weight_refs, *matrix, indices, steps, split * steps)
            if is_8bit:
                totals = wgmma.multiply_8bit(slabs, x_refs[0], x_refs[1], tile)
            else:
                totals = wgmma.multiply(slabs, x_refs, tile)
            for half, total in enumerate(totals):
                outputs = pl.ds(band * ALIGNMENT + half * WGMMA_ROWS, WGMMA_ROWS)
                store_transposed(out_ref.at[split, tile, :, outputs], total)

    shape = splits, tiles, rows, weight.out_features
    sums: jax.Array = launch(
        "grouped_matmul",
        [(tiles * bands * splits, work)],
        (count[None], groups, scale_entries, weight, x_parts),
        jax.ShapeDtypeStruct(shape, out_dtype if splits == 1 else jnp.float32),
        **options,
    )
    return sums[0] if splits == 1 else sums.sum(0).astype(out_dtype)
