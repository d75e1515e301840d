"""A CPU's decode for weights whose block scales are integers too, as those of GGUF's K-quants are.

A value times its scale fits an int16, so a whole band of 128 inputs is summed as integers. That
ends a quarter or an eighth as many reductions as a sum for each block, and they are the slow part.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from callwright.kernels_pallas.common import encodings
from callwright.kernels_pallas.common.encodings import ALIGNMENT, LEVELS
from callwright.kernels_pallas.common.weight import Weight
from callwright.kernels_pallas.grouped_matmul import integer

ROWS_AT_ONCE = 2  # more spill from the registers

_LANES = 32  # the int16 values in a vector


def suits(weight: Weight) -> bool:
    """Given one that `integer.suits_blocks`. A codebook's look-up would take all of the gain."""
    stored = weight.format
    is_plain = stored.rows_per_byte == 2 and not stored.has_zero_points and not stored.codebook
    return is_plain and stored.scale_dtype == "int8" and stored.has_super_scales


def multiply(weight: Weight, x: jax.Array, groups: jax.Array) -> jax.Array:
    """[tiles, rows, in] -> float32 [tiles, rows, out]."""
    (tiles, rows, _), bands = x.shape, weight.in_features // ALIGNMENT
    peak = 128 * max(map(abs, LEVELS[weight.encoding]))
    levels, steps = integer.to_levels(x.reshape(tiles, rows, bands, ALIGNMENT), peak)
    inputs = levels.astype(jnp.int32).reshape(tiles, rows, 1, 1, bands, -1, _LANES)
    products = tuple(
        functools.reduce(jnp.add, (one * inputs[:, row, ..., n, :] for n, one in enumerate(plane)))
        for plane in _scaled_planes(weight, groups)
        for row in range(rows)
    )
    sums = jnp.stack(integer.sum_each(products), axis=1)
    # From [tiles, plane, rows, row bands, 64, bands], to have the outputs last as the scales do.
    sums = sums.reshape(tiles, 2, rows, *sums.shape[2:]).transpose(0, 2, 5, 3, 1, 4)
    totals = lax.optimization_barrier(sums.reshape(tiles, rows, bands, -1).astype(jnp.float32))

    def chosen(part: jax.Array | None) -> jax.Array:
        assert part is not None
        return jnp.asarray(lax.optimization_barrier(_take(part, groups)))[:, None]

    totals *= chosen(weight.super_scales)
    if weight.minima is not None:
        blocks = levels.astype(jnp.float32).reshape(tiles, rows, bands, -1, weight.block_shape[1])
        x_sums = lax.optimization_barrier(blocks.sum(-1))[..., None]
        minima = chosen(weight.minima).reshape(tiles, 1, *x_sums.shape[2:4], -1)
        totals -= (minima * x_sums).sum(3) * chosen(weight.super_minima)
    return jnp.asarray(lax.optimization_barrier(totals * steps)).sum(2)


def _scaled_planes(weight: Weight, groups: jax.Array) -> list[list[jax.Array]]:
    """For each plane and each vector of a band: int32 [tiles, row bands, 64, bands, lanes].

    Each is gathered by itself, since XLA would store an array that several slices are cut from.
    """
    bands, span = weight.in_features // ALIGNMENT, weight.block_shape[1]
    assert weight.scales is not None
    # A row band's scales are put together. Otherwise they would compete for a few cache sets.
    shape = len(groups), bands, ALIGNMENT // span, -1, 2, encodings.HALF_BAND
    together = _take(weight.scales, groups).reshape(shape).transpose(0, 3, 1, 2, 4, 5)
    in_runs = together.reshape(*together.shape[:2], -1, ALIGNMENT)  # so the copy is vectorized
    scales = lax.optimization_barrier(in_runs).reshape(together.shape)

    def columns(part: jax.Array, first: int) -> jax.Array:
        in_bands = part.reshape(len(part), -1, encodings.HALF_BAND, bands, part.shape[-1] // bands)
        return _take(in_bands[..., first : first + _LANES], groups)

    def scaled(plane: int, first: int) -> jax.Array:
        def scale(lane: int) -> jax.Array:
            own = scales[:, :, :, (first + lane) // span, plane]
            return jnp.asarray(own.astype(jnp.int16).mT[..., None])

        run, place = divmod(first, encodings.high_columns(weight.encoding) or ALIGNMENT)
        high_bits = None if weight.high_bits is None else columns(weight.high_bits, place)
        packed = columns(weight.values, first)
        values = encodings.decode_columns(packed, plane, weight.encoding, high_bits, run)
        factor = scale(0)
        if span < _LANES:
            factor = jnp.where(jnp.arange(_LANES) < span, factor, scale(span))
        return (values * factor).astype(jnp.int32)

    return [[scaled(plane, first) for first in range(0, ALIGNMENT, _LANES)] for plane in range(2)]


def _take(part: jax.Array, groups: jax.Array) -> jax.Array:
    return part.at[groups].get(mode="promise_in_bounds")
