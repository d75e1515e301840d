"""The pure functions that the engine compiles."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from callwright.kernels_pallas.kernels import Kernels
from callwright.model.cache import Cache
from callwright.model.step import Batch
from callwright.model.transformer import Transformer
from callwright.sampling.logprobs import Logprobs, logprobs_of
from callwright.sampling.mask import Mask
from callwright.sampling.processors import Processor
from callwright.sampling.sampler import Choice, observe, sample
from callwright.sampling.state import Settings, State


class Slots(NamedTuple):
    """The sampler's rows for every running request, kept on the device."""

    settings: Settings
    state: State


def forward(
    model: Transformer, cache: Cache, batch: Batch, *, kernels: Kernels
) -> tuple[jax.Array, jax.Array, Cache]:
    """Logits [rows, vocabulary], every token's hidden state, and the new cache."""
    hidden, cache = model(batch, cache, kernels)
    return model.logits(hidden[batch.logit_tokens], kernels), hidden, cache


def score(
    model: Transformer, hidden: jax.Array, tokens: jax.Array, *, kernels: Kernels
) -> Logprobs:
    """The log-probability of each token, after the hidden state beside it."""
    return logprobs_of(model.logits(hidden, kernels), tokens, with_top=True)


def fill_slot(slots: Slots, slot: jax.Array, row: Slots) -> Slots:
    filled: Slots = jax.tree.map(lambda table, new: table.at[slot].set(new[0]), slots, row)
    return filled


def read_slot(slots: Slots, slot: jax.Array) -> Slots:
    row: Slots = jax.tree.map(lambda table: table[slot][None], slots)
    return row


def observe_slot(
    slots: Slots,
    slot: jax.Array,
    tokens: jax.Array,
    count: jax.Array,
    processors: Sequence[Processor],
) -> Slots:
    row = read_slot(slots, slot)
    state = observe(row.state, row.settings, tokens[None], count[None], processors)
    return slots._replace(state=_with_rows(slots.state, slot[None], state))


def sample_slots(
    slots: Slots,
    logits: jax.Array,
    slot_of_row: jax.Array,
    mask: Mask,
    with_top: jax.Array,
    processors: Sequence[Processor] = (),
) -> tuple[jax.Array, Choice, Logprobs, Slots]:
    """Each row's next token, by its slot. A row whose slot is out of range changes no state."""
    rows = jax.tree.map(lambda table: table.at[slot_of_row].get(mode="fill", fill_value=0), slots)
    choice, state = sample(logits, rows.state, rows.settings, mask, processors)
    logprobs = logprobs_of(logits, tokens := choice.tokens[:, 0], with_top)
    logprobs = logprobs._replace(chosen=jnp.where(choice.has_failed, jnp.nan, logprobs.chosen))
    return (
        tokens,
        choice,
        logprobs,
        slots._replace(state=_with_rows(slots.state, slot_of_row, state)),
    )


def _with_rows(state: State, slots: jax.Array, rows: State) -> State:
    new: State = jax.tree.map(lambda table, row: table.at[slots].set(row, mode="drop"), state, rows)
    return new
