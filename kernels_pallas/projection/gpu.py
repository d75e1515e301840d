"""Projections for Hopper GPUs. In a small step, a block multiplies all rows by one slab."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from callwright.kernels_pallas.common.hopper import WGMMA_ROWS, launch, store_transposed, unravel
from callwright.kernels_pallas.common.operands import MAX_DECODE_TOKENS, Matrices, TokenCount
from callwright.kernels_pallas.common.precision import bfloat16_terms, term_count
from callwright.kernels_pallas.grouped_matmul import MatmulKernel
from callwright.kernels_pallas.grouped_matmul.wgmma import (
    STEP,
    Slabs,
    multiply,
    slab_count,
    split_count,
)
from callwright.kernels_pallas.projection import reference


def projection(
    x: jax.Array,
    matrices: Sequence[Matrices],
    tokens: TokenCount,
    *,
    in_parts: bool = False,
    matmul: MatmulKernel,
    **options: Any,
) -> list[jax.Array]:
    if tokens.most > MAX_DECODE_TOKENS:
        return reference.projection(x, matrices, tokens, matmul=matmul, out_dtype=x.dtype)
    rows, inputs = x.shape
    counts = [slab_count(one.stack) for one in matrices]
    parts = split_count(sum(counts), rows, inputs) if in_parts else 1

    def work(index: int, block: jax.Array, refs: Any, out_refs: Any) -> None:
        slab, part = unravel(block, parts)
        totals = multiply_part(refs[1][index], 0, slab, part, parts, refs[0], 0)
        store_slab(out_refs[index].at[part], slab, totals)

    products: list[jax.Array] = launch(
        "projection",
        [(count * parts, functools.partial(work, index)) for index, count in enumerate(counts)],
        (as_terms(x[None]), list(matrices)),
        [jax.ShapeDtypeStruct((parts, rows, m.stack.out_features), jnp.float32) for m in matrices],
        **options,
    )
    return products


def as_terms(x: jax.Array) -> list[jax.Array]:
    return bfloat16_terms(x, term_count(x.dtype))


def multiply_part(
    matrices: Matrices,
    expert: jax.Array | int,
    slab: jax.Array,
    part: jax.Array | int,
    parts: int,
    x_refs: Sequence[Any],
    tile: jax.Array | int,
) -> list[jax.Array]:
    """Inside a kernel: one slab's product, over one of so many parts of the inputs."""
    matrix, steps = matrices.first[0] + expert, matrices.stack.in_features // STEP // parts
    return multiply(Slabs(matrices.stack, matrix, [slab], steps, part * steps), x_refs, tile)


def store_slab(out_ref: Any, slab: jax.Array, totals: Sequence[jax.Array]) -> None:
    """Into [rows, out]."""
    for index, total in enumerate(totals):
        outputs = pl.ds((slab * len(totals) + index) * WGMMA_ROWS, WGMMA_ROWS)
        store_transposed(out_ref.at[:, outputs], total)
