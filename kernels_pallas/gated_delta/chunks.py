"""All of the chunked form that does not need the state, in plain JAX, for every chunk at once."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from callwright.kernels_pallas.gated_delta import DeltaInputs
from callwright.kernels_pallas.gated_delta.schedule import CHUNK, Chunked, Visits, with_all_heads

_Pair = tuple[jax.Array, jax.Array]


class Chunks(NamedTuple):
    """[chunks, heads, ...]. With the state S [value, key] that a visit starts from:

    updates = values - S @ erasers.T        (only the visit's own columns)
    outputs = S @ queries.T + updates @ mixing.T
    S = decay * S + updates @ keys
    """

    values: jax.Array  # [value size, CHUNK]
    erasers: jax.Array  # [CHUNK, key size]
    queries: jax.Array  # [CHUNK, key size]
    mixing: jax.Array  # [CHUNK, CHUNK]
    keys: jax.Array  # [CHUNK, key size]


def scan_prepared(
    walk: Callable[[Chunks, jax.Array, Visits, jax.Array, jax.Array], _Pair],
    inputs: DeltaInputs,
    chunked: Chunked,
    states: jax.Array,
    layer: jax.Array,
    **options: Any,
) -> _Pair:
    """A `Scan`, from `walk(chunks, decays [visits, heads], visits, states, layer)`."""
    chunks, since_start = _prepare(with_all_heads(inputs), chunked.visit_of_token)
    decays = since_start.swapaxes(1, 2).reshape(inputs.rates.shape)[chunked.visits.ends - 1]
    outputs, states = walk(chunks, decays, chunked.visits, states, layer, **options)
    return outputs.transpose(0, 3, 1, 2).reshape(inputs.values.shape), states


def _by_chunk(part: jax.Array) -> jax.Array:
    """[tokens, heads, ...] -> [chunks, heads, CHUNK, ...]."""
    return part.reshape(-1, CHUNK, *part.shape[1:]).swapaxes(1, 2)


def _prepare(inputs: DeltaInputs, visit_of_token: jax.Array) -> tuple[Chunks, jax.Array]:
    """Also returns the decay since each token's visit began."""

    def product(left: jax.Array, right: jax.Array) -> jax.Array:
        return jnp.matmul(left, right, precision=lax.Precision.HIGHEST)

    queries, keys, values, log_decays, rates = map(_by_chunk, inputs)
    visit, index = _by_chunk(visit_of_token[:, None]), jnp.arange(CHUNK)
    is_together = visit[..., :, None] == visit[..., None, :]
    is_earlier, is_not_later = index[:, None] > index, index[:, None] >= index
    # Summed for each pair: a difference of two running sums would lose the small ones.
    steps = jnp.where(is_together & is_earlier, log_decays[..., :, None], 0)
    between = jnp.where(is_together & is_not_later, jnp.exp(product(is_not_later * 1.0, steps)), 0)
    since_start = jnp.exp(
        jnp.where(is_together & is_not_later, log_decays[..., None, :], 0).sum(-1)
    )
    until_end = jnp.exp(steps.sum(-2))

    overlaps = rates[..., None] * product(keys, keys.mT) * between * is_earlier

    def doubled(level: jax.Array, inverse: jax.Array) -> jax.Array:
        joins = (index[:, None] ^ index) >> level == 1
        return inverse - product(product(inverse, overlaps * joins), inverse)

    # (I + overlaps)^-1, doubling the blocks on its diagonal. A power series would overflow.
    inverse = jnp.eye(CHUNK) - overlaps * (index[:, None] // 2 == index // 2)
    inverse = lax.fori_loop(1, CHUNK.bit_length() - 1, doubled, inverse)
    inverse *= rates[..., None, :]
    chunks = Chunks(
        values=product(inverse, values).mT,
        erasers=product(inverse, keys * since_start[..., None]),
        queries=queries * since_start[..., None],
        mixing=product(queries, keys.mT) * between,
        keys=keys * until_end[..., None],
    )
    return chunks, since_start
