"""Proposes draft tokens for speculative decoding, by running the MTP head several times."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from callwright.kernels_pallas.paged_attention import KVPages
from callwright.kernels_pallas.registry import Kernels
from callwright.model.batch import Batch, Step
from callwright.model.cache.state import Cache
from callwright.model.transformer import Transformer

DRAFT_LENGTH = 3


class DraftInputs(NamedTuple):
    batch: Batch  # the step's batch, with each token replaced by the token that followed it
    places: jax.Array  # [tokens] positions, or for a model that reads images [3, tokens]
    room: jax.Array  # [rows] how many positions a row's pages hold; 0 for padding
    is_wanted: jax.Array  # [] if false, the pass only updates the MTP head's KV cache


def draft(
    model: Transformer, cache: Cache, hidden: jax.Array, inputs: DraftInputs, *, kernels: Kernels
) -> tuple[jax.Array, Cache]:  # [rows, DRAFT_LENGTH]
    """Drafting starts from the rows of `hidden` [tokens, hidden] that `logit_tokens` names."""
    batch, rows = inputs.batch, len(inputs.room)
    last = batch.logit_tokens

    @jax.jit  # the second and later draft tokens share one trace
    def advance(hidden: jax.Array, pages: KVPages, batch: Batch, places: jax.Array) -> Any:
        assert model.drafter is not None
        step = Step.of(batch, places, model.config.rotary, kernels, model.partition)
        following = step.own(model.embed(step.whole.batch.tokens))
        return model.drafter(step.own(hidden), following, pages, step)

    def greedy(hidden: jax.Array) -> jax.Array:
        choose = functools.partial(model.greedy_tokens, hidden, kernels)
        return jnp.asarray(lax.cond(inputs.is_wanted, choose, lambda: jnp.zeros(rows, jnp.int32)))

    hidden, pages = advance(hidden, cache.drafter, batch, inputs.places)
    drafts = [greedy(hidden := hidden[last])]
    # If no drafts are wanted, these passes run on padding. A branch would copy the cache.
    sequences = jnp.where((inputs.room > 0) & inputs.is_wanted, jnp.arange(rows), rows)
    for depth in range(1, DRAFT_LENGTH):
        # A draft that would run past the row's pages overwrites the last position instead.
        positions = jnp.minimum(batch.layout.positions[last] + depth, inputs.room - 1).clip(0)
        layout = batch.layout._replace(sequences=sequences, positions=positions)
        onward = (
            Batch(drafts[-1], layout, last, ranks=batch.ranks),
            inputs.places[..., last] + depth,
        )
        hidden, pages = advance(hidden, pages, *onward)
        drafts.append(greedy(hidden))
    return jnp.stack(drafts, 1), cache._replace(drafter=pages)
