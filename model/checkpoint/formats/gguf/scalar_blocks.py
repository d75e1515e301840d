"""GGML's block types that store each weight's level separately."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from callwright.model.checkpoint.formats.gguf.bits import Unpacked, cut, fields, half, look_up
from callwright.model.checkpoint.formats.quantized.unpack import FP4_BY_CODE

IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


def q1_0(block: jax.Array) -> Unpacked:
    scale, signs = cut(block, 2)
    return 2 * fields(signs, 1) - 1, {"scales": half(scale)}


def q2_0(block: jax.Array) -> Unpacked:
    scale, codes = cut(block, 2)
    return fields(codes, 2) - 1, {"scales": half(scale)}


def q4_0(block: jax.Array) -> Unpacked:
    scale, codes = cut(block, 2)
    return fields(codes, 4, 16) - 8, {"scales": half(scale)}


def q4_1(block: jax.Array) -> Unpacked:
    scale, lowest, codes = cut(block, 2, 2)
    return fields(codes, 4, 16), {"scales": half(scale), "minima": -half(lowest)}


def q5_0(block: jax.Array) -> Unpacked:
    scale, high, low = cut(block, 2, 4)
    return fields(low, 4, 16) + 16 * fields(high, 1) - 16, {"scales": half(scale)}


def q5_1(block: jax.Array) -> Unpacked:
    scale, lowest, high, low = cut(block, 2, 2, 4)
    levels = fields(low, 4, 16) + 16 * fields(high, 1)
    return levels, {"scales": half(scale), "minima": -half(lowest)}


def q8_0(block: jax.Array) -> Unpacked:
    scale, levels = cut(block, 2)
    return levels.astype(jnp.int8), {"scales": half(scale)}


def q2_k(block: jax.Array) -> Unpacked:
    pairs, codes, supers = cut(block, 16, 64)
    return fields(codes, 2, 32), _with_supers(pairs & 15, pairs >> 4, supers)


def q3_k(block: jax.Array) -> Unpacked:
    high, low, low_scales, high_scales, outer = cut(block, 32, 64, 8, 4)
    scales = fields(low_scales, 4, 8) + 16 * fields(high_scales, 2, 4) - 32
    levels = fields(low, 2, 32) + 4 * fields(high, 1, 32) - 4
    return levels, {"scales": scales, "super_scales": half(outer)}


def q4_k(block: jax.Array) -> Unpacked:
    supers, scales, minima, shared, codes = cut(block, 4, 4, 4, 4)

    def six_bits(own: jax.Array, low: jax.Array) -> jax.Array:
        """The first four are whole. The last four borrow the top bits of the first four's bytes."""
        return jnp.concatenate([own & 63, own >> 6 << 4 | low], axis=-1)

    parts = _with_supers(six_bits(scales, shared & 15), six_bits(minima, shared >> 4), supers)
    return fields(codes, 4, 32), parts


def q5_k(block: jax.Array) -> Unpacked:
    head, high, low = cut(block, 16, 32)
    levels, parts = q4_k(jnp.concatenate([head, low], axis=-1))
    return levels + 16 * fields(high, 1, 32), parts


def q6_k(block: jax.Array) -> Unpacked:
    low, high, scales, outer = cut(block, 128, 64, 16)
    levels = fields(low, 4, 64) + 16 * fields(high, 2, 32) - 32
    return levels, {"scales": scales.astype(jnp.int8), "super_scales": half(outer)}


def _with_supers(scales: jax.Array, minima: jax.Array, supers: jax.Array) -> dict[str, jax.Array]:
    of_scales, of_minima = map(half, cut(supers, 2))
    return {
        "scales": scales,
        "minima": minima,
        "super_scales": of_scales,
        "super_minima": of_minima,
    }


def iq4_nl(block: jax.Array) -> Unpacked:
    scale, codes = cut(block, 2)
    return look_up(np.array(IQ4_LEVELS), fields(codes, 4, 16)), {"scales": half(scale)}


def iq4_xs(block: jax.Array) -> Unpacked:
    outer, high, low, codes = cut(block, 2, 2, 4)
    parts = {"scales": fields(low, 4) + 16 * fields(high, 2) - 32, "super_scales": half(outer)}
    return look_up(np.array(IQ4_LEVELS), fields(codes, 4, 16)), parts


def tq1_0(block: jax.Array) -> Unpacked:
    """A byte is a fraction of 256 whose first ternary digits are the weights."""
    *runs, scale = cut(block, 32, 16, 4)

    def digits(run: jax.Array, count: int) -> jax.Array:
        shifted = run[..., None, :] * 3 ** np.arange(count, dtype=np.uint8)[:, None]
        return (shifted.astype(jnp.int16) * 3 >> 8).reshape(*run.shape[:-1], -1)

    levels = jnp.concatenate(list(map(digits, runs, (5, 5, 4))), axis=-1) - 1
    return levels, {"scales": half(scale)}


def tq2_0(block: jax.Array) -> Unpacked:
    codes, scale = cut(block, 64)
    return fields(codes, 2, 32) - 1, {"scales": half(scale)}


def mxfp4(block: jax.Array) -> Unpacked:
    exponent, codes = cut(block, 1)
    scale = lax.bitcast_convert_type(exponent.astype(jnp.int32) << 23, jnp.float32) / 2
    return look_up(FP4_BY_CODE, fields(codes, 4, 16)), {"scales": scale}


def nvfp4(block: jax.Array) -> Unpacked:
    bits, codes = cut(block, 4)
    scales = lax.bitcast_convert_type(bits & 127, jnp.float8_e4m3fn).astype(jnp.float32)
    parts = {"scales": jnp.nan_to_num(scales), "super_scales": jnp.full_like(scales[..., :1], 0.5)}
    return look_up(FP4_BY_CODE, fields(codes, 4, 8)), parts


def fp8(block: jax.Array) -> Unpacked:
    return block.astype(jnp.int8), {"scales": jnp.ones((len(block), 1, 1), jnp.float32)}
