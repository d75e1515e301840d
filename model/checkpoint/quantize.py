"""Quantizes float weights to int8, fp8 or int4, as `--quantize` asks."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from callwright.kernels_pallas.common.encodings import ALIGNMENT, FP8_LARGEST, encode_fp8, pack
from callwright.kernels_pallas.common.weight import Weight, WeightFormat
from callwright.kernels_pallas.registry import compiler_options

_REFITS = 4


def quantize(matrix: jax.Array, weight_format: WeightFormat, dtype: DTypeLike) -> Weight:
    """Quantize [..., out, in], which is already padded. Each block of scales is one row high."""
    encoding = weight_format.encoding
    if encoding == "float":
        return Weight(matrix.astype(dtype))
    span = weight_format.block_shape[1] or matrix.shape[-1]
    blocks = matrix.astype(jnp.float32).reshape(*matrix.shape[:-1], -1, span)
    zero_points = None
    if encoding == "int4":
        levels, scales, zero_points = _fit_int4(blocks, weight_format.scale_dtype)
        values, _ = pack(levels.astype(jnp.int8).reshape(matrix.shape), "int4")
    else:
        largest = 127 if encoding == "int8" else FP8_LARGEST
        scales = _nonzero(jnp.abs(blocks).max(-1, keepdims=True) / largest)
        scaled = (blocks / scales).clip(-largest, largest).reshape(matrix.shape)
        values = jnp.round(scaled).astype(jnp.int8) if encoding == "int8" else encode_fp8(scaled)
    scales, zero_points = jax.tree.map(lambda part: part[..., 0].mT, (scales, zero_points))
    return Weight(values, scales, zero_points, encoding, (1, span))


@functools.cache
def compiled_quantize(platform: str) -> Callable[..., Weight]:
    def padded(matrix: jax.Array, stored: WeightFormat, dtype: DTypeLike) -> Weight:
        matrix = jnp.pad(matrix, [(0, -side % ALIGNMENT) for side in matrix.shape])
        return quantize(matrix, stored, dtype)

    return jax.jit(padded, static_argnums=(1, 2), compiler_options=compiler_options(platform))


def _fit_int4(blocks: jax.Array, dtype: DTypeLike) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Fit levels, scales and zero points by alternating rounding with least squares."""

    def levels_for(scales: jax.Array, zero_points: jax.Array) -> jax.Array:
        return jnp.round(blocks / scales + zero_points).clip(-8, 7)

    def mean(array: jax.Array) -> jax.Array:
        return array.mean(-1, keepdims=True)

    def refit(_: int, fit: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        levels = levels_for(*fit)
        centred = levels - mean(levels)
        scales = mean(centred * blocks) / _nonzero(mean(centred * centred))
        scales = jnp.where(scales > 0, scales, fit[0])  # a constant block has no slope
        return scales, mean(levels) - mean(blocks) / scales

    low = jnp.minimum(blocks.min(-1, keepdims=True), 0)
    high = jnp.maximum(blocks.max(-1, keepdims=True), 0)
    scales = _nonzero((high - low) / 15)
    fit = lax.fori_loop(0, _REFITS, refit, (scales, -8 - low / scales))
    scales, zero_points = (part.astype(dtype) for part in fit)
    return levels_for(scales, zero_points), scales, zero_points


def _nonzero(divisors: jax.Array) -> jax.Array:
    return jnp.where(divisors > 0, divisors, 1)
