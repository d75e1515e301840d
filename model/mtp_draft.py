"""Runs the drafter after a step, and lets it guess on from its own guesses."""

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
    batch: Batch
    """The step's, with the token that followed each one. Guessing starts at `logit_tokens`."""
    places: jax.Array  # [tokens] positions, or for a model that reads images [3, tokens]
    room: jax.Array  # [rows] how many positions a row's pages hold; 0 for padding
    is_wanted: jax.Array  # [] if not, it only keeps the drafter's cache whole


def draft(
    model: Transformer, cache: Cache, hidden: jax.Array, inputs: DraftInputs, *, kernels: Kernels
) -> tuple[jax.Array, Cache]:
    """Guesses [rows, DRAFT_LENGTH], from the hidden states of a step's tokens."""
    batch, rows = inputs.batch, len(inputs.room)
    last = batch.logit_tokens

    @jax.jit  # the later depths share one trace
    def advance(hidden: jax.Array, pages: KVPages, batch: Batch, places: jax.Array) -> Any:
        assert model.drafter is not None
        step = Step.of(batch, places, model.config.rotary, kernels)
        return model.drafter(hidden, model.embed(step.batch.tokens), pages, step)

    def likeliest(hidden: jax.Array) -> jax.Array:
        guess = functools.partial(model.likeliest, hidden, kernels)
        return jnp.asarray(lax.cond(inputs.is_wanted, guess, lambda: jnp.zeros(rows, jnp.int32)))

    hidden, pages = advance(hidden, cache.drafter, batch, inputs.places)
    guesses = [likeliest(hidden := hidden[last])]
    # Unwanted depths run as padding, since a branch around them would copy the cache.
    sequences = jnp.where((inputs.room > 0) & inputs.is_wanted, jnp.arange(rows), rows)
    for depth in range(1, DRAFT_LENGTH):
        # A row has room for at least one draft, whose place the later ones may take.
        positions = jnp.minimum(batch.layout.positions[last] + depth, inputs.room - 1).clip(0)
        layout = batch.layout._replace(sequences=sequences, positions=positions)
        onward = Batch(guesses[-1], layout, last), inputs.places[..., last] + depth
        hidden, pages = advance(hidden, pages, *onward)
        guesses.append(likeliest(hidden))
    return jnp.stack(guesses, 1), cache._replace(drafter=pages)
