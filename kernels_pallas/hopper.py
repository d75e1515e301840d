"""What the Mosaic GPU kernels share."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

WGMMA_ROWS = 64
"""The height of one tensor-core product."""

_PIPELINE_BYTES = 160 * 1024  # of the 227 KiB of shared memory that a block may have
_MOST_STAGES = 4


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
