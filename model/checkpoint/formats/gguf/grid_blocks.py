"""GGML's IQ1, IQ2 and IQ3 types, where one index picks 4 or 8 levels from a fixed grid.

No grid has more than 16 signed levels, so a codebook of 4 bits holds each of them exactly.
"""

import jax
import jax.numpy as jnp
import numpy as np

from callwright.kernels_pallas.common.encodings import Codebook
from callwright.model.checkpoint.formats.gguf.bits import (
    Unpacked,
    cut,
    fields,
    half,
    look_up,
    words,
)


def _signed(*magnitudes: int) -> Codebook:
    levels = sorted([*magnitudes, *(-one for one in magnitudes)])
    return (*levels, *levels[-1:] * (16 - len(levels)))


IQ1_LEVELS = _signed(1, 7, 9)  # in eighths
IQ2_LEVELS = _signed(8, 25, 43)
IQ3_XXS_LEVELS = _signed(4, 12, 20, 28, 36, 44, 52, 62)
IQ3_S_LEVELS = _signed(*range(1, 16, 2))


def iq1_s(block: jax.Array) -> Unpacked:
    outer, low, rest = cut(block, 2, 32)
    rest = words(rest, jnp.uint16)
    levels = _shifted_ternary(low + 256 * fields(rest, 3, count=4), jnp.repeat(rest >> 15, 4, -1))
    return levels, _odd_scales(rest >> 12 & 7, half(outer) / 8)


def iq1_m(block: jax.Array) -> Unpacked:
    low, high, scales = cut(block, 32, 16)
    high, scales = fields(high, 4), words(scales, jnp.uint16)
    shifts = np.arange(0, 16, 4, dtype=np.uint16)
    outer = (scales >> 12 << shifts).sum(-1, keepdims=True, dtype=jnp.uint16).view(jnp.float16)
    levels = _shifted_ternary(low + 256 * (high & 7), high >> 3)
    return levels, _odd_scales(fields(scales, 3, count=4), outer.astype(jnp.float32) / 8)


def iq2_xxs(block: jax.Array) -> Unpacked:
    outer, rest = cut(block, 2)
    indices, rest = cut(rest.reshape(*rest.shape[:-1], 8, 8), 4)
    rest = words(rest, jnp.uint32)[..., 0]
    levels = _from_grid("IQ2_XXS", indices.reshape(*indices.shape[:-2], -1))
    signs = _with_parity(fields(rest, 7, count=4))
    return _with_signs(levels, signs), _odd_scales(rest >> 28, half(outer) / 8)


def iq2_xs(block: jax.Array) -> Unpacked:
    outer, codes, scales = cut(block, 2, 64)
    codes = words(codes, jnp.uint16)
    levels = _with_signs(_from_grid("IQ2_XS", codes & 511), _with_parity(codes >> 9))
    return levels, _odd_scales(fields(scales, 4), half(outer) / 8)


def iq2_s(block: jax.Array) -> Unpacked:
    outer, low, signs, high, scales = cut(block, 2, 32, 32, 8)
    levels = _with_signs(_from_grid("IQ2_S", low + 256 * fields(high, 2)), signs)
    return levels, _odd_scales(fields(scales, 4), half(outer) / 8)


def iq3_xxs(block: jax.Array) -> Unpacked:
    outer, indices, rest = cut(block, 2, 64)
    rest = words(rest, jnp.uint32)
    levels = _with_signs(_from_grid("IQ3_XXS", indices), _with_parity(fields(rest, 7, count=4)))
    return levels, _odd_scales(rest >> 28, half(outer) / 4)


def iq3_s(block: jax.Array) -> Unpacked:
    outer, low, high, signs, scales = cut(block, 2, 64, 8, 32)
    levels = _with_signs(_from_grid("IQ3_S", low + 256 * fields(high, 1)), signs)
    return levels, _odd_scales(fields(scales, 4), half(outer))


def _from_grid(type_name: str, indices: jax.Array) -> jax.Array:
    from gguf import quants  # a machine that serves other formats need not have it

    kind = getattr(quants, type_name)
    kind.init_grid()
    return look_up(kind.grid.reshape(kind.grid_shape), indices)


def _shifted_ternary(indices: jax.Array, is_lowered: jax.Array) -> jax.Array:
    """-1, 0 or 1, with an eighth added to or taken from each 8 of them."""
    return 8 * _from_grid("IQ1_S", indices) + jnp.repeat(jnp.where(is_lowered, -1, 1), 8, -1)


def _with_parity(signs: jax.Array) -> jax.Array:
    """Seven sign bits imply the eighth, since an even number of them is negative."""
    own = signs.astype(jnp.uint8)
    return own | jnp.bitwise_count(own) << 7


def _with_signs(magnitudes: jax.Array, signs: jax.Array) -> jax.Array:
    return jnp.where(fields(signs, 1), -magnitudes, magnitudes)


def _odd_scales(codes: jax.Array, outer: jax.Array) -> dict[str, jax.Array]:
    return {"scales": 2 * codes + 1, "super_scales": outer}
