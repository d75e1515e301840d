"""Random inputs for the kernels, for the start-up check, the tests and the benchmarks."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from callwright.kernels_pallas.paged_attention import KVPages, TokenLayout
from callwright.kernels_pallas.weight import Weight


def random_weight(like: Weight, seed: int = 0) -> Weight:
    """A weight with the shapes and format of another, which may be abstract."""
    values_key, scales_key, zero_points_key = jax.random.split(jax.random.key(seed), 3)
    shape, spread = like.values.shape, like.in_features**-0.5
    if like.encoding == "float":
        return Weight((jax.random.normal(values_key, shape) * spread).astype(like.values.dtype))
    if like.encoding == "fp8":
        values = (jax.random.normal(values_key, shape) * 64).clip(-448, 448)
        values = values.astype(jnp.float8_e4m3fn)
    else:
        values = jax.random.bits(values_key, shape, jnp.uint8)
    assert like.scales is not None
    typical_value = 4 if like.encoding == "int4" else 64
    scales = jax.random.uniform(scales_key, like.scales.shape, minval=0.5, maxval=1.5)
    zero_points = jax.random.uniform(zero_points_key, like.scales.shape, minval=-3, maxval=3)
    return Weight(
        lax.bitcast_convert_type(values, jnp.int8),
        scales * spread / typical_value,
        None if like.zero_points is None else zero_points,
        like.encoding,
        like.block_shape,
    )


def random_attention(
    chunks: Sequence[tuple[int, int]],
    *,
    heads: int,
    kv_heads: int,
    head_size: int,
    page_size: int,
    dtype: DTypeLike,
    padding: int = 0,
) -> tuple[jax.Array, KVPages, jax.Array, TokenLayout]:
    """Queries, a two-layer cache, a layer and a layout, with each sequence's pages scattered.

    A chunk is the (start, end) of the positions that one sequence computes.
    """
    generator = np.random.default_rng(0)
    sequence_pages = -(-max(end for _, end in chunks) // page_size)
    page_table = generator.permutation(len(chunks) * sequence_pages).reshape(len(chunks), -1)
    sequences = [row for row, (start, end) in enumerate(chunks) for _ in range(start, end)]
    positions = [position for start, end in chunks for position in range(start, end)]
    layout = TokenLayout(
        jnp.array(sequences + [len(chunks)] * padding),
        jnp.array(positions + [0] * padding),
        jnp.asarray(page_table, jnp.int32),
    )

    def normal(*shape: int) -> jax.Array:
        return jnp.asarray(generator.standard_normal(shape, np.float32), dtype)

    cache_shape = (2, page_table.size, page_size, kv_heads * head_size)
    cache = KVPages(normal(*cache_shape), normal(*cache_shape))
    return normal(len(positions) + padding, heads, head_size), cache, jnp.int32(1), layout
