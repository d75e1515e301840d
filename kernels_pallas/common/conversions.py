"""Conversions to and from float32 by integer arithmetic, for a GPU that lacks a quick instruction.

fp8 is the int8 that holds the bits of float8_e4m3fn. A NaN becomes a large finite number.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from callwright.kernels_pallas.common.encodings import FP8_LARGEST

_ONES_PLACE = 1.5 * 2**23  # in a float32 near this, the last bit is worth 1
_LEAST_FP8_EXPONENT = 127 - 6  # with float32's bias


def _bits(value: float) -> int:
    return int(np.float32(value).view(np.int32))


def integers_to_float(integers: jax.Array) -> jax.Array:
    """For int32 below 2**22. Two additions are quicker than the GPU's own conversion."""
    return lax.bitcast_convert_type(integers + _bits(_ONES_PLACE), jnp.float32) - _ONES_PLACE


def fp8_to_float(stored: jax.Array) -> jax.Array:
    """By way of float16, whose subnormals line up with fp8's and are never flushed to zero."""
    half = (stored.astype(jnp.int16) << 7) & ~0x4000  # that bit is a second copy of the sign
    return lax.bitcast_convert_type(half, jnp.float16).astype(jnp.float32) * 256


def float_to_fp8(values: jax.Array) -> jax.Array:
    """Clipped, and rounded to the nearest, with ties to even."""
    bits = lax.bitcast_convert_type(values, jnp.int32)
    magnitude = jnp.minimum(bits & 0x7FFFFFFF, _bits(FP8_LARGEST))
    exponent = jnp.maximum(magnitude >> 23, _LEAST_FP8_EXPONENT)
    # Added to a number whose last bit is worth fp8's, the magnitude is rounded by the adder.
    large = (exponent + 20) << 23
    first, second = (lax.bitcast_convert_type(one, jnp.float32) for one in (magnitude, large))
    mantissa = lax.bitcast_convert_type(first + second, jnp.int32) - large
    code = ((exponent - _LEAST_FP8_EXPONENT) << 3) + mantissa
    return (code | (bits >> 31 << 7)).astype(jnp.int8)
