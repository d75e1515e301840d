"""Projections for GPUs. In a decode step, a block multiplies all rows by one panel."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from callwright.kernels_pallas.common.gpu import Gpu
from callwright.kernels_pallas.common.mosaic import MMA_ROWS, launch, store_transposed, unravel
from callwright.kernels_pallas.common.operands import MAX_DECODE_TOKENS, Matrices, TokenCount
from callwright.kernels_pallas.common.precision import bfloat16_terms, term_count
from callwright.kernels_pallas.grouped_matmul import MatmulKernel
from callwright.kernels_pallas.grouped_matmul.mainloop import multiply
from callwright.kernels_pallas.grouped_matmul.panels import (
    BLOCK_K,
    Panels,
    panel_count,
    split_count,
)
from callwright.kernels_pallas.projection import reference


def projection(
    x: jax.Array,  # [rows, in]
    matrices: Sequence[Matrices],
    tokens: TokenCount,
    *,
    in_parts: bool = False,
    out_dtype: DTypeLike | None = None,
    matmul: MatmulKernel,
    gpu: Gpu,
    **options: Any,
) -> list[jax.Array]:  # [parts, rows, out] for each matrix
    if tokens.most > MAX_DECODE_TOKENS:
        out_dtype = out_dtype or x.dtype
        return reference.projection(x, matrices, tokens, matmul=matmul, out_dtype=out_dtype)
    rows, inputs = x.shape
    counts = [panel_count(one.stack) for one in matrices]
    parts = split_count(gpu, sum(counts), rows, inputs) if in_parts else 1

    def work(index: int, block: jax.Array, refs: Any, out_refs: Any) -> None:
        panel, part = unravel(block, parts)
        totals = multiply_part(gpu, refs[1][index], 0, panel, part, parts, refs[0], 0)
        store_panel(gpu, out_refs[index].at[part], panel, totals)

    products = launch(
        "projection",
        [(count * parts, functools.partial(work, index)) for index, count in enumerate(counts)],
        (as_terms(x[None]), list(matrices)),
        [jax.ShapeDtypeStruct((parts, rows, m.stack.out_features), jnp.float32) for m in matrices],
        gpu=gpu,
        **options,
    )
    return [one.astype(out_dtype or jnp.float32) for one in products]


def as_terms(x: jax.Array) -> list[jax.Array]:
    return bfloat16_terms(x, term_count(x.dtype))


def multiply_part(
    gpu: Gpu,
    matrices: Matrices,
    expert: jax.Array | int,
    panel: jax.Array,
    part: jax.Array | int,
    parts: int,
    x_refs: Sequence[Any],
    tile: jax.Array | int,
) -> list[jax.Array]:
    """Inside a kernel: one panel's product over one split-K part of the inputs."""
    matrix, steps = matrices.first[0] + expert, matrices.stack.in_features // BLOCK_K // parts
    return multiply(gpu, Panels(matrices.stack, matrix, [panel], steps, part * steps), x_refs, tile)


def store_panel(gpu: Gpu, out_ref: Any, panel: jax.Array, totals: Sequence[jax.Array]) -> None:
    """Store a panel's transposed results, [64, rows] each, into [rows, out]."""
    for index, total in enumerate(totals):
        outputs = pl.ds((panel * len(totals) + index) * MMA_ROWS, MMA_ROWS)
        store_transposed(gpu, out_ref.at[:, outputs], total)
