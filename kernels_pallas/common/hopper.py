"""What the Mosaic GPU kernels share."""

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

from callwright.kernels_pallas.common.precision import bfloat16_terms

WGMMA_ROWS = 64
"""The height of one tensor-core product."""
PER_ENTRY = plgpu.Layout.WGMMA
PER_ROW = plgpu.Layout.WGMMA.reduce(1)
PER_COLUMN = plgpu.Layout.WGMMA.reduce(0)
WANTED_BLOCKS = 2 * 132
"""Two for each of an H100's multiprocessors. A step that has fewer splits its work."""

Job = tuple[int, Callable[..., None]]
"""How many blocks do it, and what each does: `work(block, inputs, outputs, *scratch)`."""

_THREADS = 128
_TRANSPOSED = plgpu.Layout.WGMMA_TRANSPOSED
_PIPELINE_BYTES = 160 * 1024  # of the 227 KiB of shared memory that a block may have
_MOST_STAGES = 4
_STAGED_COLUMNS = 128  # a whole head of 256 would not fit in the registers that are left


def launch(
    name: str,
    jobs: Sequence[Job],
    inputs: Any,
    outputs: Any,
    scratch: Sequence[Any] = (),
    *,
    interpret: Any = None,
    dependent_launch: bool = False,
) -> Any:
    """One kernel whose blocks are shared out among the jobs. Operands are pytrees.

    With `dependent_launch` (CUDA's PDL), its blocks are placed while the kernel before still runs.
    """
    operands, input_tree = jax.tree.flatten(inputs)
    shapes, output_tree = jax.tree.flatten(outputs)
    ends = list(itertools.accumulate(count for count, _ in jobs))

    def kernel(*refs: Any) -> None:
        if dependent_launch:
            plgpu.griddepcontrol_wait()
            plgpu.griddepcontrol_launch_dependents()
        block, split = lax.axis_index("block"), len(operands) + len(shapes)
        input_refs = jax.tree.unflatten(input_tree, refs[: len(operands)])
        output_refs = jax.tree.unflatten(output_tree, refs[len(operands) : split])
        for (count, work), end in zip(jobs, ends, strict=True):
            own = functools.partial(
                work, block - (end - count), input_refs, output_refs, *refs[split:]
            )
            pl.when(len(jobs) == 1 or (block >= end - count) & (block < end))(own)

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
    """A block's coordinates in a grid with these sizes after its first."""
    coordinates = []
    for size in reversed(inner_sizes):
        coordinates.append(lax.rem(block, size))
        block = lax.div(block, size)
    return [block, *reversed(coordinates)]


def vector_layout(size: int) -> Any:
    """Spread over all threads where it divides among them, or else copied to each warp."""
    if size % _THREADS == 0:
        return plgpu.Layout.WG_STRIDED((size,), vec_size=math.gcd(size // _THREADS, 4))
    if size % 64:
        return PER_COLUMN
    # Unlike PER_COLUMN, this stores whole sectors of bfloat16, as Mosaic demands.
    return plgpu.Layout.TILED(
        plgpu.Tiling(((64,), (2,))),
        warp_dims=(plgpu.Replicated(4),),
        lane_dims=(-2,),
        vector_dim=-1,
    )


def load(ref: Any, layout: Any = None) -> jax.Array:
    """As float32. By default a matrix is laid out for wgmma, and a vector by `vector_layout`."""
    layout = layout or (PER_ENTRY if len(ref.shape) == 2 else vector_layout(ref.shape[0]))
    block: jax.Array = plgpu.load(ref, layout=layout, optimized=False)
    return block.astype(jnp.float32)


def load_transposed(ref: Any) -> jax.Array:
    block = plgpu.load(ref.transpose((1, 0)), layout=_TRANSPOSED, optimized=False)
    return jnp.asarray(plgpu.layout_cast(block, PER_ENTRY))


def store_transposed(ref: Any, block: jax.Array) -> None:
    block = plgpu.layout_cast(block.astype(ref.dtype), _TRANSPOSED)
    if ref.dtype == jnp.float32:
        ref.transpose((1, 0))[...] = block
        return

    def through(buffer: Any) -> None:
        # Straight from registers, a warp would write only half of each 32-byte sector.
        buffer.transpose((1, 0))[...] = block
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(buffer, ref)
        plgpu.wait_smem_to_gmem(0)

    transforms = swizzled(ref.dtype, ref.shape[1])
    pl.run_scoped(through, plgpu.SMEM(ref.shape, ref.dtype, transforms=transforms))


def joined(pieces: Sequence[jax.Array], size: int) -> jax.Array:
    """float32 vectors end to end, then zeros. Their layouts differ, so they meet in memory."""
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


def down(per_column: jax.Array, like: jax.Array) -> jax.Array:
    return lax.broadcast_in_dim(per_column, like.shape, [1])


def transposed(refs: Sequence[Any]) -> list[Any]:
    return [ref.transpose((1, 0)) for ref in refs]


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
