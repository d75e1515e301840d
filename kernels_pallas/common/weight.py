"""The one weight type, quantized or not, and what its bytes mean."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

Encoding = Literal["float", "int8", "int4", "fp8"]

ALIGNMENT = 128
"""Both sides of a matrix are stored padded to a multiple of this, so no kernel has an edge case.
A "band" is this many rows or columns."""

HALF_BAND = ALIGNMENT // 2
FP8_LARGEST = 448


@dataclasses.dataclass(frozen=True)
class WeightFormat:
    """How a matrix is stored. A `block_shape` side of None spans the matrix."""

    encoding: Encoding = "float"
    block_shape: tuple[int, int | None] = (1, None)
    has_zero_points: bool = False
    scale_dtype: str = "float32"

    @property
    def rows_per_byte(self) -> int:
        return 2 if self.encoding == "int4" else 1

    def weight(
        self,
        values: jax.Array,
        scales: jax.Array | None = None,
        zero_points: jax.Array | None = None,
    ) -> "Weight":
        if self.encoding == "float":
            return Weight(values)
        block = (self.block_shape[0], self.block_shape[1] or values.shape[-1])
        return Weight(values, scales, zero_points, self.encoding, block)

    def describe(self, shape: tuple[int, ...], dtype: DTypeLike) -> "Weight":
        """The abstract weight for an aligned [..., out, in]. `dtype` is for unquantized values."""
        *stack, rows, columns = shape
        stored = (*stack, rows // self.rows_per_byte, columns)
        values: Any = jax.ShapeDtypeStruct(stored, dtype if self.encoding == "float" else jnp.int8)
        blocks = (*stack, columns // (self.block_shape[1] or columns), rows // self.block_shape[0])
        scales: Any = jax.ShapeDtypeStruct(blocks, self.scale_dtype)
        return self.weight(values, scales, scales if self.has_zero_points else None)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Weight:
    """A stack of matrices [..., out, in], each entry meaning (value - zero point) * scale.

    Quantized values are held as int8 whatever their encoding, because XLA's CPU backend widens a
    whole int4 or fp8 array before it slices one expert out of it:

    - "fp8" holds the bits of float8_e4m3fn.
    - "int4" holds two signed values a byte, so `values` is [..., out / 2, in]. In each band of 128
      rows, the first 64 are the low halves and the last 64 the high halves. Pairing rows, not
      columns, lets every device unpack without moving data between lanes.

    `block_shape` is the (out, in) extent that shares one scale and zero point. Those two are
    [..., in blocks, out blocks], in float32 or bfloat16. The long axis is last, where a TPU does
    not pad it.
    """

    values: jax.Array
    scales: jax.Array | None = None
    zero_points: jax.Array | None = None
    encoding: Encoding = dataclasses.field(default="float", metadata={"static": True})
    block_shape: tuple[int, int] = dataclasses.field(default=(1, 1), metadata={"static": True})

    @property
    def format(self) -> WeightFormat:
        if self.scales is None:
            return WeightFormat()
        has_zero_points = self.zero_points is not None
        return WeightFormat(
            self.encoding, self.block_shape, has_zero_points, self.scales.dtype.name
        )

    @property
    def rows_per_byte(self) -> int:
        return self.format.rows_per_byte

    @property
    def out_features(self) -> int:
        return self.values.shape[-2] * self.rows_per_byte

    @property
    def in_features(self) -> int:
        return self.values.shape[-1]

    def map(self, function: Callable[[jax.Array], jax.Array]) -> "Weight":
        mapped: Weight = jax.tree.map(function, self)
        return mapped

    def flatten_stack(self) -> "Weight":
        """The same matrices along one leading axis."""
        return self.map(lambda part: part.reshape(-1, *part.shape[-2:]))


def round_up(size: int, multiple: int = ALIGNMENT) -> int:
    return -(-size // multiple) * multiple


def pad_axis(array: jax.Array, axis: int, size: int) -> jax.Array:
    """Append zeros along one axis until it has this size."""
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, size - array.shape[axis])
    return jnp.pad(array, widths)


def pack_int4(values: jax.Array) -> jax.Array:
    """int8 [..., out, in] within -8..7 -> [..., out / 2, in]."""
    *stack, _, columns = values.shape
    bands = values.reshape(*stack, -1, 2, HALF_BAND, columns)
    packed = (bands[..., 0, :, :] & 0xF) | (bands[..., 1, :, :] << 4)
    return packed.reshape(*stack, -1, columns)


def encode_fp8(values: jax.Array) -> jax.Array:
    """Clipped, because the format has no infinity and would give NaN."""
    rounded = values.clip(-FP8_LARGEST, FP8_LARGEST).astype(jnp.float8_e4m3fn)
    return lax.bitcast_convert_type(rounded, jnp.int8)


def decode_planes(values: jax.Array, encoding: Encoding) -> tuple[jax.Array, ...]:
    """Stored values as float32 "planes": int4's low and high nibbles, or else a single array."""
    if encoding == "int4":
        wide = values.astype(jnp.int32)
        return ((wide << 28) >> 28).astype(jnp.float32), (wide >> 4).astype(jnp.float32)
    if encoding == "fp8":
        values = lax.bitcast_convert_type(values, jnp.float8_e4m3fn)
    return (values.astype(jnp.float32),)


def join_planes(planes: Sequence[jax.Array]) -> jax.Array:
    """Put the rows of `decode_planes`, or of something computed from each, back in order."""
    if len(planes) == 1:
        return planes[0]
    *stack, _, columns = planes[0].shape
    halves = [plane.reshape(*stack, -1, HALF_BAND, columns) for plane in planes]
    return jnp.concatenate(halves, axis=-2).reshape(*stack, -1, columns)


def decode(values: jax.Array, encoding: Encoding) -> jax.Array:
    """Stored values as float32 [..., out, in], before zero points and scales."""
    return join_planes(decode_planes(values, encoding))


def dequantize(weight: Weight) -> jax.Array:
    """float32 [..., out, in]."""
    matrix = decode(weight.values, weight.encoding)
    if weight.scales is None:
        return matrix
    *stack, rows, columns = matrix.shape
    block_rows, block_columns = weight.block_shape
    blocks = matrix.reshape(*stack, rows // block_rows, block_rows, -1, block_columns)
    if weight.zero_points is not None:
        blocks -= weight.zero_points.mT[..., None, :, None]
    return (blocks * weight.scales.mT[..., None, :, None]).reshape(*stack, rows, columns)


def dequantize_rows(weight: Weight, rows: jax.Array) -> jax.Array:
    """An embedding lookup in a stack of one matrix: [rows] -> float32 [rows, in]."""
    band, offset = jnp.divmod(rows, ALIGNMENT)
    stored = band * HALF_BAND + offset % HALF_BAND if weight.encoding == "int4" else rows
    # Asked for a single row of bytes, a TPU first copies the whole table to another layout.
    values = weight.values[0, pad_axis(stored, 0, round_up(len(rows), 8))][: len(rows)]
    planes = decode_planes(values, weight.encoding)
    levels = jnp.where(offset[:, None] < HALF_BAND, planes[0], planes[-1])
    block_rows, span = weight.block_shape
    scales, zero_points = jax.tree.map(
        lambda part: part[0][:, rows // block_rows], (weight.scales, weight.zero_points)
    )
    return dequantize(Weight(levels, scales, zero_points, "float", (1, span)))
