"""The grouped matmul in plain JAX.

`lax.ragged_dot` is not used because it does the work of every expert, chosen or not.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from callwright.kernels_pallas.common.encodings import ALIGNMENT, in_blocks, join_planes
from callwright.kernels_pallas.common.precision import cpu_multiplies_bfloat16, precision_for
from callwright.kernels_pallas.common.tile_loop import map_tiles
from callwright.kernels_pallas.common.weight import PartLayout, Weight, dequantize_planes
from callwright.kernels_pallas.grouped_matmul import activations, integer, k_quants

TILE_ROWS = {
    "cpu": (1, 2, 4, 8, 16, 32, 64),
    "gpu": (1, 8, 16, 32, 64, 128, 256),
    "tpu": (16, 32, 64, 128, 256),
}
"""The tile heights to choose from."""

# How many weights are dequantized at one time: about a CPU's cache, or enough to fill a GPU.
# A TPU dequantizes inside the product, and needs no limit.
_WEIGHTS_AT_ONCE = {"cpu": 1 << 20, "gpu": 1 << 25, "tpu": 1 << 40}
_FEW_ROWS = 8  # a CPU multiplies so many one by one sooner than it dequantizes their matrix
_FEW_ROWS_OF_BLOCKS = 4
_LEAST_BFLOAT16_ROWS = 32


def grouped_matmul(
    x: jax.Array,
    weight: Weight,
    groups: jax.Array,
    count: jax.Array,
    out_dtype: DTypeLike,
    *,
    platform: str,
    quantize_x: bool = False,
) -> jax.Array:
    """A GPU gets many tiles at once. A TPU must not: there, a gather copies the whole stack."""
    if quantize_x and activations.suits(weight, x.dtype, has_fp8=platform != "tpu"):
        x = activations.rounded(x, weight.encoding)
    is_batched, height = platform == "gpu", x.shape[1]
    if platform == "cpu" and height in integer.TILE_ROWS and integer.suits(weight, x.dtype):
        assert weight.scales is not None
        multiply = functools.partial(integer.multiply, weight)
        levels, steps = integer.to_levels(x)
        sums = _in_slices(multiply, levels, groups, count, min(height, integer.ROWS_AT_ONCE))
        return (sums * steps * weight.scales[groups]).astype(out_dtype)
    has_blocks = platform == "cpu" and integer.suits_blocks(weight, x.dtype)
    if has_blocks and k_quants.suits(weight) and height <= _FEW_ROWS:
        multiply = functools.partial(k_quants.multiply, weight)
        rows = math.gcd(height, k_quants.ROWS_AT_ONCE)
        return _in_slices(multiply, x, groups, count, rows).astype(out_dtype)
    if not is_batched and height <= (_FEW_ROWS_OF_BLOCKS if has_blocks else _FEW_ROWS):
        vectors = integer.multiply_blocks if has_blocks else _multiply_vectors
        multiply = functools.partial(vectors, weight)
        return _in_slices(multiply, x, groups, count, 1).astype(out_dtype)
    if height == 1:
        multiply = functools.partial(_multiply_vectors, weight)
        at_once = len(x)
    else:
        multiply = functools.partial(_multiply_tiles, weight, platform)
        limit = _WEIGHTS_AT_ONCE[platform]
        at_once = max(1, limit // (weight.out_features * weight.in_features)) if is_batched else 1
    return map_tiles(multiply, (x, groups), count, at_once).astype(out_dtype)


def _in_slices(
    multiply: Callable[..., jax.Array], x: jax.Array, groups: jax.Array, count: jax.Array, rows: int
) -> jax.Array:
    """Cut each tile into slices of so many rows. All but the first find its matrix in cache."""
    slices = x.shape[1] // rows
    operands = x.reshape(-1, rows, x.shape[2]), jnp.repeat(groups, slices)
    return map_tiles(multiply, operands, count * slices, 8).reshape(*x.shape[:2], -1)


def _multiply_vectors(weight: Weight, x: jax.Array, groups: jax.Array) -> jax.Array:
    """Tiles of one row. As a product and a sum, XLA fuses it all and reads the weights in place."""
    chosen = weight.map(lambda part: part.at[groups].get(mode="promise_in_bounds"))
    block_rows, span = weight.block_shape
    if chosen.scales is None:
        span = weight.in_features
    x_blocks = x.astype(jnp.float32).reshape(len(x), 1, -1, span)
    if weight.encoding == "fp8":
        planes, inputs = [_fp8_over_256(in_blocks(chosen.values, None, span)[0])], x_blocks * 256
    else:
        planes, inputs = chosen.planes(), x_blocks
    by_plane = ((one * inputs.reshape(len(x), 1, *one.shape[2:])).sum(-1) for one in planes)
    sums = join_planes([one.reshape(*one.shape[:2], -1) for one in by_plane])
    if chosen.scales is not None:
        factors = chosen.factors().map(lambda one: jnp.repeat(one, block_rows, axis=1))
        sums = factors.apply(sums, x_blocks.sum(-1))
    return sums.sum(-1)[:, None]


def _fp8_over_256(bits: jax.Array) -> jax.Array:
    """Moved into a float16, the bits decode in one instruction. A cast from fp8 is emulated."""
    moved = (bits.astype(jnp.int16) << 7) & jnp.int16(~0x4000)
    return lax.bitcast_convert_type(moved, jnp.float16).astype(jnp.float32)


def _multiply_tiles(weight: Weight, platform: str, x: jax.Array, groups: jax.Array) -> jax.Array:
    """Dequantize and multiply a band of outputs at a time; an output head is too big to widen."""
    outputs, limit = weight.out_features, _WEIGHTS_AT_ONCE[platform]
    dtype = _product_dtype_on_cpu(weight, x) if platform == "cpu" else x.dtype
    in_stages = platform == "cpu" and weight.block_shape[1] < weight.in_features
    band = min(outputs, max(1, limit // weight.in_features // ALIGNMENT) * ALIGNMENT)

    def multiply(matrices: jax.Array) -> jax.Array:
        return jnp.einsum(
            "tok,trk->tor",
            matrices.astype(dtype),
            x.astype(dtype),
            precision=precision_for(dtype),
            preferred_element_type=jnp.float32,
        )

    def add_band(index: jax.Array | int, result: jax.Array) -> jax.Array:
        start = jnp.minimum(index * band, outputs - band)
        if len(groups) == 1:
            own = _band(weight, groups[0], start, band).map(lambda part: part[None])
        else:
            own = jax.vmap(lambda group: _band(weight, group, start, band))(groups)
        product = join_planes(list(map(multiply, dequantize_planes(own, in_stages=in_stages))))
        return lax.dynamic_update_slice_in_dim(result, product, start, 1)

    result = jnp.zeros((len(x), outputs, x.shape[1]), jnp.float32)
    if band == outputs:
        return add_band(0, result).mT
    return jnp.asarray(lax.fori_loop(0, -(-outputs // band), add_band, result)).mT


def _product_dtype_on_cpu(weight: Weight, x: jax.Array) -> DTypeLike:
    """bfloat16 instructions are twice as quick on high tiles, and slower on low ones."""
    loses_little = weight.encoding == "float" or integer.suits_blocks(weight, x.dtype)
    is_quicker = x.shape[1] >= _LEAST_BFLOAT16_ROWS and cpu_multiplies_bfloat16()
    return x.dtype if loses_little and is_quicker else jnp.float32


def _band(weight: Weight, group: jax.Array, start: jax.Array, rows: int) -> Weight:
    def cut(part: jax.Array, layout: PartLayout) -> jax.Array:
        starts: list[jax.Array | int] = [group, 0, 0]
        sizes, axis = [1, *part.shape[1:]], 2 if layout.is_transposed else 1
        starts[axis], sizes[axis] = layout.entries(start), layout.entries(rows)
        return lax.dynamic_slice(part, starts, sizes)[0]

    stored = weight.format
    return stored.weight(
        {name: cut(weight.parts[name], one) for name, one in stored.layouts.items()}
    )
