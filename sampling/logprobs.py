"""The model's own log-probabilities: over all its logits, before any mask or setting."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from callwright.sampling.blocks import in_blocks, total
from callwright.sampling.largest import largest

MAX_TOP_LOGPROBS = 20


class Logprobs(NamedTuple):
    chosen: jax.Array  # [rows]
    top_tokens: jax.Array  # [rows, MAX_TOP_LOGPROBS], likeliest first
    top_values: jax.Array  # [rows, MAX_TOP_LOGPROBS]


def logprobs_of(
    logits: jax.Array,  # [rows, vocabulary]
    tokens: jax.Array,  # [rows]
    with_top: jax.Array | bool,
    ranking: Callable[[], jax.Array] | None = None,
) -> Logprobs:
    """Score the tokens. The top lists mean nothing unless the scalar `with_top` is true.

    `ranking` gives other logits to choose the top tokens by. Where one is -inf, so is its value.
    """
    peaks = logits.max(-1, keepdims=True)
    log_mass = jnp.log(total(in_blocks(jnp.exp(logits - peaks)).sum(-1)))[:, None]
    shape = (len(logits), min(MAX_TOP_LOGPROBS, logits.shape[1]))
    ranks, top_tokens = lax.cond(
        with_top,
        lambda: largest(ranking() if ranking else logits, shape[1]),
        lambda: (jnp.broadcast_to(peaks, shape), jnp.zeros(shape, jnp.int32)),
    )
    chosen, top_values = (
        jnp.take_along_axis(logits, one, 1, mode="clip") - peaks - log_mass
        for one in (tokens[:, None], top_tokens)
    )
    return Logprobs(chosen[:, 0], top_tokens, jnp.where(ranks == -jnp.inf, ranks, top_values))
