"""Unpacks the tensors of a quantized matrix, on the device."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from callwright.model.checkpoint.formats.quantized.method import Packing, Scheme
from callwright.model.checkpoint.formats.unpacked import PerBlock, UnpackedMatrix

FP4_BY_CODE = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12], np.int8)
"""Twice the value of each E2M1 code."""


@functools.partial(jax.jit, static_argnums=(4, 5, 6, 7))
def unpack(
    values: jax.Array,  # [out, in], packed or transposed as `layout` says
    scales: jax.Array,  # [out blocks, in blocks], transposed likewise
    zero_points: jax.Array | None,
    global_scale: jax.Array | None,
    layout: Packing,
    sides: tuple[int, int],
    scheme: Scheme,
    transpose: bool,
) -> UnpackedMatrix:
    def oriented(part: jax.Array) -> jax.Array:
        part = part.reshape(*part.shape, *[1] * (2 - part.ndim))
        return part.T if layout.is_transposed else part

    def fields(words: jax.Array, axis: int) -> jax.Array:
        count = 8 * words.dtype.itemsize // scheme.bits
        shifts = scheme.bits * np.argsort(layout.order or range(count)).astype(words.dtype)
        codes = jnp.moveaxis(words, axis, -1)[..., None] >> shifts & (1 << scheme.bits) - 1
        levels = jnp.asarray(FP4_BY_CODE)[codes] if scheme.is_fp4 else codes - scheme.middle
        return jnp.moveaxis(levels.astype(jnp.int8).reshape(len(levels), -1), -1, axis)

    values, scales, zero_points = jax.tree.map(oriented, (values, scales, zero_points))
    if layout.packed_along:
        values = fields(values, int(layout.packed_along == "in"))[: sides[0], : sides[1]]
        zero_points = None if zero_points is None else fields(zero_points, 0)[: len(scales)]
    rows, span = (side or size for side, size in zip(scheme.block, sides, strict=True))
    levels = lax.bitcast_convert_type(values, jnp.int8)
    parts = {"scales": PerBlock(scales.astype(jnp.float32), (rows, span))}
    if zero_points is not None:
        parts["zero_points"] = PerBlock(zero_points, (rows, span))
    if global_scale is not None:
        factor = global_scale.astype(jnp.float32).reshape(-1, 1)
        factor = 1 / factor if layout.divides_by_global_scale else factor
        parts["super_scales"] = PerBlock(factor / 2, (sides[0] // len(factor), sides[1]))
    if transpose:
        levels = levels.T
        parts = {name: PerBlock(one.entries.T, one.block[::-1]) for name, one in parts.items()}
    return UnpackedMatrix(levels, parts, scheme.encoding == "fp8")
