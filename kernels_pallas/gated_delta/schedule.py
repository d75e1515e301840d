"""Divides a step's tokens between the two forms of the rule, once for all layers.

The recurrent form takes one token at a time, and suits decoding. The chunked form takes 64, as
matrix products.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from callwright.kernels_pallas.common.weight import pad_axis, round_up
from callwright.kernels_pallas.gated_delta import DeltaInputs, StateLayout

CHUNK = 64


class Visits(NamedTuple):
    """int32 [visits]. In order, each takes the state on from the one before, or from a slot."""

    in_use: jax.Array  # [1] how many are real; they come first
    slots: jax.Array
    loads: jax.Array  # whether it starts from its slot
    stores: jax.Array  # whether its slot takes the state that it leaves
    starts: jax.Array  # its tokens, which lie within one chunk
    ends: jax.Array


class Chunked(NamedTuple):
    visits: Visits
    is_taken: jax.Array  # [tokens]
    visit_of_token: jax.Array  # [tokens] equal for the tokens of one visit, and for no others


class Schedule(NamedTuple):
    layout: StateLayout
    starts: jax.Array  # [rows] the index of each row's first token
    offsets: jax.Array  # [tokens] each token's place within its row
    recurrent: Visits
    recurrent_visit: jax.Array  # [tokens] or -1
    chunked: Chunked | None

    @property
    def is_real(self) -> jax.Array:
        return self.layout.sequences < len(self.layout.slots)


_Pair = tuple[jax.Array, jax.Array]
GatedDelta = Callable[[DeltaInputs, jax.Array, jax.Array, Schedule], _Pair]
Recur = Callable[[DeltaInputs, Visits, jax.Array, jax.Array], _Pair]
"""(a token for each visit, visits, states, layer) -> [visits, heads, value size], states."""
Scan = Callable[[DeltaInputs, Chunked, jax.Array, jax.Array], _Pair]
"""(whole chunks of tokens, chunked, states, layer) -> [tokens, heads, value size], states."""


def schedule_of(layout: StateLayout) -> Schedule:
    tokens, rows = len(layout.sequences), len(layout.slots)
    lengths, offsets = layout.of_token(layout.lengths), layout.offsets
    is_small = tokens <= CHUNK
    is_short = lengths > 0 if is_small else lengths == 1
    recurrent = _visits(layout, is_short, is_short, tokens if is_small else min(rows, tokens))
    chunked = None
    if not is_small:
        is_long, at_commit = lengths > 1, offsets == layout.of_token(layout.committed)
        begins = (offsets == 0) | at_commit | (jnp.arange(tokens) % CHUNK == 0) | ~is_long
        visits = _visits(layout, is_long, begins, min(tokens, -(-tokens // CHUNK) + 2 * rows))
        chunked = Chunked(visits, is_long, whole_chunks(jnp.cumsum(begins)))
    recurrent_visit = jnp.where(is_short, jnp.cumsum(is_short) - 1, -1)
    return Schedule(layout, layout.starts, offsets, recurrent, recurrent_visit, chunked)


def run_both(
    recur: Recur,
    scan: Scan,
    inputs: DeltaInputs,
    states: jax.Array,
    layer: jax.Array,
    schedule: Schedule,
    **options: Any,
) -> _Pair:
    """`gated_delta`, from its two forms. Each is given the `options`."""
    visits, own = schedule.recurrent, schedule.recurrent_visit
    chosen = with_all_heads(jax.tree.map(lambda part: part[visits.starts], inputs))
    stepped, states = recur(chosen, visits, states, layer, **options)
    outputs = jnp.where(own[:, None, None] >= 0, stepped[own], 0)
    if chunked := schedule.chunked:
        padded = jax.tree.map(whole_chunks, inputs)
        scanned, states = scan(padded, chunked, states, layer, **options)
        outputs = jnp.where(chunked.is_taken[:, None, None], scanned[: len(own)], outputs)
    return outputs, states


def with_all_heads(inputs: DeltaInputs) -> DeltaInputs:
    sharing = inputs.values.shape[1] // inputs.keys.shape[1]
    queries, keys = (jnp.repeat(part, sharing, axis=1) for part in inputs[:2])
    return inputs._replace(queries=queries, keys=keys)


def whole_chunks(part: jax.Array) -> jax.Array:
    return pad_axis(part, 0, round_up(len(part), CHUNK))


def _visits(layout: StateLayout, is_taken: jax.Array, begins: jax.Array, most: int) -> Visits:
    tokens = len(is_taken)
    count = (is_taken & begins).sum()
    (starts,) = jnp.nonzero(is_taken & begins, size=most, fill_value=0)
    starts = starts[jnp.clip(jnp.arange(most), 0, jnp.maximum(count - 1, 0))]
    boundaries = jnp.where(begins | ~is_taken, jnp.arange(tokens), tokens)
    ends = lax.cummin(jnp.append(boundaries[1:], tokens), reverse=True)[starts]
    offsets = layout.offsets
    stores = offsets[ends - 1] + 1 == layout.of_token(layout.committed)[starts]
    stores &= count > 0
    fields = (
        count[None],
        layout.of_token(layout.slots)[starts],
        offsets[starts] == 0,
        stores,
        starts,
        ends,
    )
    return Visits(*(field.astype(jnp.int32) for field in fields))
