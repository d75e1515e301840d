"""The model's own log-probabilities: over all its logits, before any mask or setting."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from callwright.sampling.largest import largest

MAX_TOP_LOGPROBS = 20


class Logprobs(NamedTuple):
    chosen: jax.Array  # [rows]
    top_tokens: jax.Array  # [rows, MAX_TOP_LOGPROBS], likeliest first
    top_values: jax.Array  # [rows, MAX_TOP_LOGPROBS]


def logprobs_of(logits: jax.Array, tokens: jax.Array, with_top: jax.Array | bool) -> Logprobs:
    """Score tokens [rows]. The top lists mean nothing unless the scalar `with_top` is true."""
    peaks = logits.max(-1, keepdims=True)
    log_mass = jnp.log(jnp.exp(logits - peaks).sum(-1, keepdims=True))
    shape = (len(logits), min(MAX_TOP_LOGPROBS, logits.shape[1]))
    top_values, top_tokens = lax.cond(
        with_top,
        lambda: largest(logits, shape[1]),
        lambda: (jnp.broadcast_to(peaks, shape), jnp.zeros(shape, jnp.int32)),
    )
    chosen = jnp.take_along_axis(logits, tokens[:, None], 1) - peaks - log_mass
    return Logprobs(chosen[:, 0], top_tokens, top_values - peaks - log_mass)
