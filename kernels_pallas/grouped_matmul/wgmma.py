"""The main loop of every Hopper kernel that reads a `Weight`: a TMA pipeline that feeds wgmma.

It computes the transpose, weight @ x.T. Only wgmma's left operand can come from registers, which is
where weights are dequantized, and only its right operand can be as narrow as a decode batch.

A "panel" is 64 stored rows of a matrix. That is 64 outputs, or 128 if values are packed.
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

from callwright.kernels_pallas.common import hopper
from callwright.kernels_pallas.common.encodings import ALIGNMENT, decode_plane
from callwright.kernels_pallas.common.hopper import PER_COLUMN, PER_ROW, WGMMA_ROWS, full, load
from callwright.kernels_pallas.common.precision import bfloat16_terms
from callwright.kernels_pallas.common.weight import Factors, Weight, check_span

BLOCK_K = ALIGNMENT
"""How many inputs one step of the pipeline covers."""

_PIPELINE_BYTES = 100 * 1024  # of SMEM, so that two blocks fit on an SM
_MAX_BYTES = 200 * 1024  # the limit, where that would leave too few stages
_WANTED_STAGES, _MAX_STAGES = 3, 8


class Panels(NamedTuple):
    """What one block reads: some panels of one matrix, over a range of pipeline steps."""

    weight: Weight  # whose arrays are Pallas refs
    matrix: jax.Array  # its index in the stack
    indices: Sequence[jax.Array]
    steps: int
    first_step: jax.Array | int = 0


def panel_outputs(weight: Weight) -> int:
    return WGMMA_ROWS * weight.rows_per_byte


def panel_count(weight: Weight) -> int:
    return weight.values.shape[-2] // WGMMA_ROWS


def split_count(blocks: int, rows: int, inputs: int) -> int:
    """The split-K factor, for a launch that would otherwise have this many blocks."""
    # A part needs two pipeline steps to overlap a copy with a product. It also needs 8 inputs for
    # each row, or its float32 partial sums would be over half the size of the weights it reads.
    least_inputs = max(2 * BLOCK_K, 8 * rows)
    most = max(1, min(hopper.WANTED_BLOCKS // blocks, inputs // least_inputs))
    return max(splits for splits in range(1, most + 1) if inputs // BLOCK_K % splits == 0)


def multiply(panels: Panels, x_terms: Sequence[Any], tile: jax.Array | int) -> list[jax.Array]:
    """bfloat16 terms [tiles, rows, in] -> float32 [64, rows] for each 64 outputs."""
    weight, rows = panels.weight, x_terms[0].shape[1]
    firsts, values = _first_outputs(panels), _value_inputs(panels)
    inputs = [
        *values,
        *(_row_input(term, panels, tile) for term in x_terms),
        *_scale_inputs(panels),
    ]

    # To dequantize one panel while wgmma still reads the last, a stage is held one step longer.
    overlap = int(len(firsts) > 1 and _stage_count(inputs) > 2)

    def run(*total_refs: Any) -> list[jax.Array]:
        def step(indices: Any, *refs: Any) -> None:
            count = len(panels.indices)
            value_refs, rest = refs[: len(values)], refs[len(values) :]
            x_refs, scale_refs = rest[: len(x_terms)], rest[len(x_terms) :]
            for index, total_ref in enumerate(total_refs):
                panel, plane = divmod(index, weight.rows_per_byte)
                matrix = _levels(weight, value_refs[panel::count], plane)
                factors = _factors(panels, scale_refs[panel::count], plane, firsts[index], *indices)
                matrix = factors.apply(matrix) if factors else matrix
                hopper.accumulate(
                    total_ref, bfloat16_terms(matrix, len(x_refs)), hopper.transposed(x_refs)
                )
                plgpu.wgmma_wait(overlap)
            plgpu.commit_smem()  # the pipeline will overwrite what was read

        _run_pipeline(step, panels.steps, inputs, delay=overlap)
        return [ref[...] for ref in total_refs]

    totals = pl.run_scoped(run, *[plgpu.ACC((WGMMA_ROWS, rows), jnp.float32)] * len(firsts))
    return _with_row_scales(panels, totals)


def multiply_8bit(panels: Panels, x: Any, x_scales: Any, tile: jax.Array) -> list[jax.Array]:
    """`multiply` on the 8-bit tensor cores. `x_scales` is [tiles, steps, rows].

    Each step's product is scaled and then accumulated in float32 registers, as in DeepGEMM. That
    also keeps long sums out of Hopper's low-precision fp8 accumulator.
    """
    firsts, rows = _first_outputs(panels), x.shape[1]
    # Beside the totals, the registers have room for a product of at most 64 rows.
    shape = WGMMA_ROWS, min(rows, WGMMA_ROWS)
    pieces = [pl.ds(start, shape[1]) for start in range(0, rows, shape[1])]
    scale_spec = plgpu.BlockSpec((None, None, rows), lambda k: (tile, panels.first_step + k, 0))
    inputs = [
        *_value_inputs(panels),
        _row_input(x, panels, tile),
        (x_scales, scale_spec),
        *_scale_inputs(panels),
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
        for panel, (index, piece) in itertools.product(range(count), enumerate(pieces)):
            part = product(refs[panel], x_ref.at[piece])
            part *= hopper.broadcast_row(
                plgpu.load(x_scales_ref.at[piece], layout=PER_COLUMN), part
            )
            factors = _factors(
                panels, scale_refs[panel::count], 0, firsts[panel], indices[0], shape[1]
            )
            total = totals[panel][index] + (part * factors.scale if factors else part)
            totals[panel][index] = lax.optimization_barrier(total)  # frees `part`'s registers
        plgpu.commit_smem()
        return totals

    zeros = [[full(shape, 0) for _ in pieces] for _ in firsts]
    totals = _run_pipeline(step, panels.steps, inputs, carry=zeros)
    return _with_row_scales(panels, [jnp.concatenate(own, axis=1) for own in totals])


def _run_pipeline(
    step: Any, steps: int, inputs: list[tuple[Any, Any]], delay: int = 0, carry: Any = None
) -> Any:
    """`delay` holds each stage for that many more steps, for a wgmma that still reads it."""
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
    return max(min(_MAX_STAGES, _PIPELINE_BYTES // size), min(_WANTED_STAGES, _MAX_BYTES // size))


def _first_outputs(panels: Panels) -> list[jax.Array]:
    size = panel_outputs(panels.weight)
    return [index * size + at for index in panels.indices for at in range(0, size, WGMMA_ROWS)]


def _value_inputs(panels: Panels) -> list[tuple[Any, Any]]:
    """Each panel's values, and then each panel's high bits, if it has any."""
    weight = panels.weight

    def spec(part: Any, index: jax.Array) -> Any:
        width = BLOCK_K * part.shape[-1] // weight.in_features
        return plgpu.BlockSpec(
            (None, WGMMA_ROWS, width),
            lambda k: (panels.matrix, index, panels.first_step + k),
            transforms=hopper.swizzled(part.dtype, width),
        )

    parts = [part for part in (weight.values, weight.high_bits) if part is not None]
    return [(part, spec(part, index)) for part in parts for index in panels.indices]


def _levels(weight: Weight, staged_refs: Sequence[Any], plane: int) -> jax.Array:
    values, *rest = (plgpu.load(ref, layout=hopper.PER_ENTRY) for ref in staged_refs)
    return decode_plane(values, plane, weight.encoding, rest[0] if rest else None, weight.codebook)


def _row_input(x: Any, panels: Panels, tile: jax.Array | int) -> tuple[Any, Any]:
    return x, plgpu.BlockSpec(
        (None, x.shape[1], BLOCK_K),
        lambda k: (tile, 0, panels.first_step + k),
        transforms=hopper.swizzled(x.dtype, BLOCK_K),
    )


def _has_row_scales(weight: Weight) -> bool:
    """Per-channel scales are applied after the loop, which takes a multiplication out of it."""
    is_per_row = weight.block_shape == (1, weight.in_features)
    return is_per_row and weight.scale_parts.keys() == {"scales"}


def _step_scales(weight: Weight) -> dict[str, Any]:
    """The scale parts that each step needs."""
    return {} if _has_row_scales(weight) else weight.scale_parts


def _scale_inputs(panels: Panels) -> list[tuple[Any, Any]]:
    weight = panels.weight
    check_span(weight)

    def spec(part: Any, index: jax.Array) -> Any:
        return plgpu.BlockSpec(
            (None, max(1, BLOCK_K * part.shape[1] // weight.in_features), panel_outputs(weight)),
            lambda k: (panels.matrix, _scale_block(panels, k), index),
        )

    parts = _step_scales(weight).values() if weight.block_shape[0] == 1 else []
    return [(part, spec(part, index)) for part in parts for index in panels.indices]


def _scale_block(panels: Panels, step: jax.Array) -> jax.Array:
    return lax.div(panels.first_step + step, max(1, panels.weight.block_shape[1] // BLOCK_K))


def _factors(
    panels: Panels,
    staged_refs: Sequence[Any],
    plane: int,
    first_output: jax.Array,
    step: jax.Array,
    width: int = BLOCK_K,
) -> Factors | None:
    """This step's factors for 64 outputs, as scalars or as [64, width]."""
    block_rows, span = panels.weight.block_shape
    if not (parts := _step_scales(panels.weight)):
        return None
    if block_rows > 1:
        if block_rows % WGMMA_ROWS or span % BLOCK_K:
            raise ValueError(f"scale blocks of {block_rows} by {span} are too small")
        place = panels.matrix, _scale_block(panels, step), lax.div(first_output, block_rows)
        return Factors.of({name: part[place] for name, part in parts.items()})

    blocks, outputs = max(1, BLOCK_K // span), pl.ds(plane * WGMMA_ROWS, WGMMA_ROWS)

    def of_block(block: int) -> Factors:
        own = (ref.at[block * ref.shape[0] // blocks, outputs] for ref in staged_refs)
        columns = (plgpu.load(ref, layout=PER_ROW) for ref in own)
        return Factors.of(dict(zip(parts, columns, strict=True)))

    def spread(*columns: jax.Array) -> jax.Array:
        shape = WGMMA_ROWS, width // blocks
        return jnp.concatenate([lax.broadcast_in_dim(one, shape, [0]) for one in columns], axis=1)

    factors: Factors = jax.tree.map(spread, *map(of_block, range(blocks)))
    return factors


def _with_row_scales(panels: Panels, totals: Sequence[jax.Array]) -> list[jax.Array]:
    scales: Any = panels.weight.scales
    if not _has_row_scales(panels.weight):
        return list(totals)
    columns = (scales.at[panels.matrix, 0, pl.ds(at, WGMMA_ROWS)] for at in _first_outputs(panels))
    return [
        one * hopper.broadcast_column(load(ref, PER_ROW), one)
        for one, ref in zip(totals, columns, strict=True)
    ]
