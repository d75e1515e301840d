"""The grouped matmul for Hopper GPUs, in Mosaic GPU.

A block computes one band of outputs for one tile, over one split of the inputs.
"""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from callwright.kernels_pallas.common.hopper import WGMMA_ROWS, launch, store_transposed, unravel
from callwright.kernels_pallas.common.operands import Matrices
from callwright.kernels_pallas.common.precision import bfloat16_terms, term_count
from callwright.kernels_pallas.common.weight import ALIGNMENT, Weight
from callwright.kernels_pallas.grouped_matmul import Product, activations, wgmma
from callwright.kernels_pallas.grouped_matmul.quantize_gpu import quantize_rows
from callwright.kernels_pallas.grouped_matmul.wgmma import STEP, Slabs, slab_outputs, split_count

TILE_ROWS = (8, 16, 32, 64, 128)
"""The tile heights to choose from. Beyond 128 the accumulators outgrow the registers."""


def grouped_matmul(
    x: jax.Array,
    weight: Weight,
    groups: jax.Array,
    count: jax.Array,
    out_dtype: DTypeLike,
    **options: Any,
) -> jax.Array:
    matrices = Matrices(weight, jnp.zeros(1, jnp.int32), len(weight.values))
    return run_together([Product(x, matrices, groups, count, x.dtype, out_dtype)], **options)[0]


def run_together(
    products: Sequence[Product], *, quantize_x: bool = False, **options: Any
) -> list[jax.Array]:
    def key(product: Product) -> tuple[int, str]:
        """Equal for products whose rows are rounded alike."""
        return id(product.x if product.sources is None else product), product.weight.encoding

    narrow = [quantize_x and activations.suits(one.weight, one.dtype, "gpu") for one in products]
    wanted = {key(one): one for one in itertools.compress(products, narrow)}
    quantized = quantize_rows(list(wanted.values()), **options) if wanted else []
    rows_of = dict(zip(wanted, quantized, strict=True))

    jobs, inputs, outputs = [], [], []
    blocks = [one.tiled_shape[0] * one.weight.out_features // ALIGNMENT for one in products]
    for index, (product, is_8bit) in enumerate(zip(products, narrow, strict=True)):
        (tiles, rows, width), weight = product.tiled_shape, product.weight
        if is_8bit:
            x = rows_of[key(product)]
            weight = replace(weight, values=lax.bitcast_convert_type(weight.values, x[0].dtype))
        else:
            x = bfloat16_terms(product.tiles(), term_count(product.dtype))
        splits = split_count(sum(blocks), rows, width)
        jobs.append((blocks[index] * splits, functools.partial(_multiply_band, index, is_8bit)))
        inputs.append((product.count[None], product.matrices.first, product.groups, weight, x))
        dtype = product.out_dtype if splits == 1 else jnp.float32
        outputs.append(jax.ShapeDtypeStruct((splits, tiles, rows, weight.out_features), dtype))
    sums = launch("grouped_matmul", jobs, inputs, outputs, **options)
    return [
        parts[0] if len(parts) == 1 else parts.sum(0).astype(product.out_dtype)
        for parts, product in zip(sums, products, strict=True)
    ]


def _multiply_band(index: int, is_8bit: bool, block: jax.Array, refs: Any, out_refs: Any) -> None:
    (count_ref, first_ref, groups_ref, weight, x_refs), out_ref = refs[index], out_refs[index]
    splits, per_band = out_ref.shape[0], ALIGNMENT // slab_outputs(weight)
    # Blocks that run together share a tile of x, and neighbouring tiles share an expert.
    tile, band, split = unravel(block, weight.out_features // ALIGNMENT, splits)

    @pl.when(tile < count_ref[0])
    def _() -> None:
        indices = [band * per_band + slab for slab in range(per_band)]
        steps = weight.in_features // STEP // splits
        matrix = first_ref[0] + (0 if groups_ref is None else groups_ref[tile])
        slabs = Slabs(weight, matrix, indices, steps, split * steps)
        if is_8bit:
            totals = wgmma.multiply_8bit(slabs, x_refs[0], x_refs[1], tile)
        else:
            totals = wgmma.multiply(slabs, x_refs, tile)
        for half, total in enumerate(totals):
            outputs = pl.ds(band * ALIGNMENT + half * WGMMA_ROWS, WGMMA_ROWS)
            store_transposed(out_ref.at[split, tile, :, outputs], total)
