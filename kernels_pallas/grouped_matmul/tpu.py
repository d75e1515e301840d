"""The grouped matmul for TPU. Pallas prefetches each tile's block of its own expert."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike

from callwright.kernels_pallas.common.encodings import ALIGNMENT, decode, high_columns
from callwright.kernels_pallas.common.precision import dot_transposed
from callwright.kernels_pallas.common.weight import Factors, Weight, WeightFormat, check_span
from callwright.kernels_pallas.grouped_matmul import activations

TILE_ROWS = (16, 32, 64, 128, 256)
"""The tile heights to choose from. 16 rows of bfloat16 fill one register."""

# Widened to float32 and double-buffered, a block of this many weights fits v5e's 16 MiB of VMEM.
_BLOCK_WEIGHTS = 1 << 20
_BLOCK_SCALES = 1 << 18
_MAX_BLOCK_SIDE = 2048
_BOTH_LAST = ((1,), (1,)), ((), ())


def grouped_matmul(
    x: jax.Array,  # [tiles, rows, in]
    weight: Weight,
    groups: jax.Array,  # [tiles]
    count: jax.Array,
    out_dtype: DTypeLike,
    *,
    quantize_x: bool = False,
    interpret: Any = False,
) -> jax.Array:  # [tiles, rows, out]
    tiles, rows, inputs = x.shape
    outputs = weight.out_features
    scales, scale_entries = _row_scales(weight, groups)
    values = [part for part in (weight.values, weight.high_bits) if part is not None]
    block_in, block_out = _block_sides(weight)
    x_scales = []
    if quantize_x and activations.suits(weight, x.dtype, has_fp8=False):
        x, per_span = activations.quantize(x, "int8")
        x_scales.append(per_span.reshape(tiles, rows, inputs // block_in, -1).swapaxes(1, 2))

    in_specs = [
        pl.BlockSpec((None, rows, block_in), lambda j, tile, k, *_: (tile, 0, k)),
        [
            pl.BlockSpec((None, None, *part.shape[2:]), lambda j, tile, k, *_: (tile, k, 0, 0))
            for part in x_scales
        ],
        [
            pl.BlockSpec(
                (None, block_out // weight.rows_per_byte, block_in * part.shape[-1] // inputs),
                lambda j, tile, k, groups, _: (groups[tile], j, k),
            )
            for part in values
        ],
        {
            name: pl.BlockSpec(
                (None, part.shape[1], block_out),
                lambda j, tile, k, _, entries: (entries[tile], 0, j),
            )
            for name, part in scales.items()
        },
    ]
    result: jax.Array = pl.pallas_call(
        functools.partial(_kernel, stored=weight.format, span=weight.block_shape[1]),
        out_shape=jax.ShapeDtypeStruct((tiles, rows, outputs), out_dtype),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=2,
            # In this order, an expert's successive tiles can reuse its block without a fetch.
            grid=(outputs // block_out, count, inputs // block_in),
            in_specs=in_specs,
            out_specs=pl.BlockSpec((None, rows, block_out), lambda j, tile, k, *_: (tile, 0, j)),
            scratch_shapes=[
                pltpu.VMEM((rows, block_out), jnp.float32),
                jax.tree.map(
                    lambda one: pltpu.VMEM((one.shape[1], block_out), jnp.float32), scales
                ),
            ],
        ),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "arbitrary", "arbitrary")
        ),
        interpret=interpret,
        name="grouped_matmul",
    )(groups, scale_entries, x, x_scales, values, scales)
    return result


def _row_scales(weight: Weight, groups: jax.Array) -> tuple[dict[str, jax.Array], jax.Array]:
    """The scale parts, as [stack, in blocks, out], and each tile's index there."""
    check_span(weight)
    parts, block_rows = weight.scale_parts, weight.block_shape[0]
    if block_rows == 1:
        return parts, groups
    # Scales that span several rows are few, so it is cheap to repeat the chosen ones for each row.
    spread = {name: jnp.repeat(part[groups], block_rows, axis=-1) for name, part in parts.items()}
    return spread, jnp.arange(len(groups))


