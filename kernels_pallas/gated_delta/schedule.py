"""Divides a step's tokens between the two forms of the delta rule, once for all layers.

The recurrent form takes one token at a time, and is for decoding. The chunked form takes 64, as
matrix products. Sequences are packed without padding, so a chunk may hold parts of several. Either
form works through "segments": runs of one sequence's tokens that end at the edge of a chunk, at the
end of the sequence, or where its state is to be stored. A recurrent segment is a single token.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from callwright.kernels_pallas.common.weight import pad_axis, round_up
from callwright.kernels_pallas.gated_delta import DeltaInputs, StateLayout

CHUNK = 64


class Segments(NamedTuple):
    """Each field is int32 [segments]. A segment continues from the one before, unless it loads."""

    in_use: jax.Array  # [1] how many are real; they come first
    slots: jax.Array
    loads: jax.Array  # whether it starts from the state in its slot
    stores: jax.Array  # whether its final state is stored in its slot
    starts: jax.Array  # the range of its tokens
    ends: jax.Array


class Chunked(NamedTuple):
    segments: Segments
    is_taken: jax.Array  # [tokens] whether the chunked form computes it
    segment_of_token: jax.Array  # [tokens] equal for the tokens of one segment, and for no others


class Schedule(NamedTuple):
    layout: StateLayout
    starts: jax.Array  # [rows] the index of each row's first token
    offsets: jax.Array  # [tokens] each token's place within its row
    recurrent: Segments
    recurrent_segment: jax.Array  # [tokens] -1 for a token that the chunked form computes
    chunked: Chunked | None

    @property
    def is_real(self) -> jax.Array:
        return self.layout.sequences < len(self.layout.slots)


_Pair = tuple[jax.Array, jax.Array]
GatedDelta = Callable[[DeltaInputs, jax.Array, jax.Array, Schedule], _Pair]
RecurrentForm = Callable[[DeltaInputs, Segments, jax.Array, jax.Array], _Pair]
"""(a token for each segment, segments, states, layer) -> [segments, heads, value size], states."""
ChunkedForm = Callable[[DeltaInputs, Chunked, jax.Array, jax.Array], _Pair]
"""(whole chunks of tokens, chunked, states, layer) -> [tokens, heads, value size], states."""


def schedule_of(layout: StateLayout) -> Schedule:
    tokens, rows = len(layout.sequences), len(layout.slots)
    lengths, offsets = layout.of_token(layout.lengths), layout.offsets
    is_decode = tokens <= CHUNK
    is_short = lengths > 0 if is_decode else lengths == 1
    recurrent = _segments(layout, is_short, is_short, tokens if is_decode else min(rows, tokens))
    chunked = None
    if not is_decode:
        is_long, at_commit = lengths > 1, offsets == layout.of_token(layout.committed)
        begins = (offsets == 0) | at_commit | (jnp.arange(tokens) % CHUNK == 0) | ~is_long
        segments = _segments(layout, is_long, begins, min(tokens, -(-tokens // CHUNK) + 2 * rows))
        chunked = Chunked(segments, is_long, whole_chunks(jnp.cumsum(begins)))
    recurrent_segment = jnp.where(is_short, jnp.cumsum(is_short) - 1, -1)
    return Schedule(layout, layout.starts, offsets, recurrent, recurrent_segment, chunked)


def run_both_forms(
    recur: RecurrentForm,
    scan: ChunkedForm,
    inputs: DeltaInputs,
    states: jax.Array,
    layer: jax.Array,
    schedule: Schedule,
    **options: Any,
) -> _Pair:
    """`gated_delta`, from its two forms. Each is given the `options`."""
    segments, own = schedule.recurrent, schedule.recurrent_segment
    chosen = with_all_heads(jax.tree.map(lambda part: part[segments.starts], inputs))
    stepped, states = recur(chosen, segments, states, layer, **options)
    outputs = jnp.where(own[:, None, None] >= 0, stepped[own], 0)
    if chunked := schedule.chunked:
        padded = jax.tree.map(whole_chunks, inputs)
        scanned, states = scan(padded, chunked, states, layer, **options)
        outputs = jnp.where(chunked.is_taken[:, None, None], scanned[: len(own)], outputs)
    return outputs, states


def with_all_heads(inputs: DeltaInputs) -> DeltaInputs:
    """Repeat the queries and keys for each value head."""
    sharing = inputs.values.shape[1] // inputs.keys.shape[1]
    queries, keys = (jnp.repeat(part, sharing, axis=1) for part in inputs[:2])
    return inputs._replace(queries=queries, keys=keys)


def whole_chunks(part: jax.Array) -> jax.Array:
    return pad_axis(part, 0, round_up(len(part), CHUNK))


def _segments(layout: StateLayout, is_taken: jax.Array, begins: jax.Array, most: int) -> Segments:
    """From two masks [tokens]: the tokens of this form, and those that begin a segment."""
    tokens = len(is_taken)
    count = (is_taken & begins).sum()
    (starts,) = jnp.nonzero(is_taken & begins, size=most, fill_value=0)
    starts = starts[jnp.clip(jnp.arange(most), 0, jnp.maximum(count - 1, 0))]
    boundaries = jnp.where(begins | ~is_taken, jnp.arange(tokens), tokens)
    ends = lax.cummin(jnp.append(boundaries[1:], tokens), reverse=True)[starts]
    offsets = layout.offsets
    stores = offsets[ends - 1] + 1 == layout.of_token(layout.committed)[starts]
    stores &= count > 0
    slots, loads = layout.of_token(layout.slots)[starts], offsets[starts] == 0
    fields = count[None], slots, loads, stores, starts, ends
    return Segments(*(field.astype(jnp.int32) for field in fields))
