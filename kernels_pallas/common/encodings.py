"""How a quantized matrix's values are laid out in bytes.

Every encoding is held as int8, because XLA's CPU backend widens a whole int4 or fp8 array before it
slices one expert out of it.

- "fp8" holds the bits of float8_e4m3fn.
- Integers of 4 to 6 bits keep their low four bits two to a byte, as [..., out / 2, in]. In each
  band of 128 rows, the first 64 are the low nibbles and the last 64 the high nibbles. Pairing rows,
  not columns, lets every device unpack without moving data between lanes.
- A fifth or sixth bit goes in a second array, whose rows are paired likewise. Each band of 128
  columns is cut into 4 or 2 runs, and one nibble holds the extra bits of one column from each run,
  with the first run in the lowest bits.
- With a codebook, each "uint4" value is an index into 16 int8 levels.
"""

from collections.abc import Sequence
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

Encoding = Literal["float", "int8", "fp8", "int4", "uint4", "int5", "uint5", "int6"]
Codebook = tuple[int, ...]

ALIGNMENT = 128
"""Both sides of a matrix are stored padded to a multiple of this, so no kernel has an edge case.
A "band" is this many rows or columns."""

HALF_BAND = ALIGNMENT // 2
FP8_LARGEST = 448
FP4_LEVELS: Codebook = (-12, -8, -6, -4, -3, -2, -1, 0, 0, 1, 2, 3, 4, 6, 8, 12)
"""Twice the values of E2M1, the 4-bit float of MXFP4 and NVFP4."""

LEVELS: dict[Encoding, range] = {
    "int4": range(-8, 8),
    "uint4": range(16),
    "int5": range(-16, 16),
    "uint5": range(32),
    "int6": range(-32, 32),
    "int8": range(-128, 128),
}
"""What each integer encoding holds, from the narrowest up."""


def is_packed(encoding: Encoding) -> bool:
    return encoding in LEVELS and encoding != "int8"


def high_columns(encoding: Encoding) -> int:
    """How many bytes the fifth and sixth bits of a band's columns take in each stored row."""
    return ALIGNMENT * _extra_bits(encoding) // 4


def _extra_bits(encoding: Encoding) -> int:
    return len(LEVELS[encoding]).bit_length() - 5 if is_packed(encoding) else 0


