"""A Gated DeltaNet layer for GPUs. In a decode step it is one launch.

A block serves one key head of one sequence. It runs the convolution, the recurrent form of the
delta rule and the gated RMSNorm in turn, and passes results between them through global memory.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from callwright.kernels_pallas.common import mosaic
from callwright.kernels_pallas.common.mosaic import MMA_ROWS, PER_COLUMN, PER_ROW, load
from callwright.kernels_pallas.common.operands import MAX_DECODE_TOKENS
from callwright.kernels_pallas.delta_net import DeltaState, DeltaWeights, Projected, prefill_gpu
from callwright.kernels_pallas.delta_net.stages_gpu import ConvChannels, Window, gated_norm
from callwright.kernels_pallas.gated_delta.gpu import advance_state
from callwright.kernels_pallas.gated_delta.schedule import GatedDelta, Schedule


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
    *,
    rule: GatedDelta,
    **options: Any,
) -> tuple[jax.Array, DeltaState]:  # [rows, heads * value size]
    rows, layout = len(projected.mixed), schedule.layout
    if rows > MAX_DECODE_TOKENS:
        return prefill_gpu.delta_net(projected, weights, state, layer, schedule, rule, **options)
    state_refs = [jax.new_ref(part) for part in state]
    per_sequence = layout.slots, schedule.starts, layout.lengths, layout.committed
    result = jax.ShapeDtypeStruct(projected.gates.shape, weights.dtype)
    _, result = mosaic.launch(
        "delta_net",
        [(len(layout.slots) * weights.key_heads, _decode)],
        (projected, weights, state_refs, layer[None], per_sequence),
        (prefill_gpu.head_buffers(rows, weights, state), result),
        **options,
    )
    return jnp.asarray(result), DeltaState(*map(jax.freeze, state_refs))


def _decode(block: jax.Array, refs: Any, out_refs: Any) -> None:
    projected, weights, (matrices_ref, recent_ref), layer_ref, per_sequence = refs
    (buffers, result_ref), (row, key_head) = out_refs, mosaic.unravel(block, weights.key_heads)
    slot, start, length, committed = (ref[row] for ref in per_sequence)
    own = _Sequence(layer_ref[0], slot, start, start + length, start + committed - 1)

    @pl.when(length > 0)
    def _() -> None:
        channels = ConvChannels(projected.mixed, weights, recent_ref, own.layer, key_head)
        taps = channels.taps()

        def convolve(token: jax.Array, window: Window) -> Window:
            window = channels.convolve(taps, window, token, buffers)
            pl.when(token == own.last_committed)(lambda: channels.store_window(slot, window))
            return window

        lax.fori_loop(own.start, own.end, convolve, channels.load_window(slot))

        @pl.loop(key_head * channels.group_size, (key_head + 1) * channels.group_size)
        def _(head: jax.Array) -> None:
            _delta_rule(projected, weights, matrices_ref, own, key_head, head, buffers)

            @pl.loop(own.start, own.end)
            def _(token: jax.Array) -> None:
                gated_norm(
                    buffers.values, projected.gates, weights, own.layer, token, head, result_ref
                )


def _delta_rule(
    projected: Any,
    weights: Any,
    matrices_ref: Any,
    own: _Sequence,
    key_head: jax.Array,
    head: jax.Array,
    buffers: Any,
) -> None:
    """Run the delta rule for one head. Its outputs overwrite the values in `buffers`."""
    forgetting = jnp.exp(weights.log_forgetting[own.layer, head])

    @pl.loop(0, matrices_ref.shape[3] // MMA_ROWS)
    def _(part: jax.Array) -> None:
        rows = pl.ds(part * MMA_ROWS, MMA_ROWS)
        stored_ref = matrices_ref.at[own.layer, own.slot, head, rows]

        def step(token: jax.Array, state: jax.Array) -> jax.Array:
            time_step = projected.time_steps[token, head] + weights.time_step_bias[own.layer, head]
            query, key = (load(ref.at[token, key_head], PER_COLUMN) for ref in buffers[:2])
            value_ref = buffers.values.at[token, head, rows]
            decay = jnp.exp(-forgetting * _softplus(time_step))
            rate, value = mosaic.sigmoid(projected.rates[token, head]), load(value_ref, PER_ROW)
            state, value_ref[...] = advance_state(state, query, key, value, decay, rate)

            @pl.when(token == own.last_committed)
            def _() -> None:
                stored_ref[...] = state

            return state

        lax.fori_loop(own.start, own.end, step, load(stored_ref))


def _softplus(x: jax.Array) -> jax.Array:
    """Mosaic has no log1p, so a small argument takes the Taylor series."""
    small = jnp.exp(-jnp.abs(x))
    series = small * (1 - small * (1 / 2 - small / 3))
    return jnp.maximum(x, 0) + jnp.where(small < 0.01, series, jnp.log(1 + small))
