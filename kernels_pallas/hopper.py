"""What the Mosaic GPU kernels share."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from callwright.kernels_pallas.precision import bfloat16_terms

WGMMA_ROWS = 64
"""The height of one tensor-core product."""
PER_ENTRY = plgpu.Layout.WGMMA
PER_ROW = plgpu.Layout.WGMMA.reduce(1)
PER_COLUMN = plgpu.Layout.WGMMA.reduce(0)
WANTED_BLOCKS = 2 * 132
"""Two for each of an H100's multiprocessors. A step that has fewer splits its work."""

_PIPELINE_BYTES = 160 * 1024  # of the 227 KiB of shared memory that a block may have
_MOST_STAGES = 4
_STAGED_COLUMNS = 128  # a whole head of 256 would not fit in the registers that are left


def pipeline_stages(stage_bytes: int) -> int:
    return max(1, min(_MOST_STAGES, _PIPELINE_BYTES // stage_bytes))


def swizzled(dtype: DTypeLike, columns: int) -> tuple[Any, ...]:
    """The shared-memory layout that wgmma reads, which also loads without bank conflicts."""
    itemsize = jnp.dtype(dtype).itemsize
    swizzle = min(128, columns * itemsize)
    tiling = plgpu.TilingTransform((8, swizzle // itemsize))  # type: ignore[abstract]
    return tiling, plgpu.SwizzleTransform(swizzle)  # type: ignore[abstract]


def accumulate(total_ref: Any, left_terms: Sequence[Any], right_terms: Sequence[Any]) -> None:
    """Start `total += left @ right`, for operands that are sums of bfloat16 terms."""
    for left, right in itertools.product(left_terms, right_terms):
        plgpu.wgmma(total_ref, left, right)


def term_buffers(height: int, width: int, terms: int) -> list[Any]:
    """Shared memory for `stage`."""
    return [
        plgpu.SMEM((height, width), jnp.bfloat16, transforms=swizzled(jnp.bfloat16, width))
    ] * terms


def stage(
    source_ref: Any, buffers: list[Any], widen: Callable[..., jax.Array] | None = None
) -> list[Any]:
    """Bring a block into shared memory, as one bfloat16 term a buffer."""
    width = source_ref.shape[1]
    for start in range(0, width, _STAGED_COLUMNS):
        columns = slice(start, min(width, start + _STAGED_COLUMNS))
        block = plgpu.load(source_ref.at[:, columns], layout=PER_ENTRY, optimized=False)
        block = widen(block, jnp.float32) if widen else block
        for buffer, term in zip(buffers, bfloat16_terms(block, len(buffers)), strict=True):
            buffer[:, columns] = term
    plgpu.commit_smem()
    return buffers


def across(per_row: jax.Array, like: jax.Array) -> jax.Array:
    return lax.broadcast_in_dim(per_row, like.shape, [0])


def product(left: list[Any], right: list[Any]) -> jax.Array:
    def multiply(total_ref: Any) -> Any:
        accumulate(total_ref, left, right)
        return total_ref[...]

    shape = (left[0].shape[0], right[0].shape[1])
    total: jax.Array = pl.run_scoped(multiply, plgpu.ACC(shape, jnp.float32))
    return total


def add_product(total: jax.Array, left: list[Any], right: list[Any]) -> jax.Array:
    def multiply(total_ref: Any) -> None:
        accumulate(total_ref, left, right)

    updated: jax.Array = pl.run_state(multiply)(plgpu.ACC.init(total))
    return updated
