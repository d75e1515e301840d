"""Divides a step's tokens between the two forms of the rule, and prepares each form's operands.

The recurrent form takes one token at a time, and suits decoding. The chunked form takes 64, as
matrix products. All of it that does not need the state is done here, for every chunk at once.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from callwright.kernels_pallas.gated_delta import DeltaInputs, StateLayout
from callwright.kernels_pallas.weight import pad_axis, round_up

CHUNK = 64


class Visits(NamedTuple):
    """int32 [visits]. In order, each takes the state on from the one before, or from a slot."""

    in_use: jax.Array  # [1] how many are real; they come first
    slots: jax.Array
    loads: jax.Array  # whether it starts from its slot
    stores: jax.Array  # whether its slot takes the state that it leaves
    starts: jax.Array  # its tokens, which lie within one chunk
    ends: jax.Array


class Chunks(NamedTuple):
    """[chunks, heads, ...]. With the state S [value, key] that a visit starts from:

    updates = values - S @ erasers.T        (only the visit's own columns)
    outputs = S @ queries.T + updates @ mixing.T
    S = decay * S + updates @ keys
    """

    values: jax.Array  # [value size, CHUNK]
    erasers: jax.Array  # [CHUNK, key size]
    queries: jax.Array  # [CHUNK, key size]
    mixing: jax.Array  # [CHUNK, CHUNK]
    keys: jax.Array  # [CHUNK, key size]


Recur = Callable[[DeltaInputs, Visits, jax.Array, jax.Array], tuple[jax.Array, jax.Array]]
"""(a token for each visit, visits, states, layer) -> [visits, heads, value size], states."""
Scan = Callable[[Chunks, jax.Array, Visits, jax.Array, jax.Array], tuple[jax.Array, jax.Array]]
"""(chunks, decays [visits, heads], visits, states, layer) -> outputs like `values`, states."""


def run_both(
    recur: Recur,
    scan: Scan,
    inputs: DeltaInputs,
    states: jax.Array,
    layer: jax.Array,
    layout: StateLayout,
    **options: Any,
) -> tuple[jax.Array, jax.Array]:
    """`gated_delta`, from its two forms. Each is given the `options`."""
    tokens, rows = len(inputs.values), len(layout.slots)
    lengths = layout.of_token(layout.lengths)
    is_small = tokens <= CHUNK
    is_short = lengths > 0 if is_small else lengths == 1
    visits = _visits(layout, is_short, is_short, tokens if is_small else min(rows, tokens))
    chosen = _with_all_heads(jax.tree.map(lambda part: part[visits.starts], inputs))
    stepped, states = recur(chosen, visits, states, layer, **options)
    outputs = jnp.where(is_short[:, None, None], stepped[jnp.cumsum(is_short) - 1], 0)
    if is_small:
        return outputs, states

    offsets, is_long = layout.offsets, lengths > 1
    at_commit = offsets == layout.of_token(layout.committed)
    begins = (offsets == 0) | at_commit | (jnp.arange(tokens) % CHUNK == 0) | ~is_long
    visits = _visits(layout, is_long, begins, min(tokens, -(-tokens // CHUNK) + 2 * rows))
    chunks, decayed = _prepare(_with_all_heads(inputs), jnp.cumsum(begins))
    scanned, states = scan(chunks, decayed[visits.ends - 1], visits, states, layer, **options)
    scanned = scanned.transpose(0, 3, 1, 2).reshape(-1, *outputs.shape[1:])[:tokens]
    return jnp.where(is_long[:, None, None], scanned, outputs), states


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


def _with_all_heads(inputs: DeltaInputs) -> DeltaInputs:
    sharing = inputs.values.shape[1] // inputs.keys.shape[1]
    queries, keys = (jnp.repeat(part, sharing, axis=1) for part in inputs[:2])
    return inputs._replace(queries=queries, keys=keys)


def _prepare(inputs: DeltaInputs, visit_of_token: jax.Array) -> tuple[Chunks, jax.Array]:
    """Also returns [tokens, heads]: the decay since each token's visit began."""

    def chunked(part: jax.Array) -> jax.Array:
        part = pad_axis(part, 0, round_up(len(part), CHUNK))
        return part.reshape(-1, CHUNK, *part.shape[1:]).swapaxes(1, 2)

    def product(left: jax.Array, right: jax.Array) -> jax.Array:
        return jnp.matmul(left, right, precision=lax.Precision.HIGHEST)

    queries, keys, values, log_decays, rates = map(chunked, inputs)
    visit, index = chunked(visit_of_token[:, None]), jnp.arange(CHUNK)
    is_together = visit[..., :, None] == visit[..., None, :]
    is_earlier, is_not_later = index[:, None] > index, index[:, None] >= index
    # Summed for each pair: a difference of two running sums would lose the small ones.
    steps = jnp.where(is_together & is_earlier, log_decays[..., :, None], 0)
    between = jnp.where(is_together & is_not_later, jnp.exp(product(is_not_later * 1.0, steps)), 0)
    since_start = jnp.exp(
        jnp.where(is_together & is_not_later, log_decays[..., None, :], 0).sum(-1)
    )
    until_end = jnp.exp(steps.sum(-2))

    overlaps = rates[..., None] * product(keys, keys.mT) * between * is_earlier

    def doubled(level: jax.Array, inverse: jax.Array) -> jax.Array:
        joins = (index[:, None] ^ index) >> level == 1
        return inverse - product(product(inverse, overlaps * joins), inverse)

    # (I + overlaps)^-1, doubling the blocks on its diagonal. A power series would overflow.
    inverse = jnp.eye(CHUNK) - overlaps * (index[:, None] // 2 == index // 2)
    inverse = lax.fori_loop(1, CHUNK.bit_length() - 1, doubled, inverse)
    inverse *= rates[..., None, :]
    chunks = Chunks(
        values=product(inverse, values).mT,
        erasers=product(inverse, keys * since_start[..., None]),
        queries=queries * since_start[..., None],
        mixing=product(queries, keys.mT) * between,
        keys=keys * until_end[..., None],
    )
    return chunks, since_start.swapaxes(1, 2).reshape(-1, values.shape[1])
