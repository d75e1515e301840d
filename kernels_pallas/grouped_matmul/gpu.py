"""The grouped matmul for GPUs.

A block computes 128 outputs (a band) for one tile, over one split-K part of the inputs.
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

from callwright.kernels_pallas.common.encodings import ALIGNMENT
from callwright.kernels_pallas.common.gpu import Gpu
from callwright.kernels_pallas.common.mosaic import MMA_ROWS, launch, store_transposed, unravel
from callwright.kernels_pallas.common.operands import Matrices
from callwright.kernels_pallas.common.precision import bfloat16_terms, term_count
from callwright.kernels_pallas.common.weight import Weight
from callwright.kernels_pallas.grouped_matmul import TiledMatmul, activations, mainloop
from callwright.kernels_pallas.grouped_matmul.panels import (
    BLOCK_K,
    Panels,
    panel_outputs,
    split_count,
)
from callwright.kernels_pallas.grouped_matmul.quantize_gpu import quantize_rows

_TILE_ROWS = (8, 16, 32, 64, 128)  # beyond 128 the accumulators outgrow the registers
_TILES_IN_SMEM = 4  # of a step's rows: two stages, beside as many bytes of weights


def tile_rows_for(gpu: Gpu) -> tuple[int, ...]:
    """The tile heights to choose from."""
    most = gpu.buffer_bytes() // (_TILES_IN_SMEM * BLOCK_K * jnp.bfloat16.dtype.itemsize)
    return tuple(rows for rows in _TILE_ROWS if rows <= most)


def grouped_matmul(
    x: jax.Array,  # [tiles, rows, in]
    weight: Weight,
    groups: jax.Array,  # [tiles]
    count: jax.Array,
    out_dtype: DTypeLike,
    **options: Any,
) -> jax.Array:  # [tiles, rows, out]
    matrices = Matrices(weight, jnp.zeros(1, jnp.int32), len(weight.values))
    return run_together([TiledMatmul(x, matrices, groups, count, x.dtype, out_dtype)], **options)[0]


def run_together(
    matmuls: Sequence[TiledMatmul], *, gpu: Gpu, quantize_x: bool = False, **options: Any
) -> list[jax.Array]:
    def key(matmul: TiledMatmul) -> tuple[int, str]:
        """Equal for matmuls that can share quantized rows, as Q, K and V do."""
        return id(matmul.x if matmul.sources is None else matmul), matmul.weight.encoding

    are_8bit = [
        quantize_x and activations.suits(one.weight, one.dtype, gpu.has_fp8) for one in matmuls
    ]
    wanted = {key(one): one for one in itertools.compress(matmuls, are_8bit)}
    quantized = quantize_rows(list(wanted.values()), gpu=gpu, **options) if wanted else []
    rows_of = dict(zip(wanted, quantized, strict=True))

    tasks, inputs, outputs = [], [], []
    blocks = [one.tiled_shape[0] * one.weight.out_features // ALIGNMENT for one in matmuls]
    for index, (matmul, is_8bit) in enumerate(zip(matmuls, are_8bit, strict=True)):
        (tiles, rows, width), weight = matmul.tiled_shape, matmul.weight
        if is_8bit:
            x = rows_of[key(matmul)]
            weight = replace(weight, values=lax.bitcast_convert_type(weight.values, x[0].dtype))
        else:
            x = bfloat16_terms(matmul.tiles(), term_count(matmul.dtype))
        splits = split_count(gpu, sum(blocks), rows, width)
        work = functools.partial(_multiply_band, gpu, matmul, index, is_8bit)
        tasks.append((blocks[index] * splits, work))
        inputs.append((matmul.count[None], matmul.matrices.first, matmul.groups, weight, x))
        dtype = matmul.out_dtype if splits == 1 else jnp.float32
        outputs.append(jax.ShapeDtypeStruct((splits, tiles, rows, weight.out_features), dtype))
    sums = launch("grouped_matmul", tasks, inputs, outputs, gpu=gpu, **options)
    return [
        parts[0] if len(parts) == 1 else parts.sum(0).astype(matmul.out_dtype)
        for parts, matmul in zip(sums, matmuls, strict=True)
    ]


def _multiply_band(
    gpu: Gpu,
    matmul: TiledMatmul,
    index: int,
    is_8bit: bool,
    block: jax.Array,
    refs: Any,
    out_refs: Any,
) -> None:
    (count_ref, first_ref, groups_ref, weight, x_refs), out_ref = refs[index], out_refs[index]
    splits, per_band = out_ref.shape[0], ALIGNMENT // panel_outputs(weight)
    # For the L2 cache's sake, adjacent blocks share a tile of x, and adjacent tiles an expert.
    tile, band, split = unravel(block, weight.out_features // ALIGNMENT, splits)

    @pl.when(tile < matmul.tiles_in_use(count_ref[0]))
    def _() -> None:
        indices = [band * per_band + panel for panel in range(per_band)]
        steps = weight.in_features // BLOCK_K // splits
        matrix = first_ref[0] + (0 if groups_ref is None else groups_ref[tile])
        panels = Panels(weight, matrix, indices, steps, split * steps)
        if is_8bit:
            totals = mainloop.multiply_8bit(gpu, panels, x_refs[0], x_refs[1], tile)
        else:
            totals = mainloop.multiply(gpu, panels, x_refs, tile)
        for half, total in enumerate(totals):
            outputs = pl.ds(band * ALIGNMENT + half * MMA_ROWS, MMA_ROWS)
            store_transposed(gpu, out_ref.at[split, tile, :, outputs], total)
