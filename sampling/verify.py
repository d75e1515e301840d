"""Speculative decoding's verification: every draft token of every request, in one pass.

A request has a row of logits for its last known token and one for each draft token. Each row is
sampled with the state and random key that it would have had if the drafts before it were accepted.
A draft is accepted if it equals the token drawn from the row before, so the output is exactly that
of plain decoding.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from callwright.sampling.mask import Mask
from callwright.sampling.processing import (
    ProcessorInputs,
    apply_processors,
    observe_token,
    select_rows,
)
from callwright.sampling.processors import Processor
from callwright.sampling.sampler import Drawn, choose, constrain
from callwright.sampling.state import SamplerSettings, SamplerState

MAX_DRAFT_TOKENS = 15


class DraftRows(NamedTuple):
    """Each field is [rows]."""

    request: jax.Array  # equal for the rows of one request
    depth: jax.Array  # how many draft tokens come before the row's logits
    token: jax.Array  # the last of those


def verify(
    logits: jax.Array,  # [rows, vocabulary]
    state: SamplerState,
    settings: SamplerSettings,
    mask: Mask,
    drafts: DraftRows,
    processors: Sequence[Processor],
    inputs: ProcessorInputs,
) -> tuple[Drawn, SamplerState, jax.Array, jax.Array]:
    """As `sample`. Also returns which rows are accepted, and each request's last accepted row.

    A request whose processors have a `step` must have no draft tokens.
    """
    is_together, depth = drafts.request[:, None] == drafts.request, drafts.depth
    is_child = is_together & (depth[:, None] + 1 == depth)
    is_before = is_together & (depth[:, None] >= depth) & (depth > 0)
    parent = is_child.argmax(0)
    if len(logits) > 1:
        state = _after_drafts(state, settings, drafts, is_before)
    raw, logits = logits, constrain(logits, state, settings, mask)

    def process_depth(level: Any, carry: tuple[jax.Array, Any]) -> tuple[jax.Array, Any]:
        (logits, states), is_due = carry, depth == level
        inherits = is_due & (depth > 0)
        states = select_rows(inherits, jax.tree.map(lambda part: part[parent], states), states)
        for one in processors:
            own = settings.processors[one.name]
            states[one.name] = observe_token(one, states[one.name], drafts.token, own, inherits)
        return apply_processors(logits, states, settings, processors, is_due)

    if any(not one.step for one in processors):  # a state may depend on the logits before
        levels = min(len(logits), MAX_DRAFT_TOKENS + 1)
        logits, states = lax.fori_loop(0, levels, process_depth, (logits, state.processors))
        state = state._replace(processors=states)
    choice, state = choose(logits, raw, state, settings, mask, processors, inputs)

    is_rejected = (choice.is_span | choice.has_failed)[parent] | (
        choice.tokens[parent, 0] != drafts.token
    )
    is_accepted = ~(is_before & is_rejected).any(1)
    return choice, state, is_accepted, is_accepted & ~(is_child & is_accepted).any(1)


def _after_drafts(
    state: SamplerState, settings: SamplerSettings, drafts: DraftRows, is_before: jax.Array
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
