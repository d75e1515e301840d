"""The gated delta rule for GPUs. A block keeps 64 rows of one head's state in registers."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from callwright.kernels_pallas.common import mosaic
from callwright.kernels_pallas.common.mosaic import MMA_ROWS, PER_COLUMN, PER_ROW, load
from callwright.kernels_pallas.gated_delta import DeltaInputs
from callwright.kernels_pallas.gated_delta.chunked_gpu import scan
from callwright.kernels_pallas.gated_delta.schedule import Schedule, whole_chunks

HEAD_ALIGNMENT = 64

_Pair = tuple[jax.Array, jax.Array]


def advance_state(
    state: jax.Array,  # [64, key size]
    query: jax.Array,  # [key size]
    key: jax.Array,  # [key size]
    value: jax.Array,  # [64]
    decay: jax.Array,
    rate: jax.Array,
) -> _Pair:
    """Inside a kernel: 64 rows of a state after one token, and their outputs."""
    state, keys = state * decay, mosaic.broadcast_row(key, state)
    state += mosaic.broadcast_column(rate * (value - (state * keys).sum(axis=1)), state) * keys
    return state, (state * mosaic.broadcast_row(query, state)).sum(axis=1)


def gated_delta(
    inputs: DeltaInputs, states: jax.Array, layer: jax.Array, schedule: Schedule, **options: Any
) -> _Pair:
    """Nothing is gathered: each form reads its tokens in place and fills in their outputs."""
    (tokens, heads, value_size), segments = inputs.values.shape, schedule.recurrent
    inputs = jax.tree.map(whole_chunks, inputs) if schedule.chunked else inputs
    states_ref = jax.new_ref(states)
    outputs = mosaic.launch(
        "gated_delta_recurrent",
        [(len(segments.slots) * heads * value_size // MMA_ROWS, _recurrent)],
        (inputs, segments, states_ref, layer[None]),
        jax.ShapeDtypeStruct(inputs.values.shape, jnp.float32),
        **options,
    )
    if schedule.chunked:
        outputs = scan(inputs, schedule.chunked, states_ref, layer, outputs, **options)
    return outputs[:tokens], jax.freeze(states_ref)


def _recurrent(block: jax.Array, refs: Any, out_ref: Any) -> None:
    """The block of a sequence's first segment runs all its segments. The others do nothing."""
    inputs, segments, states_ref, layer_ref = refs
    (count,), (heads, value_size) = segments.slots.shape, out_ref.shape[1:]
    first, head, part = mosaic.unravel(block, heads, value_size // MMA_ROWS)
    rows = pl.ds(part * MMA_ROWS, MMA_ROWS)

    def continues(segment: jax.Array) -> Any:
        loads = segments.loads[jnp.minimum(segment, count - 1)]
        return (segment < segments.in_use[0]) & (loads == 0)

    @pl.when((first < segments.in_use[0]) & (segments.loads[first] == 1))
    def _() -> None:
        stored_ref = states_ref.at[layer_ref[0], segments.slots[first], head, rows]

        def advance(segment: jax.Array, state: jax.Array) -> jax.Array:
            token, key_head = segments.starts[segment], lax.div(head, heads // inputs.keys.shape[1])
            query, key = (load(ref.at[token, key_head], PER_COLUMN) for ref in inputs[:2])
            value = load(inputs.values.at[token, head, rows], PER_ROW)
            decay, rate = jnp.exp(inputs.log_decays[token, head]), inputs.rates[token, head]
            state, out_ref[token, head, rows] = advance_state(state, query, key, value, decay, rate)

            @pl.when(segments.stores[segment] == 1)
            def _() -> None:
                stored_ref[...] = state

            return state

        end = lax.while_loop(continues, lambda segment: segment + 1, first + 1)
        lax.fori_loop(first, end, advance, load(stored_ref))
