"""How `--quantize` stores each kind of matrix, and the rounding that gets it there."""

import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from callwright.kernels_pallas.common.weight import (
    FP8_LARGEST,
    Weight,
    WeightFormat,
    encode_fp8,
    pack_int4,
)

Quantization = Literal["none", "int8", "int4", "fp8"]

_INT8 = WeightFormat("int8")
_FP8 = WeightFormat("fp8")
_INT4 = WeightFormat("int4", (1, 32), has_zero_points=True, scale_dtype="bfloat16")
_FORMATS = {
    "none": (WeightFormat(), WeightFormat()),
    "int8": (_INT8, _INT8),
    "fp8": (_FP8, _INT8),
    "int4": (_INT4, _INT8),
}
_REFITS = 4


@dataclasses.dataclass(frozen=True)
class Precision:
    dtype: DTypeLike
    """Of matmul inputs, unquantized matrices and, by default, the KV cache."""
    mlp_format: WeightFormat
    """For experts and dense MLPs, which are nearly all of a model's weights."""
    other_format: WeightFormat
    """For attention and embeddings. They are small, and lose the most to rounding."""
    has_fp8_cache: bool = False

    @classmethod
    def named(cls, dtype: str, quantization: Quantization, cache: str = "auto") -> "Precision":
        return cls(jnp.dtype(dtype), *_FORMATS[quantization], has_fp8_cache=cache == "fp8")


def quantize(matrix: jax.Array, weight_format: WeightFormat, dtype: DTypeLike) -> Weight:
    """Round an aligned [..., out, in] to a format whose blocks are one row high."""
    encoding = weight_format.encoding
    if encoding == "float":
        return Weight(matrix.astype(dtype))
    span = weight_format.block_shape[1] or matrix.shape[-1]
    blocks = matrix.astype(jnp.float32).reshape(*matrix.shape[:-1], -1, span)
    zero_points = None
    if encoding == "int4":
        levels, scales, zero_points = _fit_int4(blocks, weight_format.scale_dtype)
        values = pack_int4(levels.astype(jnp.int8).reshape(matrix.shape))
    else:
        largest = 127 if encoding == "int8" else FP8_LARGEST
        scales = _nonzero(jnp.abs(blocks).max(-1, keepdims=True) / largest)
        scaled = (blocks / scales).clip(-largest, largest).reshape(matrix.shape)
        values = jnp.round(scaled).astype(jnp.int8) if encoding == "int8" else encode_fp8(scaled)
    scales, zero_points = jax.tree.map(lambda part: part[..., 0].mT, (scales, zero_points))
    return Weight(values, scales, zero_points, encoding, (1, span))


def _fit_int4(blocks: jax.Array, dtype: DTypeLike) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Levels, scales and zero points of [..., span], by turns of rounding and least squares."""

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
