"""The sampler's pure functions that the engine compiles. On a mesh, the vocabulary is sharded."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from callwright.sampling.logprobs import Logprobs, logprobs_of
from callwright.sampling.mask import Mask
from callwright.sampling.processing import ProcessorInputs
from callwright.sampling.processors import Processor
from callwright.sampling.sampler import observe
from callwright.sampling.spans import MAX_SPAN_TOKENS, MAX_SPANS
from callwright.sampling.state import SamplerSettings, SamplerState
from callwright.sampling.verify import DraftRows, verify
from callwright.serve.engine.runner.packing import FEED_WIDTH


class SamplerSlots(NamedTuple):
    """The sampler's rows for every running request, kept on the device."""

    settings: SamplerSettings
    state: SamplerState

    def without_processors(self) -> "SamplerSlots":
        state = self.state._replace(processors={}, tokens=None, prompt_length=None)
        return SamplerSlots(self.settings._replace(processors={}), state)

    def with_plain_state(self, plain: SamplerState) -> "SamplerSlots":
        """With the state from a step `without_processors`."""
        own = {
            name: getattr(self.state, name) for name in ("processors", "tokens", "prompt_length")
        }
        return SamplerSlots(self.settings, plain._replace(**own))


class RowTable(NamedTuple):
    """How to sample each row of logits. It reaches the device as one int32 [rows, fields]."""

    slot: Any  # out of range for a row that is not to be sampled
    depth: Any  # how many draft tokens come before the row
    draft_token: Any
    allowed_spans: Any  # one bit for each span
    only_if_top: Any
    wants_top: Any
    only_proposes: Any
    phase: Any


class SampleResults(NamedTuple):
    """On the host. A row that follows a rejected draft token has length 0."""

    tokens: np.ndarray
    lengths: np.ndarray
    is_span: np.ndarray
    ends: np.ndarray
    sampled_logprobs: np.ndarray
    logprobs: Logprobs


def fill_slot(slots: SamplerSlots, slot: jax.Array, row: SamplerSlots) -> SamplerSlots:
    filled: SamplerSlots = jax.tree.map(lambda table, new: table.at[slot].set(new[0]), slots, row)
    return filled


def read_slot(slots: SamplerSlots, slot: jax.Array) -> SamplerSlots:
    row: SamplerSlots = jax.tree.map(lambda table: table[slot][None], slots)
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
    row = read_slot(SamplerSlots(settings, state), slot)
    observed = observe(row.state, row.settings, tokens[None], count[None], processors)
    new: SamplerState = jax.tree.map(lambda table, own: table.at[slot].set(own[0]), state, observed)
    return new


def sample_slots(
    settings: SamplerSettings,
    state: SamplerState,
    logits: jax.Array,  # [rows, vocabulary]
    table: jax.Array,  # [rows, RowTable's fields]
    token_mask: jax.Array,  # [rows, vocabulary / 32]
    hidden: jax.Array | None = None,  # [rows, hidden size]
    held_logits: jax.Array | None = None,  # [slots, vocabulary]
    coupled_slots: jax.Array | None = None,  # [rows, coupled requests]
    *,
    processors: Sequence[Processor] = (),
) -> tuple[jax.Array, jax.Array, SamplerState, Any]:
    """The table for `read_results`, the next step's feed, the slots' state, and `Drawn.values`."""
    plan, slot_count = RowTable(*table.T), len(state.step)
    is_used, slot = plan.slot < slot_count, jnp.minimum(plan.slot, slot_count - 1)
    rows = jax.tree.map(
        lambda one: one.at[slot].get(mode="promise_in_bounds"), SamplerSlots(settings, state)
    )
    # Padding rows are greedy, so that they never send the batch down a slower branch.
    own = rows.settings._replace(temperature=jnp.where(is_used, rows.settings.temperature, 0))
    spans = plan.allowed_spans[:, None] >> jnp.arange(MAX_SPANS) & 1 > 0
    mask = Mask(token_mask, spans, plan.only_if_top, only_proposes := plan.only_proposes > 0)
    coupled = None if held_logits is None else held_logits[coupled_slots]
    inputs = ProcessorInputs(plan.phase, hidden, coupled)
    drafts = DraftRows(plan.slot, plan.depth, plan.draft_token)
    drawn, after, is_accepted, is_last = verify(
        logits, rows.state, own, mask, drafts, processors, inputs
    )
    tokens = drawn.tokens[:, 0]

    def ranking() -> jax.Array:
        return jnp.where(only_proposes[:, None], drawn.logits, logits)

    logprobs = logprobs_of(logits, tokens, plan.wants_top.any(), ranking)
    chosen = jnp.where(drawn.has_failed, jnp.nan, logprobs.chosen)
    scores = jnp.column_stack([drawn.logprob, chosen, logprobs.top_values]).view(jnp.int32)
    flags = drawn.length * is_accepted, drawn.is_span, drawn.ends
    columns = [drawn.tokens, *flags, logprobs.top_tokens, scores]

    last = ((plan.slot[:, None] == plan.slot) & is_last).argmax(1)
    feed = jnp.stack([plan.depth[last], tokens[last]], 1)
    feed = jnp.pad(feed, [(0, slot_count - len(feed)), (0, FEED_WIDTH - 2)])

    # A select, unlike a scatter, lets XLA update all the small tables in one kernel.
    is_source = (jnp.arange(slot_count)[:, None] == plan.slot) & is_last
    source, changes = is_source.argmax(1), is_source.any(1)
    new: SamplerState = jax.tree.map(
        lambda old, own: jnp.where(changes.reshape(-1, *[1] * (old.ndim - 1)), own[source], old),
        state,
        after,
    )
    output_counts = jnp.asarray(state.output_counts).at[plan.slot, tokens]
    new = new._replace(
        output_counts=output_counts.add(is_accepted & ~drawn.is_span & ~only_proposes, mode="drop"),
        in_prompt=state.in_prompt,
    )
    return jnp.column_stack(columns), feed, new, drawn.values


def hold_logits(held: jax.Array, logits: jax.Array, slots: jax.Array) -> jax.Array:
    """Keep rows of logits by slot. A row whose slot is out of range is dropped."""
    return held.at[slots].set(logits, mode="drop")


def read_results(table: np.ndarray) -> SampleResults:
    tokens, rest = table[:, :MAX_SPAN_TOKENS], table[:, MAX_SPAN_TOKENS:]
    end = 3 + (rest.shape[1] - 5) // 2
    scores: Any = rest[:, end:].view(np.float32)
    top_tokens: Any = rest[:, 3:end]
    logprobs = Logprobs(scores[:, 1], top_tokens, scores[:, 2:])
    return SampleResults(tokens, rest[:, 0], rest[:, 1] > 0, rest[:, 2] > 0, scores[:, 0], logprobs)
