"""The gated delta rule for Hopper GPUs. A block keeps 64 rows of one head's state in registers."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from callwright.kernels_pallas.common.hopper import (
    PER_COLUMN,
    PER_ROW,
    WGMMA_ROWS,
    across,
    down,
    launch,
    load,
    unravel,
)
from callwright.kernels_pallas.gated_delta import DeltaInputs
from callwright.kernels_pallas.gated_delta.chunked_gpu import scan
from callwright.kernels_pallas.gated_delta.schedule import Schedule, whole_chunks

HEAD_ALIGNMENT = 64

_Pair = tuple[jax.Array, jax.Array]


def advance_state(
    state: jax.Array,
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    decay: jax.Array,
    rate: jax.Array,
) -> _Pair:
    """Inside a kernel: 64 rows of a state after one token, and their outputs."""
    state, keys = state * decay, down(key, state)
    state += across(rate * (value - (state * keys).sum(axis=1)), state) * keys
    return state, (state * down(query, state)).sum(axis=1)


def gated_delta(
    inputs: DeltaInputs, states: jax.Array, layer: jax.Array, schedule: Schedule, **options: Any
) -> _Pair:
    """Each form reads its own tokens where they lie, and writes their outputs into one array."""
    (tokens, heads, value_size), visits = inputs.values.shape, schedule.recurrent
    inputs = jax.tree.map(whole_chunks, inputs) if schedule.chunked else inputs
    states_ref = jax.new_ref(states)
    outputs = launch(
        "gated_delta_recurrent",
        [(len(visits.slots) * heads * value_size // WGMMA_ROWS, _visit_sequence)],
        (inputs, visits, states_ref, layer[None]),
        jax.ShapeDtypeStruct(inputs.values.shape, jnp.float32),
        **options,
    )
    if schedule.chunked:
        outputs = scan(inputs, schedule.chunked, states_ref, layer, outputs, **options)
    return outputs[:tokens], jax.freeze(states_ref)


def _visit_sequence(block: jax.Array, refs: Any, out_ref: Any) -> None:
    """A sequence's first visit makes all its visits."""
    inputs, visits, states_ref, layer_ref = refs
    (count,), (heads, value_size) = visits.slots.shape, out_ref.shape[1:]
    first, head, part = unravel(block, heads, value_size // WGMMA_ROWS)
    rows = pl.ds(part * WGMMA_ROWS, WGMMA_ROWS)

    def continues(visit: jax.Array) -> Any:
        return (visit < visits.in_use[0]) & (visits.loads[jnp.minimum(visit, count - 1)] == 0)

    @pl.when((first < visits.in_use[0]) & (visits.loads[first] == 1))
    def _() -> None:
        stored_ref = states_ref.at[layer_ref[0], visits.slots[first], head, rows]

        def advance(visit: jax.Array, state: jax.Array) -> jax.Array:
            token, key_head = visits.starts[visit], lax.div(head, heads // inputs.keys.shape[1])
            query, key = (load(ref.at[token, key_head], PER_COLUMN) for ref in inputs[:2])
            value = load(inputs.values.at[token, head, rows], PER_ROW)
            decay, rate = jnp.exp(inputs.log_decays[token, head]), inputs.rates[token, head]
            state, out_ref[token, head, rows] = advance_state(state, query, key, value, decay, rate)

            @pl.when(visits.stores[visit] == 1)
            def _() -> None:
                stored_ref[...] = state

            return state

        end = lax.while_loop(continues, lambda visit: visit + 1, first + 1)
        lax.fori_loop(first, end, advance, load(stored_ref))
