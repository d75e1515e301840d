"""Random inputs for the kernels, for the start-up check, the tests and the benchmarks."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from callwright.kernels_pallas.common.encodings import LEVELS
from callwright.kernels_pallas.common.weight import Weight
from callwright.kernels_pallas.gated_delta import DeltaInputs, StateLayout
from callwright.kernels_pallas.paged_attention import FP8_BITS, KVPages, TokenLayout, to_cache


def random_normal(shape: tuple[int, ...], dtype: DTypeLike, seed: int = 0) -> jax.Array:
    numbers = np.random.default_rng(seed).standard_normal(shape, np.float32)
    return jnp.asarray(numbers.astype(dtype))


def random_weight(like: Weight) -> Weight:
    """A weight with the shapes and format of another, which may be abstract."""
    generator, shape = np.random.default_rng(1), like.values.shape
    spread = np.float32(like.in_features**-0.5)
    if like.scales is None:
        values = generator.standard_normal(shape, np.float32) * spread
        return Weight(jnp.asarray(values.astype(like.values.dtype)))

    stored = generator.integers(-128, 128, shape, np.int8)
    if like.encoding == "fp8":
        stored[(stored & 0x7F) == 0x7F] = 0  # the two patterns of NaN
    levels = like.codebook or tuple(LEVELS.get(like.encoding, LEVELS["int8"]))
    typical_value = max(map(abs, levels)) / 2
    parts: dict[str, np.ndarray] = {"values": stored}
    for name, part in list(like.parts.items())[1:]:
        if part.dtype == jnp.int8:
            parts[name] = generator.integers(-128, 128, part.shape)
        elif name == "zero_points":
            parts[name] = generator.uniform(-3, 3, part.shape)
        else:
            parts[name] = generator.uniform(0.5, 1.5, part.shape)
    for name, size in (("scales", spread / typical_value), ("minima", spread)):
        outer = f"super_{name}" if f"super_{name}" in parts else name
        if outer in parts:
            parts[outer] *= size / (64 if like.parts[name].dtype == jnp.int8 else 1)
    arrays = {name: jnp.asarray(parts[name].astype(one.dtype)) for name, one in like.parts.items()}
    return like.format.weight(arrays)


def random_attention(
    chunks: Sequence[tuple[int, int]],
    *,
    heads: int,
    kv_heads: int,
    head_size: int,
    page_size: int,
    dtype: DTypeLike,
    padding: int = 0,
    has_fp8_cache: bool = False,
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

    cache_shape = (2, page_table.size, page_size, kv_heads * head_size)
    stored = FP8_BITS if has_fp8_cache else dtype
    cache = KVPages(*(to_cache(random_normal(cache_shape, dtype, n), stored) for n in (1, 2)))
    queries = random_normal((len(positions) + padding, heads, head_size), dtype)
    return queries, cache, jnp.int32(1), layout


def random_delta(
    lengths: Sequence[int],
    key_heads: int,
    heads: int,
    key_size: int,
    value_size: int,
    padding: int = 0,
) -> tuple[DeltaInputs, jax.Array, jax.Array, StateLayout]:
    """Inputs, states for two layers and a spare slot, a layer, and a layout that commits all."""
    generator, tokens = np.random.default_rng(0), sum(lengths) + padding
    queries, keys = (random_normal((tokens, key_heads, key_size), "float32", n) for n in (1, 2))
    inputs = DeltaInputs(
        queries / key_size**0.5,
        keys / jnp.linalg.norm(keys, axis=-1, keepdims=True),
        random_normal((tokens, heads, value_size), "float32", 3),
        jnp.asarray(-np.exp(generator.uniform(-8, 0, (tokens, heads))), jnp.float32),
        jnp.asarray(generator.random((tokens, heads), np.float32)),
    )
    states = random_normal((2, len(lengths) + 1, heads, value_size, key_size), "float32", 4)
    return inputs, states, jnp.int32(1), random_state_layout(lengths, padding)


def random_state_layout(lengths: Sequence[int], padding: int) -> StateLayout:
    """Shuffled slots with one left spare, and the state stored after each sequence's last token."""
    return StateLayout(
        jnp.asarray(np.repeat(np.arange(len(lengths) + 1), [*lengths, padding])),
        jnp.asarray(np.random.default_rng(0).permutation(len(lengths) + 1)[:-1]),
        jnp.array(lengths),
    )
