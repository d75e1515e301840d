"""Helpers for writing kernels for NVIDIA GPUs in Pallas's Mosaic GPU dialect.

A "block" is a CUDA thread block of one warpgroup, which is 128 threads. SMEM is its shared memory.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from callwright.kernels_pallas.common.gpu import HOPPER, Gpu
from callwright.kernels_pallas.common.precision import bfloat16_terms

MMA_ROWS = 64
"""The rows of a tensor-core product: 16 for each of a block's four warps."""

# Register layouts of such a product, and of vectors with one value for each row or column of it.
PER_ENTRY = plgpu.Layout.WGMMA
PER_ROW = plgpu.Layout.WGMMA.reduce(1)
PER_COLUMN = plgpu.Layout.WGMMA.reduce(0)

BlockTask = tuple[int, Callable[..., None]]
"""A number of blocks, and the function that each runs: `work(block, inputs, outputs, *scratch)`."""

_THREADS = 128
_TRANSPOSED = plgpu.Layout.WGMMA_TRANSPOSED
_STAGED_COLUMNS = 128  # a whole head of 256 would not fit in the registers that are left


def launch(
    name: str,
    tasks: Sequence[BlockTask],
    inputs: Any,
    outputs: Any,
    scratch: Sequence[Any] = (),
    *,
    gpu: Gpu,
    interpret: Any = None,
    dependent_launch: bool = False,
) -> Any:
    """Launch one kernel that runs several tasks side by side. Inputs and outputs are pytrees.

    `dependent_launch` is CUDA's programmatic dependent launch (PDL): the blocks are scheduled while
    the previous kernel still runs, and wait for it before they read anything. It came with Hopper.
    """
    operands, input_tree = jax.tree.flatten(inputs)
    shapes, output_tree = jax.tree.flatten(outputs)
    ends = list(itertools.accumulate(count for count, _ in tasks))

    def kernel(*refs: Any) -> None:
        if dependent_launch and gpu.capability >= HOPPER and not interpret:
            plgpu.griddepcontrol_wait()
            plgpu.griddepcontrol_launch_dependents()
        block, split = lax.axis_index("block"), len(operands) + len(shapes)
        input_refs = jax.tree.unflatten(input_tree, refs[: len(operands)])
        output_refs = jax.tree.unflatten(output_tree, refs[len(operands) : split])
        for (count, work), end in zip(tasks, ends, strict=True):
            own = functools.partial(
                work, block - (end - count), input_refs, output_refs, *refs[split:]
            )
            pl.when(len(tasks) == 1 or (block >= end - count) & (block < end))(own)

    results = plgpu.kernel(
        kernel,
        out_type=shapes,
        scratch_types=scratch,
        grid=(ends[-1],),
        grid_names=("block",),
        interpret=interpret,
        kernel_name=name,
    )(*operands)
    return jax.tree.unflatten(output_tree, results)


def unravel(block: jax.Array, *inner_sizes: int) -> list[jax.Array]:
    """Like `np.unravel_index`, for a shape whose first size is left out."""
    coordinates = []
    for size in reversed(inner_sizes):
        coordinates.append(lax.rem(block, size))
        block = lax.div(block, size)
    return [block, *reversed(coordinates)]


