"""The main loop of every GPU kernel that reads a `Weight`: a pipeline that feeds the tensor cores.

It computes the transpose, weight @ x.T. Only wgmma's left operand can come from registers, which is
where weights are dequantized, and only a right operand can be as narrow as a decode batch.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from callwright.kernels_pallas.common import mosaic, tensor_cores
from callwright.kernels_pallas.common.gpu import Gpu
from callwright.kernels_pallas.common.mosaic import MMA_ROWS, PER_COLUMN, full
from callwright.kernels_pallas.common.pipeline import Stream, run_pipeline, stage_bytes
from callwright.kernels_pallas.common.precision import bfloat16_terms
from callwright.kernels_pallas.grouped_matmul.panels import (
    BLOCK_K,
    Panels,
    dequantized,
    factors_of,
    streams_of,
    with_row_scales,
)

_WANTED_STAGES, _MAX_STAGES = 3, 8


def multiply(
    gpu: Gpu, panels: Panels, x_terms: Sequence[Any], tile: jax.Array | int
) -> list[jax.Array]:
    """bfloat16 terms [tiles, rows, in] -> float32 [64, rows] for each 64 outputs."""
    streams = streams_of(panels), [_rows(term, panels, tile) for term in x_terms]
    shapes = [(MMA_ROWS, x_terms[0].shape[1])] * len(panels.first_outputs)
    loop = _wgmma_loop if gpu.uses_wgmma else _mma_loop
    return with_row_scales(panels, loop(gpu, panels, streams, shapes))


def _wgmma_loop(gpu: Gpu, panels: Panels, streams: Any, shapes: list[Any]) -> Any:
    stages = _stage_count(gpu, streams)
    # To dequantize one panel while wgmma still reads the last, a stage is held one step longer.
    overlap = int(len(shapes) > 1 and stages > 2)

    def run(*total_refs: Any) -> list[jax.Array]:
        def step(index: jax.Array, refs: Any, nothing: Any) -> Any:
            staged, x_terms = refs[0], mosaic.transposed(refs[1])
            for ref, matrix in zip(
                total_refs, dequantized(gpu, panels, staged, index), strict=True
            ):
                tensor_cores.start_wgmma(ref, bfloat16_terms(matrix, len(x_terms)), x_terms)
                plgpu.wgmma_wait(overlap)
            mosaic.commit_smem(gpu)  # the pipeline will overwrite what was read
            return nothing

        run_pipeline(gpu, step, streams, panels.steps, stages, delay=overlap)
        return [ref[...] for ref in total_refs]

    return pl.run_scoped(run, *(plgpu.ACC(shape, jnp.float32) for shape in shapes))


def _mma_loop(gpu: Gpu, panels: Panels, streams: Any, shapes: list[Any]) -> Any:
    def step(index: jax.Array, refs: Any, totals: list[jax.Array]) -> list[jax.Array]:
        staged, x_terms = refs[0], mosaic.transposed(refs[1])
        totals = [
            tensor_cores.matmul_add(gpu, total, bfloat16_terms(matrix, len(x_terms)), x_terms)
            for total, matrix in zip(totals, dequantized(gpu, panels, staged, index), strict=True)
        ]
        mosaic.commit_smem(gpu)
        return totals

    zeros = [full(shape, 0) for shape in shapes]
    return run_pipeline(gpu, step, streams, panels.steps, _stage_count(gpu, streams), zeros)


def multiply_8bit(
    gpu: Gpu, panels: Panels, x: Any, x_scales: Any, tile: jax.Array
) -> list[jax.Array]:
    """`multiply` on the 8-bit tensor cores. `x_scales` is [tiles, steps, rows].

    Each step's product is scaled and then accumulated in float32 registers, as in DeepGEMM. That
    also keeps long sums out of the tensor cores' low-precision fp8 accumulator.
    """
    firsts, rows = panels.first_outputs, x.shape[1]
    # Beside the totals, the registers have room for a product of at most 64 rows.
    shape = MMA_ROWS, min(rows, MMA_ROWS)
    pieces = [pl.ds(start, shape[1]) for start in range(0, rows, shape[1])]
    scales = Stream(x_scales, (None, None, rows), lambda k: (tile, panels.first_step + k, 0), False)
    streams = streams_of(panels), _rows(x, panels, tile), scales

    def step(index: jax.Array, refs: Any, totals: Any) -> list[list[jax.Array]]:
        (staged, x_ref, x_scales_ref), totals = refs, [list(own) for own in totals]
        for panel, (number, piece) in itertools.product(range(len(firsts)), enumerate(pieces)):
            (values_ref,), scale_refs = staged[panel]
            part = tensor_cores.matmul_8bit(gpu, values_ref, x_ref.at[piece].transpose((1, 0)))
            part *= mosaic.broadcast_row(mosaic.load(x_scales_ref.at[piece], PER_COLUMN), part)
            factors = factors_of(panels, scale_refs, 0, firsts[panel], index, shape[1])
            total = totals[panel][number] + (part * factors.scale if factors else part)
            totals[panel][number] = lax.optimization_barrier(total)  # frees `part`'s registers
        mosaic.commit_smem(gpu)
        return list(totals)

    zeros = [[full(shape, 0) for _ in pieces] for _ in firsts]
    totals = run_pipeline(gpu, step, streams, panels.steps, _stage_count(gpu, streams), zeros)
    return with_row_scales(panels, [jnp.concatenate(own, axis=1) for own in totals])


def _rows(x: Any, panels: Panels, tile: jax.Array | int) -> Stream:
    return Stream(x, (None, x.shape[1], BLOCK_K), lambda k: (tile, 0, panels.first_step + k))


def _stage_count(gpu: Gpu, streams: Any) -> int:
    """As many as let two blocks share a multiprocessor, unless that would be too few."""
    alone, shared = (gpu.buffer_bytes(blocks) // stage_bytes(gpu, streams) for blocks in (1, 2))
    return max(1, min(_MAX_STAGES, shared), min(_WANTED_STAGES, alone))
