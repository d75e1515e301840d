"""A Gated DeltaNet layer of a large step for Hopper GPUs: a kernel on each side of the rule."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from callwright.kernels_pallas.common.hopper import full, launch, unravel, vector_layout
from callwright.kernels_pallas.delta_net import DeltaState, DeltaWeights, Projected
from callwright.kernels_pallas.delta_net.reference import decays_and_rates
from callwright.kernels_pallas.delta_net.stages_gpu import Channels, Window, gated_norm
from callwright.kernels_pallas.gated_delta import DeltaInputs
from callwright.kernels_pallas.gated_delta.schedule import GatedDelta, Schedule

_RUN = 16  # tokens of one block


def delta_net(
    projected: Projected,
    weights: DeltaWeights,
    state: DeltaState,
    layer: jax.Array,
    schedule: Schedule,
    rule: GatedDelta,
    **options: Any,
) -> tuple[jax.Array, DeltaState]:
    rows, layout, key_heads = len(projected.mixed), schedule.layout, weights.key_heads
    runs = -(-rows // _RUN)
    per_token = layout.sequences, schedule.offsets
    heads = launch(
        "delta_net_inputs",
        [(runs * key_heads, _convolve)],
        (projected.mixed, weights, state.recent, layer[None], layout.slots, per_token),
        head_buffers(rows, weights, state),
        **options,
    )
    inputs = DeltaInputs._make([*heads[:3], *decays_and_rates(projected, weights, layer, schedule)])
    recalled, matrices = rule(inputs, state.matrices, layer, schedule)
    # Only now is the convolution's memory replaced, when no block needs the old one.
    recent_ref, per_row = (
        jax.new_ref(state.recent),
        (layout.slots, schedule.starts, layout.committed),
    )
    result = launch(
        "delta_net_outputs",
        [(runs * recalled.shape[1], _normalize), (len(layout.slots) * key_heads, _remember)],
        (projected, weights, recent_ref, layer[None], recalled, per_row),
        jax.ShapeDtypeStruct(projected.gates.shape, weights.dtype),
        **options,
    )
    return result, DeltaState(matrices, jax.freeze(recent_ref))


def head_buffers(rows: int, weights: DeltaWeights, state: DeltaState) -> DeltaInputs:
    """Abstract queries, keys and values."""
    *_, heads, value_size, key_size = state.matrices.shape
    shapes = [(rows, weights.key_heads, key_size)] * 2 + [(rows, heads, value_size)]
    buffers: list[Any] = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    return DeltaInputs._make([*buffers, None, None])


def _convolve(block: jax.Array, refs: Any, out: Any) -> None:
    mixed_ref, weights, recent_ref, layer_ref, slots_ref, (sequences_ref, offsets_ref) = refs
    run, key_head = unravel(block, weights.key_heads)
    channels = Channels(mixed_ref, weights, recent_ref, layer_ref[0], key_head)
    taps, first, rows = channels.taps(), run * _RUN, slots_ref.shape[0]

    def step(token: jax.Array, window: Window) -> Any:
        row, offset = sequences_ref[token], offsets_ref[token]

        def real() -> Window:
            is_new = (token == first) | (offset == 0)
            own = lax.cond(
                is_new, lambda: channels.before(slots_ref[row], token, offset), lambda: window
            )
            return channels.convolve(taps, own, token, out)

        def padding() -> Window:
            """The chunked rule multiplies a key of padding by zero, so it must be finite."""
            size = out.keys.shape[2]
            out.keys[token, key_head] = full((size,), 0, vector_layout(size))
            return window

        return lax.cond(row < rows, real, padding)

    end = jnp.minimum(first + _RUN, mixed_ref.shape[0])
    lax.fori_loop(first, end, step, [own[1:] for own in taps])  # the first token replaces it


def _normalize(block: jax.Array, refs: Any, out_ref: Any) -> None:
    projected, weights, _recent_ref, layer_ref, recalled_ref, _per_row = refs
    run, head = unravel(block, recalled_ref.shape[1])

    @pl.loop(run * _RUN, jnp.minimum((run + 1) * _RUN, out_ref.shape[0]))
    def _(token: jax.Array) -> None:
        gated_norm(recalled_ref, projected.gates, weights, layer_ref[0], token, head, out_ref)


def _remember(block: jax.Array, refs: Any, _out_ref: Any) -> None:
    projected, weights, recent_ref, layer_ref, _recalled_ref, per_row = refs
    row, key_head = unravel(block, weights.key_heads)
    slot, start, committed = (ref[row] for ref in per_row)

    @pl.when(committed > 0)
    def _() -> None:
        channels = Channels(projected.mixed, weights, recent_ref, layer_ref[0], key_head)
        channels.remember(slot, channels.before(slot, start + committed, committed))