def _block_sides(weight: Weight) -> tuple[int, int]:
    """The largest (in, out) block that divides the matrix and straddles no scale block."""
    span = weight.block_shape[1]

    def divisors(size: int, limit: int) -> list[int]:
        return [side for side in range(ALIGNMENT, limit + 1, ALIGNMENT) if size % side == 0]

    # A block of high bits must be whole lanes too, or else the whole row.
    high = high_columns(weight.encoding)
    sides = [
        side
        for side in divisors(weight.in_features, _MAX_BLOCK_SIDE)
        if (side % span == 0 or span % side == 0) and side // ALIGNMENT * high % ALIGNMENT == 0
    ]
    block_in = max(sides, default=weight.in_features)
    weights = _BLOCK_WEIGHTS // weight.values.dtype.itemsize
    scales_per_row = sum(part.shape[1] for part in weight.scale_parts.values())
    most = min(1024, weights // block_in, _BLOCK_SCALES // max(1, scales_per_row))
    return block_in, max(divisors(weight.out_features, most), default=ALIGNMENT)


def _kernel(
    _groups: Any,
    _scale_entries: Any,
    x_ref: Any,
    x_scale_refs: list[Any],
    value_refs: list[Any],
    stored_scale_refs: dict[str, Any],
    out_ref: Any,
    total_ref: Any,
    scale_refs: dict[str, Any],
    *,
    stored: WeightFormat,
    span: int,
) -> None:
    step = pl.program_id(2)
    (rows, block_in), values_ref = x_ref.shape, value_refs[0]

    @pl.when(step == 0)
    def _() -> None:
        total_ref[...] = jnp.zeros_like(total_ref)
        # Mosaic can index a single row only in an array of 32-bit values.
        for name, wide_ref in scale_refs.items():
            wide_ref[...] = stored_scale_refs[name][...].astype(jnp.float32)

    def factors_at(column: int) -> Factors:
        def entry(name: str) -> Any:
            extent = ALIGNMENT if name.startswith("super_") else span
            return scale_refs[name][pl.ds(lax.div(step * block_in + column, extent), 1)]

        return Factors.of({name: entry(name) for name in scale_refs})

    def levels_at(start: int, width: int) -> jax.Array:
        values, *rest = (
            ref[:, pl.ds(start * ref.shape[1] // block_in, width * ref.shape[1] // block_in)]
            for ref in value_refs
        )
        return decode(values, stored.encoding, rest[0] if rest else None, stored.codebook)

    total = total_ref[...]
    if not scale_refs:
        total += dot_transposed(x_ref[...], values_ref[...].astype(x_ref.dtype))
    elif x_scale_refs:
        for index, start in enumerate(range(0, block_in, activations.SPAN)):
            x, values = (ref[:, start : start + activations.SPAN] for ref in (x_ref, values_ref))
            sums = lax.dot_general(x, values, _BOTH_LAST, preferred_element_type=jnp.int32)
            scales = factors_at(start).scale
            total += sums.astype(jnp.float32) * x_scale_refs[0][:, index : index + 1] * scales
    else:
        # Quantized values are exact in bfloat16, so they enter the MXU unscaled. Scaling the
        # product costs `rows` multiplications for each output; scaling the weights costs `span`.
        width = min(max(span, ALIGNMENT), block_in)
        for start in range(0, block_in, width):
            x = _separate_blocks(x_ref[:, start : start + width], span)
            products = dot_transposed(x, levels_at(start, width).astype(x.dtype))
            for index in range(len(x) // rows):
                own_rows = slice(index * rows, (index + 1) * rows)
                x_sums = x[own_rows].astype(jnp.float32).sum(-1, keepdims=True)
                total += factors_at(start + index * span).apply(products[own_rows], x_sums)
    total_ref[...] = total

    @pl.when(step == pl.num_programs(2) - 1)
    def _() -> None:
        out_ref[...] = total_ref[...].astype(out_ref.dtype)


def _separate_blocks(x: jax.Array, span: int) -> jax.Array:
    """Stack a copy of x for each scale block that it spans, zeroed outside that block.

    The MXU is at least 128 wide. This way one pass over the weights serves narrower blocks.
    """
    width = x.shape[1]
    if span >= width:
        return x
    column = lax.broadcasted_iota(jnp.int32, x.shape, 1)
    wide = x.astype(jnp.float32)
    copies = [
        jnp.where((start <= column) & (column < start + span), wide, 0)
        for start in range(0, width, span)
    ]
    return jnp.concatenate(copies).astype(x.dtype)
