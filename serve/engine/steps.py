"""The pure functions that the engine compiles."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from callwright.kernels_pallas.kernels import Kernels
from callwright.model.cache import Cache
from callwright.model.step import Batch
from callwright.model.transformer import Transformer
from callwright.sampling.logprobs import Logprobs, logprobs_of
from callwright.sampling.mask import Mask
from callwright.sampling.processors import Processor
from callwright.sampling.sampler import observe, sample
from callwright.sampling.spans import MAX_SPAN_TOKENS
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
) -> tuple[jax.Array, jax.Array, Slots]:
    """Each row's next token, the table for `read_results`, and the new slots.

    A row whose slot is out of range changes no state.
    """
    rows = jax.tree.map(lambda table: table.at[slot_of_row].get(mode="fill", fill_value=0), slots)
    choice, state = sample(logits, rows.state, rows.settings, mask, processors)
    logprobs = logprobs_of(logits, tokens := choice.tokens[:, 0], with_top)
    chosen = jnp.where(choice.has_failed, jnp.nan, logprobs.chosen)
    scores = jnp.column_stack([chosen, logprobs.top_values]).view(jnp.int32)
    # One array, since each costs the host a transfer.
    columns = [choice.tokens, choice.length, choice.is_span, logprobs.top_tokens, scores]
    slots = slots._replace(state=_with_rows(slots.state, slot_of_row, state))
    return tokens, jnp.column_stack(columns), slots


def read_results(table: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray, Logprobs]:
    """On the host: each row's tokens, how many they are, whether they are a span, and scores."""
    tokens, rest = table[:, :MAX_SPAN_TOKENS], table[:, MAX_SPAN_TOKENS:]
    end = 2 + (rest.shape[1] - 3) // 2
    scores = rest[:, end:].view(np.float32)
    return tokens, rest[:, 0], rest[:, 1] > 0, Logprobs(scores[:, 0], rest[:, 2:end], scores[:, 1:])


def _with_rows(state: State, slots: jax.Array, rows: State) -> State:
    new: State = jax.tree.map(lambda table, row: table.at[slots].set(row, mode="drop"), state, rows)
    return new
