"""The gated delta rule in plain JAX."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from callwright.kernels_pallas.gated_delta import DeltaInputs
from callwright.kernels_pallas.gated_delta.chunks import Chunks, scan_prepared
from callwright.kernels_pallas.gated_delta.schedule import CHUNK, Schedule, Visits, run_both

HEAD_ALIGNMENT = 1

_Pair = tuple[jax.Array, jax.Array]


def gated_delta(
    inputs: DeltaInputs, states: jax.Array, layer: jax.Array, schedule: Schedule, *, platform: str
) -> _Pair:
    del platform
    return run_both(
        _recur, functools.partial(scan_prepared, _scan), inputs, states, layer, schedule
    )


def _recur(inputs: DeltaInputs, visits: Visits, states: jax.Array, layer: jax.Array) -> _Pair:
    def advance(visit: jax.Array, state: jax.Array, outputs: jax.Array) -> _Pair:
        query, key, value, log_decay, rate = (part[visit] for part in inputs)
        state *= jnp.exp(log_decay)[:, None, None]
        update = rate[:, None] * (value - (state * key[:, None]).sum(-1))
        state += update[..., None] * key[:, None]
        return state, outputs.at[visit].set((state * query[:, None]).sum(-1))

    return _visit_all(advance, jnp.zeros_like(inputs.values), visits, states, layer)


def _scan(
    chunks: Chunks, decays: jax.Array, visits: Visits, states: jax.Array, layer: jax.Array
) -> _Pair:
    def product(left: jax.Array, right: jax.Array) -> jax.Array:
        return jnp.matmul(left, right, precision=lax.Precision.HIGHEST)

    def advance(visit: jax.Array, state: jax.Array, outputs: jax.Array) -> _Pair:
        index = visits.starts[visit] // CHUNK
        values, erasers, queries, mixing, keys = (part[index] for part in chunks)
        tokens = index * CHUNK + jnp.arange(CHUNK)
        is_own = (visits.starts[visit] <= tokens) & (tokens < visits.ends[visit])
        updates = jnp.where(is_own, values - product(state, erasers.mT), 0)
        output = product(state, queries.mT) + product(updates, mixing.mT)
        state = decays[visit][:, None, None] * state + product(updates, keys)
        return state, outputs.at[index].set(jnp.where(is_own, output, outputs[index]))

    return _visit_all(advance, jnp.zeros_like(chunks.values), visits, states, layer)


def _visit_all(
    advance: Callable[[jax.Array, jax.Array, jax.Array], _Pair],
    outputs: jax.Array,
    visits: Visits,
    states: jax.Array,
    layer: jax.Array,
) -> _Pair:
    def step(visit: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        state, outputs, states = carry
        place = layer, visits.slots[visit]
        # Read out before the write below, or XLA would keep the old array by copying all of it.
        stored = lax.optimization_barrier(states[place])
        state, outputs = advance(visit, jnp.where(visits.loads[visit], stored, state), outputs)
        return state, outputs, states.at[place].set(jnp.where(visits.stores[visit], state, stored))

    start = jnp.zeros(states.shape[2:]), outputs, states
    _, outputs, states = lax.fori_loop(0, visits.in_use[0], step, start)
    return outputs, states
