"""Matrix products inside a GPU kernel, on `wgmma` or on `mma`.

"Terms" are the bfloat16 arrays that add up to one operand: see `precision.bfloat16_terms`. Left
terms have 64 rows, in registers or in SMEM. Right terms are in SMEM.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from callwright.kernels_pallas.common.gpu import Gpu
from callwright.kernels_pallas.common.mosaic import PER_ENTRY, full

_PART = 64  # `mma` takes both operands from registers, so they are loaded a part at a time


def matmul(gpu: Gpu, left: Sequence[Any], right: Sequence[Any]) -> jax.Array:
    shape = left[0].shape[0], right[0].shape[1]
    if not gpu.uses_wgmma:
        return matmul_add(gpu, full(shape, 0), left, right)

    def multiply(total_ref: Any) -> Any:
        start_wgmma(total_ref, left, right)
        return total_ref[...]

    return jnp.asarray(pl.run_scoped(multiply, plgpu.ACC(shape, jnp.float32)))


def matmul_add(gpu: Gpu, total: jax.Array, left: Sequence[Any], right: Sequence[Any]) -> jax.Array:
    """`total + left @ right`."""
    if gpu.uses_wgmma:
        return _wgmma_add(total, left, right)
    depths, widths = map(_parts, right[0].shape)
    is_crowded = sum(math.prod(one.shape) for one in right) > _PART * _PART
    totals = [total[:, width] for width in widths]
    for depth, one, other in itertools.product(depths, left, right):
        is_loaded = isinstance(one, jax.Array)
        rows = one[:, depth] if is_loaded else plgpu.load(one.at[:, depth], layout=PER_ENTRY)
        for index, width in enumerate(widths):
            columns = plgpu.load(other.at[depth, width], layout=plgpu.Layout.MMA_RHS(other.dtype))
            totals[index] = _mma(totals[index], rows, columns, is_crowded=is_crowded)
    return jnp.concatenate(totals, axis=1)


def matmul_8bit(gpu: Gpu, left_ref: Any, right_ref: Any) -> jax.Array:
    """The float32 product of two int8 or two fp8 matrices in SMEM."""
    dtype, shape = left_ref.dtype, (left_ref.shape[0], right_ref.shape[1])
    wide = jnp.int32 if dtype == jnp.int8 else jnp.float32

    def multiply(total_ref: Any) -> Any:
        plgpu.wgmma(total_ref, left_ref, right_ref)
        return total_ref[...]

    if gpu.uses_wgmma:
        return jnp.asarray(pl.run_scoped(multiply, plgpu.ACC(shape, wide)), jnp.float32)
    left = plgpu.load(left_ref, layout=plgpu.Layout.MMA_LHS(dtype))
    right = plgpu.load(right_ref, layout=plgpu.Layout.MMA_RHS(dtype))
    zeros = plgpu.layout_cast(jnp.zeros(shape, wide), PER_ENTRY)
    return jnp.asarray(plgpu.mma(zeros, left, right), jnp.float32)


def start_wgmma(total_ref: Any, left: Sequence[Any], right: Sequence[Any]) -> None:
    """Start `total += left @ right`, and do not wait for it."""
    for one, other in itertools.product(left, right):
        plgpu.wgmma(total_ref, one, other)


def _wgmma_add(total: jax.Array, left: Sequence[Any], right: Sequence[Any]) -> jax.Array:
    multiply = pl.run_state(lambda total_ref: start_wgmma(total_ref, left, right))
    return jnp.asarray(multiply(plgpu.ACC.init(total)))


def _parts(size: int) -> list[slice]:
    return [slice(start, min(size, start + _PART)) for start in range(0, size, _PART)]


def _mma(total: jax.Array, left: jax.Array, right: jax.Array, *, is_crowded: bool) -> jax.Array:
    """`plgpu.mma`, for a left operand in the layout of a result.

    That layout and the instruction's own hold the same entries in the same registers, but Mosaic
    has no cast between them.
    """
    layouts = PER_ENTRY, PER_ENTRY, plgpu.Layout.MMA_RHS(right.dtype)
    result = plgpu.ShapeDtypeStruct(total.shape, total.dtype, layout=PER_ENTRY)

    def multiply(_: Any, total: Any, rows: Any, columns: Any) -> Any:
        layout = mgpu.MMALayouts(rows.mlir_dtype).lhs
        registers = rows.registers.reshape(layout.registers_shape(rows.shape))
        rows = mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=None)
        total = mgpu.mma(total, rows, columns)
        if is_crowded:  # or the assembler would start later loads early, and run out of registers
            mgpu.utils.warp_barrier()
        return total

    inlined = plgpu.inline_mgpu(arg_types=layouts, return_type=result)(multiply)
    return jnp.asarray(inlined(total, left, right))
