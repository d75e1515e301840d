"""Speculative decoding's verification: every draft token of every request, in one pass.

A request has a row of logits for its last certain token and one for each draft token. Each row is
sampled with the state and random key that it would have had if the drafts before it were right. It
counts only if they were, so the tokens are those of plain decoding.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from callwright.sampling.mask import Mask
from callwright.sampling.processors import Processor, observe_token, select_rows
from callwright.sampling.sampler import Choice, choose, constrain, process
from callwright.sampling.state import SamplerSettings, SamplerState

MAX_DRAFT_TOKENS = 15


class Drafts(NamedTuple):
    """[rows]."""

    request: jax.Array  # equal for the rows of one request
    depth: jax.Array  # how many draft tokens come before the row's logits
    token: jax.Array  # the last of those


def verify(
    logits: jax.Array,
    state: SamplerState,
    settings: SamplerSettings,
    mask: Mask,
    drafts: Drafts,
    processors: Sequence[Processor] = (),
) -> tuple[Choice, SamplerState, jax.Array, jax.Array]:
    """As `sample`. Also which rows count, and which is the last of its request to count."""
    is_together, depth = drafts.request[:, None] == drafts.request, drafts.depth
    is_child = is_together & (depth[:, None] + 1 == depth)
    is_before = is_together & (depth[:, None] >= depth) & (depth > 0)
    parent = is_child.argmax(0)
    if len(logits) > 1:
        state = _after_drafts(state, settings, drafts, is_before)
    logits = constrain(logits, state, settings, mask)

    def process_depth(level: Any, carry: tuple[jax.Array, Any]) -> tuple[jax.Array, Any]:
        (logits, states), is_due = carry, depth == level
        is_heir = is_due & (depth > 0)
        states = select_rows(is_heir, jax.tree.map(lambda part: part[parent], states), states)
        for one in processors:
            own = settings.processors[one.name]
            states[one.name] = observe_token(one, states[one.name], drafts.token, own, is_heir)
        return process(logits, states, settings, processors, is_due)

    if processors:  # their state may come from the logits, so they alone go a depth at a time
        levels = min(len(logits), MAX_DRAFT_TOKENS + 1)
        logits, states = lax.fori_loop(0, levels, process_depth, (logits, state.processors))
        state = state._replace(processors=states)
    choice, state = choose(logits, state, settings, mask, processors)

    is_refuted = (choice.is_span | choice.has_failed)[parent] | (
        choice.tokens[parent, 0] != drafts.token
    )
    counts = ~(is_before & is_refuted).any(1)
    return choice, state, counts, counts & ~(is_child & counts).any(1)


def _after_drafts(
    state: SamplerState, settings: SamplerSettings, drafts: Drafts, is_before: jax.Array
) -> SamplerState:
    rows, is_draft = jnp.arange(len(is_before))[:, None], drafts.depth > 0
    is_due = settings.spans.after == drafts.token[:, None]
    return state._replace(
        step=state.step + drafts.depth,
        output_counts=jnp.asarray(state.output_counts).at[rows, drafts.token].add(is_before),
        spans=state.spans._replace(
            is_due=jnp.where(is_draft[:, None], is_due, state.spans.is_due),
            has_begun=state.spans.has_begun | is_draft,
        ),
    )
