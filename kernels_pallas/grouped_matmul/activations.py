"""Quantizes a prefill's activations (W8A8), for matrix units that multiply those twice as fast.

Each 128 inputs of a row share a scale, so an outlier costs precision to those alone.
"""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from callwright.kernels_pallas.common.encodings import ALIGNMENT, FP8_LARGEST, Encoding
from callwright.kernels_pallas.common.weight import Weight

SPAN = ALIGNMENT
DTYPES = {"int8": jnp.int8, "fp8": jnp.float8_e4m3fn}

_MIN_PEAK = 1e-30


def suits(weight: Weight, dtype: DTypeLike, has_fp8: bool) -> bool:
    """Whether the device can multiply this weight in 8 bits. A v5e, v6e or A100 has no fp8."""
    is_native = weight.encoding == "int8" or (weight.encoding == "fp8" and has_fp8)
    is_symmetric = weight.scale_parts.keys() == {"scales"} and weight.block_shape[1] % SPAN == 0
    return is_native and is_symmetric and dtype == jnp.bfloat16


def to_levels(x: jax.Array, peaks: jax.Array, encoding: Encoding) -> tuple[jax.Array, jax.Array]:
    """Absmax quantization of float32 to 8 bits: the quantized values, and their scales."""
    largest = 127 if encoding == "int8" else FP8_LARGEST
    levels = x * (largest / jnp.maximum(peaks, _MIN_PEAK))
    levels = jnp.round(levels) if encoding == "int8" else levels
    return levels.astype(DTYPES[encoding]), peaks / largest


def quantize(x: jax.Array, encoding: Encoding) -> tuple[jax.Array, jax.Array]:
    """[..., in] -> the same in 8 bits, and float32 scales [..., in / SPAN]."""
    blocks = x.astype(jnp.float32).reshape(*x.shape[:-1], -1, SPAN)
    levels, scales = to_levels(blocks, jnp.abs(blocks).max(-1, keepdims=True), encoding)
    return levels.reshape(x.shape), scales[..., 0]


def rounded(x: jax.Array, encoding: Encoding) -> jax.Array:
    """Fake quantization: `quantize`, then back to float32."""
    levels, scales = quantize(x, encoding)
    return levels.astype(jnp.float32) * jnp.repeat(scales, SPAN, axis=-1)