def pack(
    levels: jax.Array, encoding: Encoding, codebook: Codebook = ()
) -> tuple[jax.Array, jax.Array | None]:
    """int8 [..., out, in] -> the stored values, and any high bits."""
    if not is_packed(encoding):
        return levels, None
    if codebook:  # which is in ascending order
        levels = (levels[..., None] > np.array(codebook[:-1], np.int8)).sum(-1, dtype=jnp.int8)
    if not (extra := _extra_bits(encoding)):
        return _pair_rows(levels), None
    runs = levels.reshape(*levels.shape[:-1], -1, 4 // extra, high_columns(encoding))
    shifts = np.arange(0, 4, extra, dtype=np.int8)[:, None]
    nibbles = ((runs >> 4 & (1 << extra) - 1) << shifts).sum(-2, dtype=jnp.int8)
    return _pair_rows(levels), _pair_rows(nibbles.reshape(*levels.shape[:-1], -1))


def _pair_rows(nibbles: jax.Array) -> jax.Array:
    *stack, _, columns = nibbles.shape
    bands = nibbles.reshape(*stack, -1, 2, HALF_BAND, columns)
    packed = (bands[..., 0, :, :] & 0xF) | (bands[..., 1, :, :] << 4)
    return packed.reshape(*stack, -1, columns)


def encode_fp8(values: jax.Array) -> jax.Array:
    """Clipped, because the format has no infinity and would give NaN."""
    rounded = values.clip(-FP8_LARGEST, FP8_LARGEST).astype(jnp.float8_e4m3fn)
    return lax.bitcast_convert_type(rounded, jnp.int8)


def decode_plane(
    values: jax.Array,
    plane: int,
    encoding: Encoding,
    high_bits: jax.Array | None = None,
    codebook: Codebook = (),
    dtype: DTypeLike = jnp.float32,
) -> jax.Array:
    """Stored values, widened. Packed values have two "planes": the low and the high nibbles.

    Values that have high bits must be one band, as in a kernel, or come from `in_blocks`.
    """
    if encoding == "fp8":
        values = lax.bitcast_convert_type(values, jnp.float8_e4m3fn)
    if not is_packed(encoding):
        return values.astype(dtype)
    high = None
    if high_bits is not None:
        high = _high_levels(high_bits.astype(jnp.int32), values.shape[-1], plane, encoding)
    levels = _levels(values.astype(jnp.int32), plane, high, encoding)
    return (_look_up(codebook, levels) if codebook else levels).astype(dtype)


def decode_columns(
    values: jax.Array, plane: int, encoding: Encoding, high_bits: jax.Array | None, run: int
) -> jax.Array:
    """Like `decode_plane`, for packed integers from one run of a band, and in int16 throughout."""
    high, extra = None, _extra_bits(encoding)
    if high_bits is not None:
        field = 4 * plane + extra * run, extra, LEVELS[encoding].start < 0
        high = _bit_field(high_bits.astype(jnp.int16), *field)
    return _levels(values.astype(jnp.int16), plane, high, encoding)


def _levels(words: jax.Array, plane: int, high: jax.Array | None, encoding: Encoding) -> jax.Array:
    levels = _bit_field(words, 4 * plane, 4, LEVELS[encoding].start < 0 and high is None)
    return levels if high is None else levels | high << 4


def _bit_field(words: jax.Array, first: int | np.ndarray, count: int, is_signed: bool) -> jax.Array:
    if is_signed:
        spare = 8 * words.dtype.itemsize - count
        return (words << (spare - first)) >> spare
    return (words >> first) & ((1 << count) - 1)


def _high_levels(high_bits: jax.Array, width: int, plane: int, encoding: Encoding) -> jax.Array:
    extra, is_signed = _extra_bits(encoding), LEVELS[encoding].start < 0
    firsts = range(4 * plane, 4 * plane + 4, extra)
    if width == ALIGNMENT:
        return jnp.concatenate([_bit_field(high_bits, at, extra, is_signed) for at in firsts], -1)
    return _bit_field(high_bits, np.array(firsts, np.int32)[:, None, None], extra, is_signed)


def in_blocks(
    values: jax.Array, high_bits: jax.Array | None, span: int
) -> tuple[jax.Array, jax.Array | None]:
    """Cut the columns into [*blocks, span], in such a way that the high bits broadcast.

    If they were spread over whole rows instead, a CPU would fetch them a byte at a time.
    """
    *rows, columns = values.shape
    if high_bits is None:
        return values.reshape(*rows, -1, span), None
    bands = columns // ALIGNMENT
    shape = *rows, bands, -1, high_bits.shape[-1] // bands // span, span
    return values.reshape(shape), high_bits.reshape(shape)


def _look_up(codebook: Codebook, indices: jax.Array) -> jax.Array:
    """Kernels cannot gather. Three selects find a word of four levels, and a shift finds one."""
    words = [np.int32(one) for one in np.array(codebook, np.int8).view("<i4")]
    is_odd = (indices & 4) != 0
    low, high = jnp.where(is_odd, words[1], words[0]), jnp.where(is_odd, words[3], words[2])
    return (jnp.where(indices < 8, low, high) << (24 - 8 * (indices & 3))) >> 24


def join_planes(planes: Sequence[jax.Array]) -> jax.Array:
    """Put the rows of each plane, or of something computed from each, back in order."""
    if len(planes) == 1:
        return planes[0]
    *stack, _, columns = planes[0].shape
    halves = [plane.reshape(*stack, -1, HALF_BAND, columns) for plane in planes]
    return jnp.concatenate(halves, axis=-2).reshape(*stack, -1, columns)


def decode(
    values: jax.Array,
    encoding: Encoding,
    high_bits: jax.Array | None = None,
    codebook: Codebook = (),
) -> jax.Array:
    """Stored values as float32 [..., out, in], before any scales."""
    planes = range(1 + is_packed(encoding))
    return join_planes([decode_plane(values, n, encoding, high_bits, codebook) for n in planes])
