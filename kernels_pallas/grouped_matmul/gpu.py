"""The grouped matmul for Hopper GPUs, in Mosaic GPU.

It computes the transpose, weight @ x.T. Only wgmma's left operand can come from registers, which is
where weights are dequantized, and only its right operand can be as narrow as a decode batch.
A block computes one band of outputs for one tile, over one split of the inputs.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from callwright.kernels_pallas.grouped_matmul.scales import row_scales
from callwright.kernels_pallas.hopper import (
    WANTED_BLOCKS,
    WGMMA_ROWS,
    accumulate,
    pipeline_stages,
    swizzled,
)
from callwright.kernels_pallas.precision import bfloat16_terms, term_count
from callwright.kernels_pallas.weight import ALIGNMENT, Weight, decode_planes

TILE_ROWS = (8, 16, 32, 64, 128)
"""The tile heights to choose from. Beyond 128 the accumulators outgrow the registers."""

_BAND = ALIGNMENT  # outputs of one block: two products high
_STEP = ALIGNMENT  # inputs of one pipeline step


def grouped_matmul(
    x: jax.Array,
    weight: Weight,
    groups: jax.Array,
    count: jax.Array,
    out_dtype: DTypeLike,
    *,
    interpret: Any = None,
) -> jax.Array:
    tiles, rows, inputs = x.shape
    x_terms = bfloat16_terms(x, term_count(x.dtype))
    scales, scale_entries = row_scales(weight, groups)
    span = weight.block_shape[1]
    blocks_per_step = max(1, _STEP // span)
    stored_rows = _BAND // weight.rows_per_byte
    stage_bytes = _STEP * (stored_rows * weight.values.dtype.itemsize + rows * x.dtype.itemsize)
    bands = weight.out_features // _BAND
    splits = split_count(tiles * bands, rows, inputs)
    steps = inputs // _STEP // splits

    def kernel(count_ref: Any, groups_ref: Any, entries_ref: Any, *refs: Any) -> None:
        *operand_refs, out_ref = refs
        tile, band, split = map(lax.axis_index, ("tile", "band", "split"))

        def multiply(*total_refs: Any) -> None:
            group, entry, first = groups_ref[tile], entries_ref[tile], split * steps

            def step(_: Any, values_ref: Any, *step_refs: Any) -> None:
                x_refs, scale_refs = step_refs[: len(x_terms)], step_refs[len(x_terms) :]
                for half, total_ref in enumerate(total_refs):
                    matrix = _dequantize_half(values_ref, scale_refs, half, weight)
                    terms = bfloat16_terms(matrix, len(x_refs))
                    accumulate(total_ref, terms, [ref.transpose((1, 0)) for ref in x_refs])
                # The pipeline overwrites this stage next, so both kinds of read must be over.
                plgpu.commit_smem()
                plgpu.wgmma_wait(0)

            values_spec = plgpu.BlockSpec(
                (None, stored_rows, _STEP),
                lambda k: (group, band, first + k),
                transforms=swizzled(weight.values.dtype, _STEP),
            )
            x_spec = plgpu.BlockSpec(
                (None, rows, _STEP),
                lambda k: (tile, 0, first + k),
                transforms=swizzled(jnp.bfloat16, _STEP),
            )
            scale_spec = plgpu.BlockSpec(
                (None, blocks_per_step, _BAND),
                lambda k: (entry, lax.div(first + k, max(1, span // _STEP)), band),
            )
            plgpu.emit_pipeline(
                step,
                grid=(steps,),
                in_specs=[values_spec, *[x_spec] * len(x_terms), *[scale_spec] * len(scales)],
                max_concurrent_steps=pipeline_stages(stage_bytes),
            )(*operand_refs)
            for half, total_ref in enumerate(total_refs):
                outputs = pl.ds(band * _BAND + half * WGMMA_ROWS, WGMMA_ROWS)
                out_ref[split, tile, outputs] = total_ref[...]

        @pl.when(tile < count_ref[0])
        def _() -> None:
            pl.run_scoped(multiply, *[plgpu.ACC((WGMMA_ROWS, rows), jnp.float32)] * 2)

    partial_sums: jax.Array = plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct((splits, tiles, weight.out_features, rows), jnp.float32),
        grid=(tiles, bands, splits),
        grid_names=("tile", "band", "split"),
        interpret=interpret,
        kernel_name="grouped_matmul",
    )(count[None], groups, scale_entries, weight.values, *x_terms, *scales)
    return partial_sums.sum(0).mT.astype(out_dtype)


def split_count(blocks: int, rows: int, inputs: int) -> int:
    """How many ways to split the inputs, in a step that would otherwise have `blocks`."""
    # Two steps overlap a copy with a product. At 8 inputs a row, a split's float32 sums are half
    # the size of its 8-bit weights.
    least_inputs = max(2 * _STEP, 8 * rows)
    most = max(1, min(WANTED_BLOCKS // blocks, inputs // least_inputs))
    return max(splits for splits in range(1, most + 1) if inputs // _STEP % splits == 0)


def _dequantize_half(
    values_ref: Any, scale_refs: tuple[Any, ...], half: int, weight: Weight
) -> jax.Array:
    """The upper or lower half of a band, from shared memory into registers: float32 [64, step]."""
    outputs = pl.ds(half * WGMMA_ROWS, WGMMA_ROWS)
    is_paired = weight.rows_per_byte == 2
    stored_ref = values_ref if is_paired else values_ref.at[outputs]
    stored = plgpu.load(stored_ref, layout=plgpu.Layout.WGMMA)
    matrix = decode_planes(stored, weight.encoding)[half if is_paired else 0]

    def spread(ref: Any) -> jax.Array:
        blocks = ref.shape[0]
        pieces = []
        for block in range(blocks):
            column = plgpu.load(ref.at[block, outputs], layout=plgpu.Layout.WGMMA.reduce(1))
            shape = (WGMMA_ROWS, _STEP // blocks)
            pieces.append(lax.broadcast_in_dim(column.astype(jnp.float32), shape, [0]))
        return jnp.concatenate(pieces, axis=1)

    for zero_points_ref in scale_refs[1:]:
        matrix -= spread(zero_points_ref)
    return matrix * spread(scale_refs[0]) if scale_refs else matrix
