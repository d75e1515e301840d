"""A quantized matrix between a checkpoint's layout and the model's. No step here rounds."""

import dataclasses
import functools
import math
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from callwright.kernels_pallas.common import encodings
from callwright.kernels_pallas.common.encodings import ALIGNMENT, LEVELS
from callwright.kernels_pallas.common.weight import Factors, Weight, WeightFormat, round_up

_Indices = jax.Array | np.ndarray
_PLAIN_SCALES = "float32", False


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PerBlock:
    """One number for each block of a matrix. The last blocks may be short."""

    entries: jax.Array  # [out blocks, in blocks]
    block: tuple[int, int] = dataclasses.field(metadata={"static": True})

    def at(self, rows: _Indices, columns: _Indices) -> jax.Array:
        of_rows = self.entries.at[rows // self.block[0]].get(mode="clip")
        return of_rows.at[:, columns // self.block[1]].get(mode="clip")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class UnpackedMatrix:
    """A byte for each value, with no padding."""

    levels: jax.Array  # int8 [out, in]
    scale_parts: dict[str, PerBlock]  # named as in `Weight`
    is_fp8: bool = dataclasses.field(default=False, metadata={"static": True})

    @jax.jit
    def dequantized(self, groups: jax.Array | None = None) -> jax.Array:
        """`groups` names each column's block, where a block's columns are not neighbours."""
        rows, columns = (np.arange(side) for side in self.levels.shape)
        own = columns if groups is None else groups * self.scale_parts["scales"].block[1]
        factors = Factors.of({name: one.at(rows, own) for name, one in self.scale_parts.items()})
        return factors.apply(encodings.decode(self.levels, "fp8" if self.is_fp8 else "int8"))

    @jax.jit
    def with_rows(self, rows: jax.Array) -> "UnpackedMatrix":
        parts = {
            name: PerBlock(one.entries[rows // one.block[0]], (1, one.block[1]))
            for name, one in self.scale_parts.items()
        }
        return UnpackedMatrix(self.levels[rows], parts, self.is_fp8)

    @jax.jit
    def with_columns(self, columns: jax.Array) -> "UnpackedMatrix":
        """The columns must move in whole bands."""

        def moved(one: PerBlock) -> PerBlock:
            span = math.gcd(one.block[1], ALIGNMENT)
            return PerBlock(one.entries[:, columns[::span] // one.block[1]], (one.block[0], span))

        parts = {name: moved(one) for name, one in self.scale_parts.items()}
        return UnpackedMatrix(self.levels[:, columns], parts, self.is_fp8)


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def repack_rows(
    matrix: UnpackedMatrix, start: int, count: int, stored: WeightFormat, dtype: DTypeLike
) -> Weight:
    """`stored` is the matrix's own format, or a `common_format` that it took part in."""

    def padded(whole: jax.Array) -> jax.Array:
        own = lax.dynamic_slice_in_dim(whole, start, count)
        return jnp.pad(own, [(0, -side % ALIGNMENT) for side in own.shape])

    if stored.encoding == "float":
        return Weight(padded(matrix.dequantized()).astype(dtype))
    levels = padded(matrix.levels)
    rows = np.arange(0, round_up(count), stored.block_shape[0])

    def regridded(name: str, one: PerBlock) -> jax.Array:
        is_per_band = stored.has_super_scales and name.startswith("super_")
        span = ALIGNMENT if is_per_band else stored.block_shape[1] or levels.shape[1]
        own = one.at(start + rows, np.arange(0, levels.shape[1], span))
        return jnp.where(rows < count, own.T.astype(jnp.float32), 0)

    parts: dict[str, jax.Array | None]
    parts = dict(own := {name: regridded(name, one) for name, one in matrix.scale_parts.items()})
    if not stored.has_super_scales:
        parts["scales"], parts["zero_points"], parts["minima"] = Factors.of(own)
    parts["values"], parts["high_bits"] = encodings.pack(levels, stored.encoding, stored.codebook)

    def part(name: str, like: jax.Array) -> jax.Array:
        found = parts.get(name)
        return jnp.zeros_like(like) if found is None else found.astype(like.dtype)

    wanted = stored.describe(levels.shape, dtype).parts
    return stored.weight({name: part(name, like) for name, like in wanted.items()})


def common_format(formats: Iterable[WeightFormat]) -> WeightFormat:
    """The narrowest format that holds each of these exactly, for matrices that share an array."""
    first, *others = kinds = list(dict.fromkeys(formats))
    if not others:
        return first
    encoding, codebook = first.encoding, first.codebook
    if any((one.encoding, one.codebook) != (encoding, codebook) for one in others):
        if any(one.encoding not in LEVELS for one in kinds):
            return WeightFormat()
        levels = {level for one in kinds for level in one.codebook or LEVELS[one.encoding]}
        encoding = next(name for name, held in LEVELS.items() if levels.issubset(held))
        codebook = ()
    scale_kinds = {(one.scale_dtype, one.has_super_scales) for one in kinds}
    scale_dtype, has_super_scales = scale_kinds.pop() if len(scale_kinds) == 1 else _PLAIN_SCALES
    rows, spans = zip(*(one.block_shape for one in kinds), strict=True)
    return WeightFormat(
        encoding,
        (min(rows), min(filter(None, spans), default=None)),
        any(one.has_zero_points for one in kinds),
        scale_dtype,
        any(one.has_minima for one in kinds),
        has_super_scales,
        codebook,
    )
