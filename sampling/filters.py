"""Penalties, top-k, top-p (nucleus) and min-p, on logits [rows, vocabulary].

The filters are exact, and never sort the vocabulary: each finds a threshold on the unnormalized
probabilities (`probs`), and drops the tokens below it.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from callwright.sampling.blocks import BLOCKS, in_blocks, total
from callwright.sampling.largest import largest
from callwright.sampling.spans import Array
from callwright.sampling.state import SamplerSettings, SamplerState

_FEW = 64  # a top-k up to this takes the quick path; the usual ones are 20, 40 and 50
_PATTERN_BITS = 30  # 1.0 is 0x3F800000
_BITS_A_PASS = 6


def penalize(logits: jax.Array, state: SamplerState, settings: SamplerSettings) -> jax.Array:
    in_output = state.output_counts > 0
    factor = jnp.where(in_output | state.in_prompt, settings.repetition_penalty[:, None], 1.0)
    logits = jnp.where(logits > 0, logits / factor, logits * factor)
    logits -= settings.presence_penalty[:, None] * in_output
    logits -= settings.frequency_penalty[:, None] * state.output_counts
    return logits + settings.logit_bias


def apply_top_k_top_p_min_p(logits: jax.Array, settings: SamplerSettings) -> jax.Array:
    """Apply top-k, top-p and min-p to logits whose largest is 0. Ties at a threshold all stay."""
    probs, few = jnp.exp(logits), min(_FEW, logits.shape[1])
    needs_filter = (settings.temperature > 0) & ((settings.top_k > 0) | (settings.top_p < 1))
    has_small_top_k = (settings.top_k > 0) & (settings.top_k <= few)
    cuts = lax.cond(
        (has_small_top_k | ~needs_filter).all(),
        lambda: _cut_among_largest(probs, few, settings),
        lambda: _cut_by_search(probs, settings),
    )
    least = jnp.maximum(jnp.where(needs_filter, cuts, 0), settings.min_p)
    return jnp.where((probs > 0) & (probs >= least[:, None]), logits, -jnp.inf)


def _cut_among_largest(probs: jax.Array, count: int, settings: SamplerSettings) -> jax.Array:
    """The thresholds [rows], for rows whose top-k is at most `count`."""
    top, _ = largest(probs, count)
    kth = jnp.where(jnp.arange(count) < settings.top_k[:, None], top, 1).min(-1)
    # Summed over the whole row, since tokens that tie with the k-th may lie beyond `top`.
    target = settings.top_p * jnp.where(probs >= kth[:, None], probs, 0).sum(-1)
    kept = jnp.where(top[:, None] >= top[:, :, None], top[:, None], 0).sum(-1)
    suffices = (kept >= target[:, None]) & (settings.top_p < 1)[:, None]
    return jnp.maximum(kth, jnp.where(suffices, top, 0).max(-1))


def _cut_by_search(probs: jax.Array, settings: SamplerSettings) -> jax.Array:
    kth = jnp.where(settings.top_k > 0, _threshold(probs, jnp.ones_like(probs), settings.top_k), 0)
    kept = jnp.where(probs >= kth[:, None], probs, 0)
    by_mass = _threshold(probs, kept, settings.top_p * kept.sum(-1))
    return jnp.maximum(kth, jnp.where(settings.top_p < 1, by_mass, 0))


def _threshold(probs: jax.Array, weights: jax.Array, target: Array) -> jax.Array:
    """The highest threshold such that the weights of the tokens it keeps add up to the target.

    This is a radix search, since floats in [0, 1] order like their bit patterns. A CPU pays for
    comparisons, so it takes one bit a pass. An accelerator pays for launches, so it takes six.
    """
    narrowed = functools.partial(_narrowed, probs, weights, target)

    def bit_by_bit(cut: jax.Array) -> jax.Array:
        rises = 1 << jnp.arange(_PATTERN_BITS)[::-1, None]
        return lax.scan(lambda cut, rise: (narrowed(cut, rise, 1), None), cut, rises)[0]

    def in_few_passes(cut: jax.Array) -> jax.Array:
        for shift in reversed(range(0, _PATTERN_BITS, _BITS_A_PASS)):
            cut = narrowed(cut, np.arange(1, 1 << _BITS_A_PASS, dtype=np.int32) << shift, BLOCKS)
        return cut

    cut = lax.platform_dependent(
        jnp.zeros(len(probs), jnp.int32), cpu=bit_by_bit, default=in_few_passes
    )
    return lax.bitcast_convert_type(cut, jnp.float32)


@functools.partial(jax.jit, static_argnums=5)  # so that the passes share one trace
def _narrowed(
    probs: jax.Array, weights: jax.Array, target: Array, cut: jax.Array, rises: Array, blocks: int
) -> jax.Array:
    """One pass: raise the bit pattern `cut` by the largest of `rises` that keeps the target."""
    bits = lax.bitcast_convert_type(probs, jnp.int32)
    patterns, own = (in_blocks(one, blocks)[:, :, None] for one in (bits, weights))
    sums = jnp.where(patterns - rises[:, None] >= cut[:, None, None, None], own, 0).sum(-1)
    kept = total(sums)
    return (cut[:, None] + rises * ((kept >= target[:, None]) & (kept > 0))).max(-1)
