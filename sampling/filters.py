"""Changes to logits [rows, vocabulary] that come before the draw."""

import jax
import jax.numpy as jnp
from jax import lax

from callwright.sampling.spans import Array
from callwright.sampling.state import Settings, State


def penalize(logits: jax.Array, state: State, settings: Settings) -> jax.Array:
    in_output = state.output_counts > 0
    factor = jnp.where(in_output | state.in_prompt, settings.repetition_penalty[:, None], 1.0)
    logits = jnp.where(logits > 0, logits / factor, logits * factor)
    logits -= settings.presence_penalty[:, None] * in_output
    logits -= settings.frequency_penalty[:, None] * state.output_counts
    return logits + settings.logit_bias


def truncate(logits: jax.Array, settings: Settings) -> jax.Array:
    """Apply top-k, top-p and min-p to logits whose largest is 0. Tokens tied at a cut all stay."""
    odds = jnp.exp(logits)
    odds = _keep_heaviest(odds, jnp.ones_like(odds), settings.top_k, settings.top_k > 0)
    odds = _keep_heaviest(odds, odds, settings.top_p * odds.sum(-1), settings.top_p < 1)
    return jnp.where((odds > 0) & (odds >= settings.min_p[:, None]), logits, -jnp.inf)


def _keep_heaviest(odds: jax.Array, weights: jax.Array, quota: Array, active: Array) -> jax.Array:
    """In active rows, zero all but the fewest top odds whose weights add up to the quota.

    Floats in [0, 1] order like their bit patterns, so the cut is found exactly, a bit at a time,
    without sorting the vocabulary.
    """
    patterns = lax.bitcast_convert_type(odds, jnp.int32)
    bits = 30  # 1.0 is 0x3F800000

    def try_bit(index: jax.Array, cut: jax.Array) -> jax.Array:
        higher = cut | (1 << (bits - 1 - index))
        kept = jnp.where(patterns >= higher[:, None], weights, 0).sum(-1)
        return jnp.where(active & (kept >= quota) & (kept > 0), higher, cut)

    steps = jnp.where(active.any(), bits, 0)
    cut = lax.fori_loop(0, steps, try_bit, jnp.zeros(len(odds), jnp.int32))
    return jnp.where(patterns >= cut[:, None], odds, 0)