def vector_layout(size: int) -> Any:
    """A vector's register layout: spread over the threads if it divides evenly, else replicated."""
    if size % _THREADS == 0:
        return plgpu.Layout.WG_STRIDED((size,), vec_size=math.gcd(size // _THREADS, 4))
    if size % 64:
        return PER_COLUMN
    # Mosaic demands that a store fill whole 32-byte sectors. In bfloat16, PER_COLUMN does not.
    return plgpu.Layout.TILED(
        plgpu.Tiling(((64,), (2,))),
        warp_dims=(plgpu.Replicated(4),),
        lane_dims=(-2,),
        vector_dim=-1,
    )


def load(ref: Any, layout: Any = None) -> jax.Array:
    """Load into float32 registers. By default a matrix gets a product's layout."""
    layout = layout or (PER_ENTRY if len(ref.shape) == 2 else vector_layout(ref.shape[0]))
    block: jax.Array = plgpu.load(ref, layout=layout, optimized=False)
    return block.astype(jnp.float32)


def load_transposed(ref: Any) -> jax.Array:
    block = plgpu.load(ref.transpose((1, 0)), layout=_TRANSPOSED, optimized=False)
    return jnp.asarray(plgpu.layout_cast(block, PER_ENTRY))


def store_transposed(gpu: Gpu, ref: Any, block: jax.Array) -> None:
    block = plgpu.layout_cast(block.astype(ref.dtype), _TRANSPOSED)
    if ref.dtype == jnp.float32:
        ref.transpose((1, 0))[...] = block
        return

    # Straight from registers, a warp would write only half of each 32-byte sector.
    store_through_smem(gpu, ref, ref.shape, lambda buffer: buffer.transpose((1, 0)), block)


def store_through_smem(
    gpu: Gpu, ref: Any, shape: Any, view: Callable[[Any], Any], block: jax.Array
) -> None:
    """Write `block` to a `view` of an SMEM buffer, and copy the buffer's first rows to `ref`."""
    transforms = swizzled_for_copy(gpu, ref.dtype, ref.shape)

    def store(buffer: Any) -> None:
        view(buffer)[...] = block
        rows = buffer.at[: ref.shape[0]]
        if gpu.has_tma:
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(rows, ref)
            plgpu.wait_smem_to_gmem(0)
        else:
            layout = plgpu.Layout.SMEM_GMEM_COPY(ref.shape, ref.dtype, transforms[1].swizzle)
            ref[...] = plgpu.load(rows, layout=layout, optimized=False)

    pl.run_scoped(store, plgpu.SMEM(shape, ref.dtype, transforms=transforms))


def commit_smem(gpu: Gpu) -> None:
    """Order the threads' use of SMEM before that of TMA and wgmma, where there are such units."""
    if gpu.has_tma:
        plgpu.commit_smem()


def concatenate(pieces: Sequence[jax.Array], size: int) -> jax.Array:
    """Join float32 vectors and pad with zeros. It goes through SMEM, as their layouts differ."""
    if len(pieces[0]) == size:
        return pieces[0]

    def join(buffer: Any) -> jax.Array:
        start = 0
        for piece in pieces:
            buffer[start : (start := start + len(piece))] = piece
        if spare := size - start:
            buffer[start:] = full((spare,), 0, vector_layout(spare))
        return load(buffer)

    return jnp.asarray(pl.run_scoped(join, plgpu.SMEM((size,), jnp.float32)))


def full(shape: tuple[int, ...], value: float, layout: Any = PER_ENTRY) -> jax.Array:
    block: jax.Array = plgpu.layout_cast(jnp.full(shape, value, jnp.float32), layout)
    return block


def iota(shape: tuple[int, ...], axis: int = 0, layout: Any = PER_ENTRY) -> jax.Array:
    indices: jax.Array = plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=layout)
    return indices


def sigmoid(x: jax.Array) -> jax.Array:
    return 1 / (1 + jnp.exp(-x))


def swizzled(dtype: DTypeLike, columns: int) -> tuple[Any, ...]:
    """The shared-memory layout that tensor cores read, which also loads without bank conflicts."""
    itemsize = jnp.dtype(dtype).itemsize
    swizzle = min(128, columns * itemsize)
    tiling = plgpu.TilingTransform((8, swizzle // itemsize))  # type: ignore[abstract]
    return tiling, plgpu.SwizzleTransform(swizzle)  # type: ignore[abstract]


def swizzled_for_copy(gpu: Gpu, dtype: DTypeLike, shape: Sequence[int]) -> tuple[Any, ...]:
    """Without TMA, the four warps share the tiles of a copy, so a low block needs narrow ones."""
    rows, columns = shape
    return swizzled(dtype, columns if gpu.has_tma else columns * math.gcd(rows // 8, 4) // 4)


def term_buffers(height: int, width: int, terms: int) -> list[Any]:
    """SMEM buffers for `stage_in_smem`."""
    return [
        plgpu.SMEM((height, width), jnp.bfloat16, transforms=swizzled(jnp.bfloat16, width))
    ] * terms


def stage_in_smem(
    gpu: Gpu, source_ref: Any, buffers: list[Any], widen: Callable[..., jax.Array] | None = None
) -> list[Any]:
    """Copy 32 or 64 rows into SMEM for the tensor cores, with one bfloat16 term in each buffer."""
    rows, width = source_ref.shape
    layout = PER_ENTRY if rows == MMA_ROWS else plgpu.Layout.MMA_ACC(jnp.bfloat16, m_warps=2)
    for start in range(0, width, _STAGED_COLUMNS):
        columns = slice(start, min(width, start + _STAGED_COLUMNS))
        block = plgpu.load(source_ref.at[:, columns], layout=layout, optimized=False)
        block = widen(block) if widen else block
        for buffer, term in zip(buffers, bfloat16_terms(block, len(buffers)), strict=True):
            buffer[:, columns] = term
    commit_smem(gpu)
    return buffers


def broadcast_column(per_row: jax.Array, like: jax.Array) -> jax.Array:
    """`per_row[:, None]`, broadcast to the shape of `like`."""
    return lax.broadcast_in_dim(per_row, like.shape, [0])


def broadcast_row(per_column: jax.Array, like: jax.Array) -> jax.Array:
    """`per_column[None, :]`, broadcast to the shape of `like`."""
    return lax.broadcast_in_dim(per_column, like.shape, [1])


def transposed(refs: Sequence[Any]) -> list[Any]:
    return [ref.transpose((1, 0)) for ref in refs]
