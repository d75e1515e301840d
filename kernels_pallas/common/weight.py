"""The one weight type, quantized or not: its arrays, and the matrix that they stand for."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from callwright.kernels_pallas.common import encodings
from callwright.kernels_pallas.common.encodings import ALIGNMENT, HALF_BAND, Codebook, Encoding

_SCALE_PARTS = "scales", "zero_points", "minima", "super_scales", "super_minima"


class PartLayout(NamedTuple):
    """How one of a weight's arrays grows with the matrix."""

    per_row_band: int
    per_column_band: int | None  # None or 0 if an entry spans more than a band
    dtype: DTypeLike | None  # None for unquantized values
    is_transposed: bool = False

    def oriented(self, rows: Any, columns: Any) -> tuple[Any, Any]:
        return (columns, rows) if self.is_transposed else (rows, columns)

    def entries(self, rows: Any) -> Any:
        """Convert a count of the matrix's rows, in whole bands, to a count of this array's."""
        return rows // (ALIGNMENT // self.per_row_band)


@dataclasses.dataclass(frozen=True)
class WeightFormat:
    """How a matrix is stored. A `block_shape` side of None spans the matrix."""

    encoding: Encoding = "float"
    block_shape: tuple[int, int | None] = (1, None)
    has_zero_points: bool = False
    scale_dtype: str = "float32"
    has_minima: bool = False
    has_super_scales: bool = False
    codebook: Codebook = ()

    @property
    def rows_per_byte(self) -> int:
        return 2 if encodings.is_packed(self.encoding) else 1

    @property
    def layouts(self) -> dict[str, PartLayout]:
        """The arrays of such a weight, by their names in `Weight`."""
        if self.encoding == "float":
            return {"values": PartLayout(ALIGNMENT, ALIGNMENT, None)}
        (rows, span), stored_rows = self.block_shape, ALIGNMENT // self.rows_per_byte
        high_columns = encodings.high_columns(self.encoding)
        spans = span and ALIGNMENT // span
        per_block = PartLayout(ALIGNMENT // rows, spans, self.scale_dtype, True)
        per_band = PartLayout(ALIGNMENT // rows, 1, jnp.float32, True)
        layouts = {
            "values": (PartLayout(stored_rows, ALIGNMENT, jnp.int8), True),
            "high_bits": (PartLayout(stored_rows, high_columns, jnp.int8), high_columns > 0),
            "scales": (per_block, True),
            "zero_points": (per_block, self.has_zero_points),
            "minima": (per_block, self.has_minima),
            "super_scales": (per_band, self.has_super_scales),
            "super_minima": (per_band, self.has_super_scales and self.has_minima),
        }
        return {name: layout for name, (layout, is_held) in layouts.items() if is_held}

    def weight(self, parts: Mapping[str, Any]) -> "Weight":
        if self.encoding == "float":
            return Weight(parts["values"])
        block = (self.block_shape[0], self.block_shape[1] or parts["values"].shape[-1])
        return Weight(**parts, encoding=self.encoding, block_shape=block, codebook=self.codebook)

    def describe(self, shape: tuple[int, ...], dtype: DTypeLike) -> "Weight":
        """The abstract weight for an aligned [..., out, in]. `dtype` is for unquantized values."""
        *stack, rows, columns = shape

        def part(layout: PartLayout) -> jax.ShapeDtypeStruct:
            long_blocks = columns // (self.block_shape[1] or columns)
            width = columns // ALIGNMENT * (layout.per_column_band or 0) or long_blocks
            sides = layout.oriented(layout.entries(rows), width)
            return jax.ShapeDtypeStruct((*stack, *sides), layout.dtype or dtype)

        return self.weight({name: part(layout) for name, layout in self.layouts.items()})


class Factors(NamedTuple):
    """What turns the values of a block into weights. Kernels spread them as they need."""

    scale: jax.Array
    zero_point: jax.Array | None
    minimum: jax.Array | None

    @classmethod
    def of(cls, parts: Mapping[str, jax.Array]) -> "Factors":
        """From entries of `Weight.scale_parts` that broadcast against each other."""

        def widened(name: str) -> Any:
            if name not in parts:
                return None
            own, outer = parts[name].astype(jnp.float32), parts.get(f"super_{name}")
            return own if outer is None else own * outer

        return cls(widened("scales"), widened("zero_points"), widened("minima"))

    def map(self, function: Callable[[jax.Array], jax.Array]) -> "Factors":
        mapped: Factors = jax.tree.map(function, self)
        return mapped

    def apply(self, values: jax.Array, x_sums: jax.Array | None = None) -> jax.Array:
        """Dequantize values, or their dot products with blocks of inputs that have these sums."""

        def times_x(offset: jax.Array) -> jax.Array:
            return offset if x_sums is None else offset * x_sums

        if self.zero_point is not None:
            values -= times_x(self.zero_point)
        values *= self.scale
        return values if self.minimum is None else values - times_x(self.minimum)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Weight:
    """A stack of matrices [..., out, in]. An entry is (value - zero point) * scale - minimum.

    `values` and `high_bits` are laid out as the module `encodings` says. `block_shape` is the
    (out, in) extent that shares one scale, zero point and minimum. Those three are
    [..., in blocks, out blocks], with the long axis last, where a TPU does not pad it.

    K-quants and NVFP4 quantize their scales too. Then each scale and minimum is multiplied by a
    float32 `super_scales` or `super_minima` entry, of which there is one for each 128 inputs.
    """

    values: jax.Array
    scales: jax.Array | None = None
    zero_points: jax.Array | None = None
    encoding: Encoding = dataclasses.field(default="float", metadata={"static": True})
    block_shape: tuple[int, int] = dataclasses.field(default=(1, 1), metadata={"static": True})
    high_bits: jax.Array | None = None
    minima: jax.Array | None = None
    super_scales: jax.Array | None = None
    super_minima: jax.Array | None = None
    codebook: Codebook = dataclasses.field(default=(), metadata={"static": True})

    @property
    def format(self) -> WeightFormat:
        if self.scales is None:
            return WeightFormat()
        return WeightFormat(
            self.encoding,
            self.block_shape,
            self.zero_points is not None,
            self.scales.dtype.name,
            self.minima is not None,
            self.super_scales is not None,
            self.codebook,
        )

    @property
    def parts(self) -> dict[str, jax.Array]:
        return {name: getattr(self, name) for name in self.format.layouts}

    @property
    def scale_parts(self) -> dict[str, jax.Array]:
        return {name: part for name, part in self.parts.items() if name in _SCALE_PARTS}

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

    def planes(self, dtype: DTypeLike = jnp.float32, span: int | None = None) -> list[jax.Array]:
        """Each is [..., stored rows, *blocks, span]. By default the blocks are the scales'."""
        span = span or (self.in_features if self.scales is None else self.block_shape[1])
        values, high_bits = encodings.in_blocks(self.values, self.high_bits, span)
        how = self.encoding, high_bits, self.codebook, dtype
        return [encodings.decode_plane(values, n, *how) for n in range(self.rows_per_byte)]

    def factors(self) -> Factors:
        """Each is float32 [..., out blocks, in blocks]."""
        blocks = self.in_features // self.block_shape[1]
        parts = self.scale_parts.items()
        spread = {name: jnp.repeat(one, blocks // one.shape[-2], axis=-2) for name, one in parts}
        return Factors.of(spread).map(jnp.matrix_transpose)


def round_up(size: int, multiple: int = ALIGNMENT) -> int:
    return -(-size // multiple) * multiple


def pad_axis(array: jax.Array, axis: int, size: int) -> jax.Array:
    """Append zeros along one axis until it has this size."""
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, size - array.shape[axis])
    return jnp.pad(array, widths)


def check_span(weight: Weight) -> None:
    """Kernels take 128 inputs at a time, which must be whole scale blocks or part of one."""
    span = weight.block_shape[1]
    if weight.scales is not None and span % ALIGNMENT and span not in (16, 32, 64):
        raise ValueError(f"scale blocks must span 16, 32, 64 or 128n inputs, not {span}")


def dequantize(weight: Weight) -> jax.Array:
    """float32 [..., out, in]."""
    return encodings.join_planes(dequantize_planes(weight))


def dequantize_planes(weight: Weight, *, in_stages: bool = False) -> list[jax.Array]:
    """float32 [..., stored rows, in] for each plane.

    `in_stages` keeps XLA from fusing it all into one loop, which a CPU would not vectorize.
    """
    if weight.scales is None:
        return [weight.values.astype(jnp.float32)]
    block_rows, span = weight.block_shape
    factors = weight.factors().map(lambda one: jnp.repeat(one, block_rows, -2))
    planes = weight.planes()
    if in_stages:
        factors = lax.optimization_barrier(factors)
    if in_stages and (run := encodings.high_columns(weight.encoding)):
        planes = lax.optimization_barrier(weight.planes(jnp.int8, run))

    def scaled(index: int, plane: jax.Array) -> jax.Array:
        blocks = plane.reshape(*weight.values.shape[:-1], -1, span).astype(jnp.float32)

        def own(factor: jax.Array) -> jax.Array:
            halves = factor.reshape(-1, weight.rows_per_byte, HALF_BAND, factor.shape[-1])
            return halves[:, index].reshape(*blocks.shape[:-1], 1)

        return factors.map(own).apply(blocks).reshape(weight.values.shape)

    return list(itertools.starmap(scaled, enumerate(planes)))


def dequantize_rows(weight: Weight, rows: jax.Array) -> jax.Array:
    """An embedding lookup in a stack of one matrix: [rows] -> float32 [rows, in]."""
    band, offset = jnp.divmod(rows, ALIGNMENT)
    stored = band * HALF_BAND + offset % HALF_BAND if weight.rows_per_byte == 2 else rows
    # Asked for a single row of bytes, a TPU first copies the whole table to another layout.
    stored = pad_axis(stored, 0, round_up(len(rows), 8))
    parts: dict[str, Any] = {
        name: part[0][:, rows // weight.block_shape[0]]
        if name in _SCALE_PARTS
        else part[0, stored][: len(rows)]
        for name, part in weight.parts.items()
    }
    chosen = dataclasses.replace(weight, **parts)
    planes = chosen.planes()
    first, last = (
        plane.reshape(len(rows), -1, plane.shape[-1]) for plane in (planes[0], planes[-1])
    )
    levels = jnp.where(offset[:, None, None] < HALF_BAND, first, last)
    if weight.scales is not None:
        levels = chosen.factors().map(lambda one: one[..., None]).apply(levels)
    return levels.reshape(len(rows), -1)
