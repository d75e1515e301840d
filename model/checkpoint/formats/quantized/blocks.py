"""Moves a published matrix into our layout, on the device."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from callwright.kernels_pallas.common.weight import (
    ALIGNMENT,
    Encoding,
    Weight,
    WeightFormat,
    decode,
    pack_int4,
    round_up,
)
from callwright.model.checkpoint.formats.quantized.method import Layout

PER_WORD = 8


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Blocks:
    """A matrix with a byte for each value, unpadded. Its last blocks may be short."""

    levels: jax.Array  # int8 [out, in]
    scales: jax.Array  # [out blocks, in blocks]
    zero_points: jax.Array | None
    block: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    encoding: Encoding = dataclasses.field(metadata={"static": True})

    def rows(self, start: int, stop: int, stored: WeightFormat) -> Weight:
        weight: Weight = _rows(self, start, stop - start, stored)
        return weight

    @jax.jit
    def dequantized(self) -> jax.Array:
        rows, columns = (np.arange(side) for side in self.levels.shape)
        matrix = decode(self.levels, "fp8" if self.encoding == "fp8" else "int8")
        if self.zero_points is not None:
            matrix -= self.at(self.zero_points, rows, columns).astype(matrix.dtype)
        return matrix * self.at(self.scales, rows, columns)

    def at(
        self, per_block: jax.Array, rows: jax.Array | np.ndarray, columns: np.ndarray
    ) -> jax.Array:
        of_rows = per_block.at[rows // self.block[0]].get(mode="clip")
        return of_rows.at[:, columns // self.block[1]].get(mode="clip")


@functools.partial(jax.jit, static_argnums=(3, 4, 5, 6, 7))
def unpack(
    values: jax.Array,
    scales: jax.Array,
    zero_points: jax.Array | None,
    layout: Layout,
    sides: tuple[int, int],
    block: tuple[int, int],
    encoding: Encoding,
    transpose: bool,
) -> Blocks:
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
    return Blocks(*parts, block, encoding)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _rows(blocks: Blocks, start: jax.Array, count: int, stored: WeightFormat) -> Weight:
    levels = lax.dynamic_slice_in_dim(blocks.levels, start, count)
    levels = jnp.pad(levels, [(0, -side % ALIGNMENT) for side in levels.shape])
    rows = np.arange(0, round_up(count), stored.block_shape[0])
    columns = np.arange(0, levels.shape[1], stored.block_shape[1] or levels.shape[1])

    def regridded(per_block: jax.Array) -> jax.Array:
        own = blocks.at(per_block, start + rows, columns).astype(stored.scale_dtype)
        return jnp.where(rows < count, own.T, 0)

    values = pack_int4(levels) if stored.encoding == "int4" else levels
    return stored.weight(values, *jax.tree.map(regridded, (blocks.scales, blocks.zero_points)))
