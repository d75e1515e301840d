"""A Gated DeltaNet layer of a small step for Hopper GPUs, in one launch.

A block serves one sequence's key head and the value heads that share it, so each channel of the
convolution has one owner. It works in three phases, which pass their results through memory.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from callwright.kernels_pallas.delta_net import UNIT_EPSILON, DeltaState, DeltaWeights, Projected
from callwright.kernels_pallas.gated_delta.gpu import advance_state
from callwright.kernels_pallas.gated_delta.schedule import Schedule
from callwright.kernels_pallas.hopper import (
    PER_COLUMN,
    PER_ROW,
    WGMMA_ROWS,
    joined,
    launch,
    load,
    sigmoid,
    unravel,
)


class _Buffers(NamedTuple):
    queries_and_keys: Any  # [2, rows, key heads, key size]
    values: Any  # [rows, heads, value size]; the delta rule's outputs then take their place
    result: Any


class _Sequence(NamedTuple):
    layer: jax.Array
    slot: jax.Array
    start: jax.Array
    end: jax.Array
    last_committed: jax.Array


def delta_net(
    projected: Projected,
    weights: DeltaWeights,
    state: DeltaState,
    layer: jax.Array,
    schedule: Schedule,
    **options: Any,
) -> tuple[jax.Array, DeltaState]:
    rows, layout = len(projected.mixed), schedule.layout
    *_, heads, value_size, key_size = state.matrices.shape
    state_refs = [jax.new_ref(part) for part in state]
    per_sequence = layout.slots, schedule.starts, layout.lengths, layout.committed
    buffers = launch(
        "delta_net",
        [(len(layout.slots) * weights.key_heads, _work)],
        (projected, weights, state_refs, layer[None], per_sequence),
        _Buffers(
            jax.ShapeDtypeStruct((2, rows, weights.key_heads, key_size), jnp.float32),
            jax.ShapeDtypeStruct((rows, heads, value_size), jnp.float32),
            jax.ShapeDtypeStruct(projected.gates.shape, weights.dtype),
        ),
        **options,
    )
    return buffers.result, DeltaState(*map(jax.freeze, state_refs))


def _work(block: jax.Array, refs: Any, buffers: _Buffers) -> None:
    projected, weights, (matrices_ref, recent_ref), layer_ref, per_sequence = refs
    row, key_head = unravel(block, weights.key_heads)
    slot, start, length, committed = (ref[row] for ref in per_sequence)
    own = _Sequence(layer_ref[0], slot, start, start + length, start + committed - 1)
    sharing, key_size = matrices_ref.shape[2] // weights.key_heads, weights.key_size

    def unit(kind: int, token: jax.Array, x: jax.Array) -> None:
        x *= lax.rsqrt((x * x).sum() + UNIT_EPSILON) * (1 if kind else key_size**-0.5)
        buffers.queries_and_keys[kind, token, key_head] = joined([x], matrices_ref.shape[4])

    def value(rank: int, token: jax.Array, x: jax.Array) -> None:
        buffers.values[token, key_head * sharing + rank] = joined([x], matrices_ref.shape[3])

    @pl.when(length > 0)
    def _() -> None:
        size, first_value = weights.value_size, 2 * weights.key_heads * key_size
        groups = [((n * weights.key_heads + key_head) * key_size, key_size) for n in (0, 1)]
        groups += [(first_value + (key_head * sharing + n) * size, size) for n in range(sharing)]

        def emit(token: jax.Array, results: list[jax.Array]) -> None:
            for index, x in enumerate(results):
                unit(index, token, x) if index < 2 else value(index - 2, token, x)

        _convolve(projected.mixed, weights.taps, recent_ref, own, groups, emit)

        @pl.loop(key_head * sharing, (key_head + 1) * sharing)
        def _(head: jax.Array) -> None:
            _recur(projected, weights, matrices_ref, own, key_head, head, buffers)
            _normalize(projected.gates, weights, own, head, buffers)


def _convolve(
    mixed_ref: Any, taps_ref: Any, recent_ref: Any, own: _Sequence, groups: Any, emit: Any
) -> None:
    """`groups` are the (first channel, size) of each head. `emit` gets their results."""
    _, count, channels = taps_ref.shape

    def recent(age: int, first: jax.Array, size: int) -> Any:
        return recent_ref.at[own.layer, own.slot, pl.ds(age * channels + first, size)]

    taps = [[load(taps_ref.at[own.layer, n, pl.ds(*one)]) for n in range(count)] for one in groups]

    def step(token: jax.Array, windows: list[list[jax.Array]]) -> list[list[jax.Array]]:
        inputs = (load(mixed_ref.at[token, pl.ds(*one)]).astype(recent_ref.dtype) for one in groups)
        windows = [[*old, x.astype(jnp.float32)] for old, x in zip(windows, inputs, strict=True)]
        totals = [sum(map(jnp.multiply, *pair)) for pair in zip(taps, windows, strict=True)]
        emit(token, [total * sigmoid(total) for total in totals])

        @pl.when(token == own.last_committed)
        def _() -> None:
            for group, window in zip(groups, windows, strict=True):
                for age, x in enumerate(window[1:]):
                    recent(age, *group)[...] = x.astype(recent_ref.dtype)

        return [window[1:] for window in windows]

    windows = [[load(recent(age, *group)) for age in range(count - 1)] for group in groups]
    lax.fori_loop(own.start, own.end, step, windows)


def _recur(
    projected: Any,
    weights: Any,
    matrices_ref: Any,
    own: _Sequence,
    key_head: jax.Array,
    head: jax.Array,
    buffers: _Buffers,
) -> None:
    forgetting = jnp.exp(weights.log_forgetting[own.layer, head])

    @pl.loop(0, matrices_ref.shape[3] // WGMMA_ROWS)
    def _(part: jax.Array) -> None:
        rows = pl.ds(part * WGMMA_ROWS, WGMMA_ROWS)
        stored_ref = matrices_ref.at[own.layer, own.slot, head, rows]

        def step(token: jax.Array, state: jax.Array) -> jax.Array:
            time_step = projected.time_steps[token, head] + weights.time_step_bias[own.layer, head]
            query, key = (
                load(buffers.queries_and_keys.at[n, token, key_head], PER_COLUMN) for n in (0, 1)
            )
            value_ref = buffers.values.at[token, head, rows]
            decay = jnp.exp(-forgetting * _softplus(time_step))
            rate, value = sigmoid(projected.rates[token, head]), load(value_ref, PER_ROW)
            state, value_ref[...] = advance_state(state, query, key, value, decay, rate)

            @pl.when(token == own.last_committed)
            def _() -> None:
                stored_ref[...] = state

            return state

        lax.fori_loop(own.start, own.end, step, load(stored_ref))


def _normalize(
    gates_ref: Any, weights: Any, own: _Sequence, head: jax.Array, buffers: _Buffers
) -> None:
    size, norm = weights.value_size, weights.norm

    @pl.loop(own.start, own.end)
    def _(token: jax.Array) -> None:
        place = token, pl.ds(head * size, size)
        x, gate = load(buffers.values.at[token, head, :size]), load(gates_ref.at[place])
        x *= lax.rsqrt((x * x).sum() / size + norm.epsilon)
        x *= (load(norm.scales.at[own.layer]) + norm.offset) * sigmoid(gate)
        buffers.result[place] = (x * gate if weights.gate == "silu" else x).astype(weights.dtype)


def _softplus(x: jax.Array) -> jax.Array:
    """Mosaic has no log1p, so for a small argument it takes the series."""
    small = jnp.exp(-jnp.abs(x))
    series = small * (1 - small * (1 / 2 - small / 3))
    return jnp.maximum(x, 0) + jnp.where(small < 0.01, series, jnp.log(1 + small))
