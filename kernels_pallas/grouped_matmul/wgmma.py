"""The inner loop of every Hopper kernel that reads a `Weight`.

It computes the transpose, weight @ x.T. Only wgmma's left operand can come from registers, which is
where weights are dequantized, and only its right operand can be as narrow as a decode batch.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from callwright.kernels_pallas.common.hopper import (
    PER_COLUMN,
    PER_ENTRY,
    PER_ROW,
    WANTED_BLOCKS,
    WGMMA_ROWS,
    accumulate,
    across,
    down,
    full,
    load,
    swizzled,
    transposed,
)
from callwright.kernels_pallas.common.precision import bfloat16_terms
from callwright.kernels_pallas.common.weight import ALIGNMENT, Weight, decode_planes

STEP = ALIGNMENT
"""The inputs of one pipeline step."""

_PIPELINE_BYTES = 100 * 1024  # so that two blocks share a multiprocessor
_MOST_BYTES = 200 * 1024  # what a block may take, where that would give too few stages
_WANTED_STAGES, _MOST_STAGES = 3, 8


class Slabs(NamedTuple):
    """What one block reads. A slab is 64 stored rows: 64 outputs, or 128 of int4."""

    weight: Weight
    """Of references."""
    matrix: jax.Array
    indices: Sequence[jax.Array]
    steps: int
    first_step: jax.Array | int = 0


def slab_outputs(weight: Weight) -> int:
    return WGMMA_ROWS * weight.rows_per_byte


def slab_count(weight: Weight) -> int:
    return weight.values.shape[-2] // WGMMA_ROWS


def split_count(blocks: int, rows: int, inputs: int) -> int:
    """Split-K: into how many parts to cut the inputs, in a step that otherwise has `blocks`."""
    # Two steps overlap a copy with a product. At 8 inputs a row, a split's float32 sums are half
    # the size of its 8-bit weights.
    least_inputs = max(2 * STEP, 8 * rows)
    most = max(1, min(WANTED_BLOCKS // blocks, inputs // least_inputs))
    return max(splits for splits in range(1, most + 1) if inputs // STEP % splits == 0)


def multiply(slabs: Slabs, x_terms: Sequence[Any], tile: jax.Array | int) -> list[jax.Array]:
    """float32 [64, rows] for each 64 outputs, from bfloat16 terms [tiles, rows, in]."""
    weight, rows = slabs.weight, x_terms[0].shape[1]
    firsts = _first_outputs(slabs)
    inputs = [
        *_value_inputs(slabs),
        *(_row_input(term, slabs, tile) for term in x_terms),
        *_scale_inputs(slabs),
    ]

    # A product can run on while the next slab is dequantized, if its stage is kept a step longer.
    overlap = int(len(firsts) > 1 and _stage_count(inputs) > 2)

    def run(*total_refs: Any) -> list[jax.Array]:
        def step(indices: Any, *refs: Any) -> None:
            count = len(slabs.indices)
            x_refs, scale_refs = refs[count : count + len(x_terms)], refs[count + len(x_terms) :]
            for index, total_ref in enumerate(total_refs):
                slab, plane = divmod(index, weight.rows_per_byte)
                stored = plgpu.load(refs[slab], layout=PER_ENTRY)
                matrix = decode_planes(stored, weight.encoding)[plane]
                factors = _factors(slabs, scale_refs[slab::count], plane, firsts[index], *indices)
                for zero_points in factors[1:]:
                    matrix -= zero_points
                matrix = matrix * factors[0] if factors else matrix
                accumulate(total_ref, bfloat16_terms(matrix, len(x_refs)), transposed(x_refs))
                plgpu.wgmma_wait(overlap)
            plgpu.commit_smem()  # the pipeline will overwrite what was read

        _run_pipeline(step, slabs.steps, inputs, delay=overlap)
        return [ref[...] for ref in total_refs]

    totals = pl.run_scoped(run, *[plgpu.ACC((WGMMA_ROWS, rows), jnp.float32)] * len(firsts))
    return _with_row_scales(slabs, totals)


def multiply_8bit(slabs: Slabs, x: Any, x_scales: Any, tile: jax.Array) -> list[jax.Array]:
    """Likewise on the 8-bit tensor cores. `x_scales` is [tiles, steps, rows].

    Each step's product is scaled and added in float32, so it also spares the long sums from
    Hopper's narrow fp8 accumulator.
    """
    firsts, rows = _first_outputs(slabs), x.shape[1]
    # Beside the totals, the registers have room for a product of only so many rows.
    shape = WGMMA_ROWS, min(rows, WGMMA_ROWS)
    pieces = [pl.ds(start, shape[1]) for start in range(0, rows, shape[1])]
    scale_spec = plgpu.BlockSpec((None, None, rows), lambda k: (tile, slabs.first_step + k, 0))
    inputs = [
        *_value_inputs(slabs),
        _row_input(x, slabs, tile),
        (x_scales, scale_spec),
        *_scale_inputs(slabs),
    ]

    def product(values_ref: Any, x_ref: Any) -> jax.Array:
        def run(part_ref: Any) -> Any:
            plgpu.wgmma(part_ref, values_ref, x_ref.transpose((1, 0)))
            return part_ref[...]

        wide = jnp.int32 if x.dtype == jnp.int8 else jnp.float32
        return jnp.asarray(pl.run_scoped(run, plgpu.ACC(shape, wide)), jnp.float32)

    def step(indices: Any, *refs: Any) -> list[list[jax.Array]]:
        count, totals = len(firsts), [list(own) for own in refs[-1]]
        x_ref, x_scales_ref, *scale_refs = refs[count:-1]
        for slab, (index, piece) in itertools.product(range(count), enumerate(pieces)):
            part = product(refs[slab], x_ref.at[piece])
            part *= down(plgpu.load(x_scales_ref.at[piece], layout=PER_COLUMN), part)
            factors = _factors(
                slabs, scale_refs[slab::count], 0, firsts[slab], indices[0], shape[1]
            )
            total = totals[slab][index] + math.prod(factors, start=part)
            totals[slab][index] = lax.optimization_barrier(total)  # or every product is kept alive
        plgpu.commit_smem()
        return totals

    zeros = [[full(shape, 0) for _ in pieces] for _ in firsts]
    totals = _run_pipeline(step, slabs.steps, inputs, carry=zeros)
    return _with_row_scales(slabs, [jnp.concatenate(own, axis=1) for own in totals])


def _run_pipeline(
    step: Any, steps: int, inputs: list[tuple[Any, Any]], delay: int = 0, carry: Any = None
) -> Any:
    """`delay` keeps a stage for so many more steps, for a product that still reads it."""
    for _, spec in inputs:
        spec.delay_release = delay
    return plgpu.emit_pipeline(
        step,
        grid=(steps,),
        in_specs=[spec for _, spec in inputs],
        max_concurrent_steps=_stage_count(inputs),
        init_carry=carry,
    )(*(ref for ref, _ in inputs))


def _stage_count(inputs: list[tuple[Any, Any]]) -> int:
    size: int = sum(
        math.prod(filter(None, s.block_shape)) * ref.dtype.itemsize for ref, s in inputs
    )
    return max(min(_MOST_STAGES, _PIPELINE_BYTES // size), min(_WANTED_STAGES, _MOST_BYTES // size))


def _first_outputs(slabs: Slabs) -> list[jax.Array]:
    size = slab_outputs(slabs.weight)
    return [index * size + at for index in slabs.indices for at in range(0, size, WGMMA_ROWS)]


def _value_inputs(slabs: Slabs) -> list[tuple[Any, Any]]:
    values = slabs.weight.values

    def spec(index: jax.Array) -> Any:
        return plgpu.BlockSpec(
            (None, WGMMA_ROWS, STEP),
            lambda k: (slabs.matrix, index, slabs.first_step + k),
            transforms=swizzled(values.dtype, STEP),
        )

    return [(values, spec(index)) for index in slabs.indices]


def _row_input(x: Any, slabs: Slabs, tile: jax.Array | int) -> tuple[Any, Any]:
    return x, plgpu.BlockSpec(
        (None, x.shape[1], STEP),
        lambda k: (tile, 0, slabs.first_step + k),
        transforms=swizzled(x.dtype, STEP),
    )


def _has_row_scales(weight: Weight) -> bool:
    """Such scales wait until the sum is done, which takes a multiplication out of the loop."""
    return weight.block_shape == (1, weight.in_features) and weight.zero_points is None


def _step_scales(weight: Weight) -> list[Any]:
    """The scales, then any zero points, that each step needs."""
    parts = [part for part in (weight.scales, weight.zero_points) if part is not None]
    return [] if _has_row_scales(weight) else parts


def _scale_inputs(slabs: Slabs) -> list[tuple[Any, Any]]:
    weight = slabs.weight
    block_rows, span = weight.block_shape
    if _step_scales(weight) and span % STEP and span not in (32, 64):
        raise ValueError(f"scale blocks must span 32, 64 or a multiple of 128 inputs, not {span}")

    def spec(index: jax.Array) -> Any:
        return plgpu.BlockSpec(
            (None, max(1, STEP // span), slab_outputs(weight)),
            lambda k: (slabs.matrix, _scale_block(slabs, k), index),
        )

    parts = _step_scales(weight) if block_rows == 1 else []
    return [(part, spec(index)) for part in parts for index in slabs.indices]


def _scale_block(slabs: Slabs, step: jax.Array) -> jax.Array:
    return lax.div(slabs.first_step + step, max(1, slabs.weight.block_shape[1] // STEP))


def _factors(
    slabs: Slabs,
    staged_refs: Sequence[Any],
    plane: int,
    first_output: jax.Array,
    step: jax.Array,
    width: int = STEP,
) -> list[jax.Array]:
    """`_step_scales` for 64 outputs, as scalars or as [64, width]."""
    block_rows, span = slabs.weight.block_shape
    if block_rows > 1:
        if block_rows % WGMMA_ROWS or span % STEP:
            raise ValueError(f"scale blocks of {block_rows} by {span} are too small")
        place = slabs.matrix, _scale_block(slabs, step), lax.div(first_output, block_rows)
        return [part[place].astype(jnp.float32) for part in _step_scales(slabs.weight)]

    def spread(ref: Any) -> jax.Array:
        blocks, outputs = ref.shape[0], pl.ds(plane * WGMMA_ROWS, WGMMA_ROWS)
        columns = (plgpu.load(ref.at[block, outputs], layout=PER_ROW) for block in range(blocks))
        shape = WGMMA_ROWS, width // blocks
        pieces = [lax.broadcast_in_dim(one.astype(jnp.float32), shape, [0]) for one in columns]
        return jnp.concatenate(pieces, axis=1)

    return [spread(ref) for ref in staged_refs]


def _with_row_scales(slabs: Slabs, totals: Sequence[jax.Array]) -> list[jax.Array]:
    scales: Any = slabs.weight.scales
    if not _has_row_scales(slabs.weight):
        return list(totals)
    columns = (scales.at[slabs.matrix, 0, pl.ds(at, WGMMA_ROWS)] for at in _first_outputs(slabs))
    return [one * across(load(ref, PER_ROW), one) for one, ref in zip(totals, columns, strict=True)]
