"""The sampler's pure functions that the engine compiles. On a mesh, XLA divides the vocabulary."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from callwright.sampling.logprobs import Logprobs, logprobs_of
from callwright.sampling.mask import Mask
from callwright.sampling.processors import Processor
from callwright.sampling.sampler import observe
from callwright.sampling.spans import MAX_SPAN_TOKENS, MAX_SPANS
from callwright.sampling.state import SamplerSettings, SamplerState
from callwright.sampling.verify import Drafts, verify
from callwright.serve.engine.runner.packing import FEED_WIDTH


class Slots(NamedTuple):
    """The sampler's rows for every running request, kept on the device."""

    settings: SamplerSettings
    state: SamplerState


class Orders(NamedTuple):
    """The columns of an int32 table that has a row for each row of logits."""

    slot: Any  # out of range for a row that is not to be sampled
    depth: Any
    draft_token: Any
    allowed_spans: Any  # a bit each
    wants_top: Any


class Results(NamedTuple):
    """On the host. A row of no tokens follows a draft token that was rejected."""

    tokens: np.ndarray
    lengths: np.ndarray
    is_span: np.ndarray
    logprobs: Logprobs


def fill_slot(slots: Slots, slot: jax.Array, row: Slots) -> Slots:
    filled: Slots = jax.tree.map(lambda table, new: table.at[slot].set(new[0]), slots, row)
    return filled


def read_slot(slots: Slots, slot: jax.Array) -> Slots:
    row: Slots = jax.tree.map(lambda table: table[slot][None], slots)
    return row


def observe_slot(
    settings: SamplerSettings,
    state: SamplerState,
    slot: jax.Array,
    tokens: jax.Array,
    count: jax.Array,
    *,
    processors: Sequence[Processor],
) -> SamplerState:
    row = read_slot(Slots(settings, state), slot)
    observed = observe(row.state, row.settings, tokens[None], count[None], processors)
    new: SamplerState = jax.tree.map(lambda table, own: table.at[slot].set(own[0]), state, observed)
    return new


def sample_slots(
    settings: SamplerSettings,
    state: SamplerState,
    logits: jax.Array,
    table: jax.Array,
    token_mask: jax.Array,
    *,
    processors: Sequence[Processor] = (),
) -> tuple[jax.Array, jax.Array, SamplerState]:
    """The table for `read_results`, the feed for the next step, and the slots' new state."""
    orders, slot_count = Orders(*table.T), len(state.step)
    is_used, slot = orders.slot < slot_count, jnp.minimum(orders.slot, slot_count - 1)
    rows = jax.tree.map(
        lambda one: one.at[slot].get(mode="promise_in_bounds"), Slots(settings, state)
    )
    # An idle row asks for nothing, so that it cannot slow the others.
    own = rows.settings._replace(temperature=jnp.where(is_used, rows.settings.temperature, 0))
    mask = Mask(token_mask, orders.allowed_spans[:, None] >> jnp.arange(MAX_SPANS) & 1 > 0)
    drafts = Drafts(orders.slot, orders.depth, orders.draft_token)
    choice, after, counts, is_last = verify(logits, rows.state, own, mask, drafts, processors)
    tokens = choice.tokens[:, 0]

    logprobs = logprobs_of(logits, tokens, orders.wants_top.any())
    chosen = jnp.where(choice.has_failed, jnp.nan, logprobs.chosen)
    scores = jnp.column_stack([chosen, logprobs.top_values]).view(jnp.int32)
    columns = [choice.tokens, choice.length * counts, choice.is_span, logprobs.top_tokens, scores]

    last = ((orders.slot[:, None] == orders.slot) & is_last).argmax(1)
    feed = jnp.stack([orders.depth[last], tokens[last]], 1)
    feed = jnp.pad(feed, [(0, slot_count - len(feed)), (0, FEED_WIDTH - 2)])

    # Selected, not scattered, so that all the small tables change in one kernel.
    is_source = (jnp.arange(slot_count)[:, None] == orders.slot) & is_last
    source, changes = is_source.argmax(1), is_source.any(1)
    new: SamplerState = jax.tree.map(
        lambda old, own: jnp.where(changes.reshape(-1, *[1] * (old.ndim - 1)), own[source], old),
        state,
        after,
    )
    output_counts = jnp.asarray(state.output_counts).at[orders.slot, tokens]
    new = new._replace(
        output_counts=output_counts.add(counts & ~choice.is_span, mode="drop"),
        in_prompt=state.in_prompt,
    )
    return jnp.column_stack(columns), feed, new


def read_results(table: np.ndarray) -> Results:
    tokens, rest = table[:, :MAX_SPAN_TOKENS], table[:, MAX_SPAN_TOKENS:]
    end = 2 + (rest.shape[1] - 3) // 2
    scores: Any = rest[:, end:].view(np.float32)
    top_tokens: Any = rest[:, 2:end]
    logprobs = Logprobs(scores[:, 0], top_tokens, scores[:, 1:])
    return Results(tokens, rest[:, 0], rest[:, 1] > 0, logprobs)
