"""The model's own log-probabilities: over all its logits, before any mask or setting."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

MAX_TOP_LOGPROBS = 20


class Logprobs(NamedTuple):
    chosen: jax.Array  # [rows]
    top_tokens: jax.Array  # [rows, MAX_TOP_LOGPROBS], likeliest first
    top_values: jax.Array  # [rows, MAX_TOP_LOGPROBS]


def logprobs_of(logits: jax.Array, tokens: jax.Array, with_top: jax.Array | bool) -> Logprobs:
    """Score tokens [rows]. The top lists are zeros unless the scalar `with_top` is true."""
    logprobs = jax.nn.log_softmax(logits)
    shape = (len(logits), min(MAX_TOP_LOGPROBS, logits.shape[1]))
    top_values, top_tokens = lax.cond(
        with_top,
        lambda: tuple(lax.top_k(logprobs, shape[1])),
        lambda: (jnp.zeros(shape, logprobs.dtype), jnp.zeros(shape, jnp.int32)),
    )
    return Logprobs(logprobs[jnp.arange(len(logits)), tokens], top_tokens, top_values)
