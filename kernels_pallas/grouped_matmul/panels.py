"""How a GPU kernel copies a `Weight` into SMEM, and dequantizes it in registers.

A "panel" is 64 stored rows of a matrix. That is 64 outputs, or 128 if values are packed.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from callwright.kernels_pallas.common import mosaic
from callwright.kernels_pallas.common.conversions import fp8_to_float, integers_to_float
from callwright.kernels_pallas.common.encodings import ALIGNMENT, LEVELS, decode_plane
from callwright.kernels_pallas.common.gpu import Gpu
from callwright.kernels_pallas.common.mosaic import MMA_ROWS, PER_ROW, load
from callwright.kernels_pallas.common.pipeline import Stream
from callwright.kernels_pallas.common.weight import Factors, Weight, check_span

BLOCK_K = ALIGNMENT
"""How many inputs one step of the pipeline covers."""


class Panels(NamedTuple):
    """What one block reads: some panels of one matrix, over a range of pipeline steps."""

    weight: Weight  # whose arrays are Pallas refs
    matrix: jax.Array  # its index in the stack
    indices: Sequence[jax.Array]
    steps: int
    first_step: jax.Array | int = 0

    @property
    def first_outputs(self) -> list[jax.Array]:
        """Of each run of 64 outputs."""
        size = panel_outputs(self.weight)
        return [index * size + at for index in self.indices for at in range(0, size, MMA_ROWS)]


class StagedPanel(NamedTuple):
    """One step's part of a panel: streams for a pipeline, which turns them into refs."""

    values: list[Any]  # with any high bits
    scales: list[Any]  # the scale parts that have an entry for each output


def panel_outputs(weight: Weight) -> int:
    return MMA_ROWS * weight.rows_per_byte


def panel_count(weight: Weight) -> int:
    return weight.values.shape[-2] // MMA_ROWS


def split_count(gpu: Gpu, blocks: int, rows: int, inputs: int) -> int:
    """The split-K factor, for a launch that would otherwise have this many blocks."""
    # A part needs two pipeline steps to overlap a copy with a product. It also needs 8 inputs for
    # each row, or its float32 partial sums would be over half the size of the weights it reads.
    least_inputs = max(2 * BLOCK_K, 8 * rows)
    most = max(1, min(gpu.wanted_blocks // blocks, inputs // least_inputs))
    return max(splits for splits in range(1, most + 1) if inputs // BLOCK_K % splits == 0)


def streams_of(panels: Panels) -> list[StagedPanel]:
    weight = panels.weight
    check_span(weight)

    def values(part: Any, index: jax.Array) -> Stream:
        shape = None, MMA_ROWS, BLOCK_K * part.shape[-1] // weight.in_features
        return Stream(part, shape, lambda k: (panels.matrix, index, panels.first_step + k))

    def scales(part: Any, index: jax.Array) -> Stream:
        shape = None, max(1, BLOCK_K * part.shape[1] // weight.in_features), panel_outputs(weight)
        return Stream(part, shape, lambda k: (panels.matrix, _scale_block(panels, k), index), False)

    value_parts = [part for part in (weight.values, weight.high_bits) if part is not None]
    scale_parts = _step_scales(weight).values() if weight.block_shape[0] == 1 else []
    return [
        StagedPanel(
            [values(one, at) for one in value_parts], [scales(one, at) for one in scale_parts]
        )
        for at in panels.indices
    ]


def dequantized(
    gpu: Gpu, panels: Panels, staged: Sequence[StagedPanel], step: jax.Array
) -> Iterator[jax.Array]:
    """float32 [64, BLOCK_K] for each 64 outputs, without the scales of `with_row_scales`."""
    for index, first_output in enumerate(panels.first_outputs):
        panel, plane = divmod(index, panels.weight.rows_per_byte)
        levels = _levels(gpu, panels.weight, staged[panel].values, plane)
        factors = factors_of(panels, staged[panel].scales, plane, first_output, step)
        yield factors.apply(levels) if factors else levels


def _levels(gpu: Gpu, weight: Weight, staged_refs: Sequence[Any], plane: int) -> jax.Array:
    values, *rest = (plgpu.load(ref, layout=mosaic.PER_ENTRY) for ref in staged_refs)
    how = plane, weight.encoding, rest[0] if rest else None, weight.codebook
    if weight.encoding == "fp8" and not gpu.has_fp8:
        return fp8_to_float(values)
    if weight.encoding in LEVELS and not gpu.uses_wgmma:
        # It also keeps Mosaic from its own int8 to bfloat16, which only Hopper and later have.
        return integers_to_float(decode_plane(values, *how, jnp.int32))
    return decode_plane(values, *how)


def _has_row_scales(weight: Weight) -> bool:
    """Per-channel scales are applied after the loop, which takes a multiplication out of it."""
    is_per_row = weight.block_shape == (1, weight.in_features)
    return is_per_row and weight.scale_parts.keys() == {"scales"}


def _step_scales(weight: Weight) -> dict[str, Any]:
    """The scale parts that each step needs."""
    return {} if _has_row_scales(weight) else weight.scale_parts


def _scale_block(panels: Panels, step: jax.Array) -> jax.Array:
    return lax.div(panels.first_step + step, max(1, panels.weight.block_shape[1] // BLOCK_K))


def factors_of(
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
        if block_rows % MMA_ROWS or span % BLOCK_K:
            raise ValueError(f"scale blocks of {block_rows} by {span} are too small")
        place = panels.matrix, _scale_block(panels, step), lax.div(first_output, block_rows)
        return Factors.of({name: part[place] for name, part in parts.items()})

    blocks, outputs = max(1, BLOCK_K // span), pl.ds(plane * MMA_ROWS, MMA_ROWS)

    def of_block(block: int) -> Factors:
        own = (ref.at[block * ref.shape[0] // blocks, outputs] for ref in staged_refs)
        columns = (plgpu.load(ref, layout=PER_ROW, optimized=False) for ref in own)
        return Factors.of(dict(zip(parts, columns, strict=True)))

    def spread(*columns: jax.Array) -> jax.Array:
        shape = MMA_ROWS, width // blocks
        return jnp.concatenate([lax.broadcast_in_dim(one, shape, [0]) for one in columns], axis=1)

    factors: Factors = jax.tree.map(spread, *map(of_block, range(blocks)))
    return factors


def with_row_scales(panels: Panels, totals: Sequence[jax.Array]) -> list[jax.Array]:
    scales: Any = panels.weight.scales
    if not _has_row_scales(panels.weight):
        return list(totals)
    columns = (scales.at[panels.matrix, 0, pl.ds(at, MMA_ROWS)] for at in panels.first_outputs)
    return [
        one * mosaic.broadcast_column(load(ref, PER_ROW), one)
        for one, ref in zip(totals, columns, strict=True)
    ]
