"""Runs the drafter after a step, and lets it guess on from its own guesses."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from callwright.kernels_pallas.kernels import Kernels
from callwright.model.cache import Cache
from callwright.model.rotary import rotation
from callwright.model.step import Batch, Step
from callwright.model.transformer import Transformer

DRAFT_LENGTH = 3

_Carry = tuple[jax.Array, jax.Array, Cache]  # the guesses, each row's hidden state, and the cache


class DraftInputs(NamedTuple):
    batch: Batch
    """The step's, with the token that followed each one. Guessing starts at `logit_tokens`."""
    places: jax.Array  # [tokens] positions, or for a model that reads images [3, tokens]
    room: jax.Array  # [rows] how many positions a row's pages hold; 0 for padding
    length: jax.Array  # [] how many guesses are wanted; 0 only keeps the drafter's cache whole


def draft(
    model: Transformer, cache: Cache, hidden: jax.Array, inputs: DraftInputs, *, kernels: Kernels
) -> tuple[jax.Array, Cache]:
    """Guesses [rows, DRAFT_LENGTH], from the hidden states of a step's tokens."""
    batch, rows = inputs.batch, len(inputs.room)
    last = batch.logit_tokens

    def advance(
        hidden: jax.Array, cache: Cache, batch: Batch, places: jax.Array
    ) -> tuple[jax.Array, Cache]:
        assert model.drafter is not None
        step = Step(kernels, batch, rotation(model.config.rotary, places))
        return model.drafter(hidden, model.embed(batch.tokens), cache, step)

    def guess(depth: jax.Array, carry: _Carry) -> _Carry:
        guesses, hidden, cache = carry
        tokens = model.logits(hidden, kernels).argmax(-1)
        positions = jnp.minimum(batch.layout.positions[last] + depth + 1, inputs.room - 1)
        sequences = jnp.where(inputs.room > 0, jnp.arange(rows), rows)
        layout = batch.layout._replace(sequences=sequences, positions=positions.clip(0))
        places = inputs.places[..., last] + depth + 1
        onward = advance(hidden, cache, Batch(tokens, layout, last), places)
        return guesses.at[:, depth].set(tokens), *onward

    hidden, cache = advance(hidden, cache, batch, inputs.places)
    start = jnp.zeros((rows, DRAFT_LENGTH), jnp.int32), hidden[last], cache
    guesses, _, cache = lax.fori_loop(0, inputs.length, guess, start)
    return guesses, cache
