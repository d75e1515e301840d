"""The gated delta rule in plain JAX."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from callwright.kernels_pallas.gated_delta import DeltaInputs
from callwright.kernels_pallas.gated_delta.chunks import PreparedChunks, matmul, scan_prepared
from callwright.kernels_pallas.gated_delta.schedule import CHUNK, Schedule, Segments, run_both_forms

HEAD_ALIGNMENT = 1

_Pair = tuple[jax.Array, jax.Array]


def gated_delta(
    inputs: DeltaInputs, states: jax.Array, layer: jax.Array, schedule: Schedule
) -> _Pair:
    chunked = functools.partial(scan_prepared, _chunked)
    return run_both_forms(_recurrent, chunked, inputs, states, layer, schedule)


def _recurrent(
    inputs: DeltaInputs, segments: Segments, states: jax.Array, layer: jax.Array
) -> _Pair:
    def advance(segment: jax.Array, state: jax.Array, outputs: jax.Array) -> _Pair:
        query, key, value, log_decay, rate = (part[segment] for part in inputs)
        state *= jnp.exp(log_decay)[:, None, None]
        update = rate[:, None] * (value - (state * key[:, None]).sum(-1))
        state += update[..., None] * key[:, None]
        return state, outputs.at[segment].set((state * query[:, None]).sum(-1))

    return _run_segments(advance, jnp.zeros_like(inputs.values), segments, states, layer)


def _chunked(
    chunks: PreparedChunks,
    decays: jax.Array,
    segments: Segments,
    states: jax.Array,
    layer: jax.Array,
) -> _Pair:
    def advance(segment: jax.Array, state: jax.Array, outputs: jax.Array) -> _Pair:
        index = segments.starts[segment] // CHUNK
        values, erasers, queries, mixing, keys = (part[index] for part in chunks)
        tokens = index * CHUNK + jnp.arange(CHUNK)
        is_own = (segments.starts[segment] <= tokens) & (tokens < segments.ends[segment])
        updates = jnp.where(is_own, values - matmul(state, erasers.mT), 0)
        output = matmul(state, queries.mT) + matmul(updates, mixing.mT)
        state = decays[segment][:, None, None] * state + matmul(updates, keys)
        return state, outputs.at[index].set(jnp.where(is_own, output, outputs[index]))

    return _run_segments(advance, jnp.zeros_like(chunks.values), segments, states, layer)


def _run_segments(
    advance: Callable[[jax.Array, jax.Array, jax.Array], _Pair],
    outputs: jax.Array,
    segments: Segments,
    states: jax.Array,
    layer: jax.Array,
) -> _Pair:
    def step(segment: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        state, outputs, states = carry
        place = layer, segments.slots[segment]
        # Read out before the write below, or XLA would keep the old array by copying all of it.
        stored = lax.optimization_barrier(states[place])
        state = jnp.where(segments.loads[segment], stored, state)
        state, outputs = advance(segment, state, outputs)
        stored = jnp.where(segments.stores[segment], state, stored)
        return state, outputs, states.at[place].set(stored)

    start = jnp.zeros(states.shape[2:]), outputs, states
    _, outputs, states = lax.fori_loop(0, segments.in_use[0], step, start)
    return outputs, states
