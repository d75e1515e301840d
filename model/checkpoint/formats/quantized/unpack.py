"""Unpacks a quantized matrix and repacks it as a `Weight`, on the device."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from callwright.kernels_pallas.common import encodings, weight
from callwright.kernels_pallas.common.encodings import ALIGNMENT, Encoding
from callwright.kernels_pallas.common.weight import Weight, WeightFormat
from callwright.model.checkpoint.formats.quantized.method import Packing

PER_WORD = 8


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class UnpackedMatrix:
    """A matrix with a byte for each value, unpadded. Its last blocks may be short."""

    levels: jax.Array  # int8 [out, in]
    scales: jax.Array  # [out blocks, in blocks]
    zero_points: jax.Array | None
    block: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    encoding: Encoding = dataclasses.field(metadata={"static": True})

    @jax.jit
    def dequantized(self) -> jax.Array:
        rows, columns = (np.arange(side) for side in self.levels.shape)
        matrix = encodings.decode(self.levels, "fp8" if self.encoding == "fp8" else "int8")
        if self.zero_points is not None:
            matrix -= self.at(self.zero_points, rows, columns).astype(matrix.dtype)
        return matrix * self.at(self.scales, rows, columns)

    def at(self, per_block: jax.Array, rows: np.ndarray, columns: np.ndarray) -> jax.Array:
        of_rows = per_block.at[rows // self.block[0]].get(mode="clip")
        return of_rows.at[:, columns // self.block[1]].get(mode="clip")


@functools.partial(jax.jit, static_argnums=(3, 4, 5, 6, 7))
def unpack(
    values: jax.Array,  # [out, in], packed or transposed as `layout` says
    scales: jax.Array,  # [out blocks, in blocks], transposed likewise
    zero_points: jax.Array | None,
    layout: Packing,
    sides: tuple[int, int],
    block: tuple[int, int],
    encoding: Encoding,
    transpose: bool,
) -> UnpackedMatrix:
    def oriented(part: jax.Array) -> jax.Array:
        part = part.reshape(*part.shape, *[1] * (2 - part.ndim))
        return part.T if layout.is_transposed else part

    def nibbles(words: jax.Array, axis: int) -> jax.Array:
        shifts = 4 * np.argsort(layout.order).astype(words.dtype)
        eights = (jnp.moveaxis(words, axis, -1)[..., None] >> shifts & 15).astype(jnp.int8) - 8
        return jnp.moveaxis(eights.reshape(len(eights), -1), -1, axis)

    values, scales, zero_points = jax.tree.map(oriented, (values, scales, zero_points))
    if layout.packed_along:
        values = nibbles(values, int(layout.packed_along == "in"))[: sides[0], : sides[1]]
        zero_points = None if zero_points is None else nibbles(zero_points, 0)[: len(scales)]
    parts = lax.bitcast_convert_type(values, jnp.int8), scales, zero_points
    if transpose:
        parts, block = jax.tree.map(jnp.transpose, parts), block[::-1]
    return UnpackedMatrix(*parts, block, encoding)


@functools.partial(jax.jit, static_argnums=(2, 3))
def repack_rows(matrix: UnpackedMatrix, start: int, count: int, stored: WeightFormat) -> Weight:
    levels = lax.dynamic_slice_in_dim(matrix.levels, start, count)
    levels = jnp.pad(levels, [(0, -side % ALIGNMENT) for side in levels.shape])
    rows = np.arange(0, weight.round_up(count), stored.block_shape[0])
    columns = np.arange(0, levels.shape[1], stored.block_shape[1] or levels.shape[1])

    def regridded(per_block: jax.Array) -> jax.Array:
        own = matrix.at(per_block, start + rows, columns).astype(stored.scale_dtype)
        return jnp.where(rows < count, own.T, 0)

    parts = {name: regridded(getattr(matrix, name)) for name in list(stored.layouts)[1:]}
    return stored.weight({"values": encodings.pack(levels, stored.encoding)[0], **parts})
