"""The part of the chunked form that needs no state (the WY representation), in plain JAX."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from callwright.kernels_pallas.gated_delta import DeltaInputs
from callwright.kernels_pallas.gated_delta.schedule import CHUNK, Chunked, Segments, with_all_heads

_Pair = tuple[jax.Array, jax.Array]

matmul = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)


class PreparedChunks(NamedTuple):
    """[chunks, heads, ...]. With the state S [value, key] that a segment starts from:

    updates = values - S @ erasers.T        (only the segment's own columns)
    outputs = S @ queries.T + updates @ mixing.T
    S = decay * S + updates @ keys
    """

    values: jax.Array  # [value size, CHUNK] the paper's U
    erasers: jax.Array  # [CHUNK, key size] the paper's W
    queries: jax.Array  # [CHUNK, key size]
    mixing: jax.Array  # [CHUNK, CHUNK]
    keys: jax.Array  # [CHUNK, key size]


def scan_prepared(
    walk: Callable[[PreparedChunks, jax.Array, Segments, jax.Array, jax.Array], _Pair],
    inputs: DeltaInputs,
    chunked: Chunked,
    states: jax.Array,
    layer: jax.Array,
    **options: Any,
) -> _Pair:
    """A `ChunkedForm`, from `walk(chunks, decays [segments, heads], segments, states, layer)`."""
    chunks, since_start = _prepare(with_all_heads(inputs), chunked.segment_of_token)
    decays = since_start.swapaxes(1, 2).reshape(inputs.rates.shape)[chunked.segments.ends - 1]
    outputs, states = walk(chunks, decays, chunked.segments, states, layer, **options)
    return outputs.transpose(0, 3, 1, 2).reshape(inputs.values.shape), states


def _by_chunk(part: jax.Array) -> jax.Array:
    """[tokens, heads, ...] -> [chunks, heads, CHUNK, ...]."""
    return part.reshape(-1, CHUNK, *part.shape[1:]).swapaxes(1, 2)


def _prepare(inputs: DeltaInputs, segment_of_token: jax.Array) -> tuple[PreparedChunks, jax.Array]:
    """Also returns the decay since each token's segment began."""
    queries, keys, values, log_decays, rates = map(_by_chunk, inputs)
    segment, index = _by_chunk(segment_of_token[:, None]), jnp.arange(CHUNK)
    is_together = segment[..., :, None] == segment[..., None, :]
    is_earlier, is_not_later = index[:, None] > index, index[:, None] >= index
    # Each pair's decay is its own sum. A difference of two cumulative sums would lose small ones.
    steps = jnp.where(is_together & is_earlier, log_decays[..., :, None], 0)
    is_causal = is_together & is_not_later
    between = jnp.where(is_causal, jnp.exp(matmul(is_not_later * 1.0, steps)), 0)
    since_start = jnp.exp(jnp.where(is_causal, log_decays[..., None, :], 0).sum(-1))
    until_end = jnp.exp(steps.sum(-2))

    overlaps = rates[..., None] * matmul(keys, keys.mT) * between * is_earlier

    def doubled(level: jax.Array, inverse: jax.Array) -> jax.Array:
        joins = (index[:, None] ^ index) >> level == 1
        return inverse - matmul(matmul(inverse, overlaps * joins), inverse)

    # (I + overlaps)^-1 by block inversion, doubling the block size. A power series would overflow.
    inverse = jnp.eye(CHUNK) - overlaps * (index[:, None] // 2 == index // 2)
    inverse = lax.fori_loop(1, CHUNK.bit_length() - 1, doubled, inverse)
    inverse *= rates[..., None, :]
    chunks = PreparedChunks(
        values=matmul(inverse, values).mT,
        erasers=matmul(inverse, keys * since_start[..., None]),
        queries=queries * since_start[..., None],
        mixing=matmul(queries, keys.mT) * between,
        keys=keys * until_end[..., None],
    )
    return chunks, since_start
