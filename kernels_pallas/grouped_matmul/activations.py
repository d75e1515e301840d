"""Rounds a prefill's activations to 8 bits, for matrix units that multiply those twice as fast.

Each 128 inputs of a row share a scale, so an outlier costs precision to those alone.
"""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from callwright.kernels_pallas.weight import ALIGNMENT, FP8_LARGEST, Encoding, Weight

SPAN = ALIGNMENT


def suits(weight: Weight, dtype: DTypeLike, platform: str) -> bool:
    """Whether the stored values can be multiplied as they are. A v5e or v6e has no fp8 unit."""
    is_native = weight.encoding == "int8" or (weight.encoding == "fp8" and platform != "tpu")
    is_symmetric = weight.zero_points is None and weight.block_shape[1] % SPAN == 0
    return is_native and is_symmetric and dtype == jnp.bfloat16


def quantize(x: jax.Array, encoding: Encoding) -> tuple[jax.Array, jax.Array]:
    """[..., in] -> the same as int8 or float8_e4m3fn, and float32 scales [..., in / SPAN]."""
    blocks = x.astype(jnp.float32).reshape(*x.shape[:-1], -1, SPAN)
    largest = 127 if encoding == "int8" else FP8_LARGEST
    scales = jnp.abs(blocks).max(-1) / largest
    levels = (blocks / jnp.where(scales > 0, scales, 1)[..., None]).clip(-largest, largest)
    if encoding == "int8":
        return jnp.round(levels).astype(jnp.int8).reshape(x.shape), scales
    return levels.astype(jnp.float8_e4m3fn).reshape(x.shape), scales


def rounded(x: jax.Array, encoding: Encoding) -> jax.Array:
    """float32: what `quantize` keeps."""
    levels, scales = quantize(x, encoding)
    return levels.astype(jnp.float32) * jnp.repeat(scales, SPAN, axis=-1)
