"""A Gated DeltaNet layer in a prefill step on a GPU: a kernel before the delta rule, one after."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from callwright.kernels_pallas.common.mosaic import full, launch, unravel, vector_layout
from callwright.kernels_pallas.delta_net import DeltaState, DeltaWeights, Projected
from callwright.kernels_pallas.delta_net.reference import decays_and_rates
from callwright.kernels_pallas.delta_net.stages_gpu import ConvChannels, Window, gated_norm
from callwright.kernels_pallas.gated_delta import DeltaInputs
from callwright.kernels_pallas.gated_delta.schedule import GatedDelta, Schedule

_RUN = 16  # a block serves a run of this many tokens


def delta_net(
    projected: Projected,
    weights: DeltaWeights,
    state: DeltaState,
    layer: jax.Array,
    schedule: Schedule,
    rule: GatedDelta,
    **options: Any,
) -> tuple[jax.Array, DeltaState]:  # [rows, heads * value size]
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
    outputs, matrices = rule(inputs, state.matrices, layer, schedule)
    # The second kernel updates the convolution's state, since blocks of the first read the old one.
    recent_ref = jax.new_ref(state.recent)
    per_row = layout.slots, schedule.starts, layout.committed
    result = launch(
        "delta_net_outputs",
        [(runs * outputs.shape[1], _normalize), (len(layout.slots) * key_heads, _store_window)],
        (projected, weights, recent_ref, layer[None], outputs, per_row),
        jax.ShapeDtypeStruct(projected.gates.shape, weights.dtype),
        **options,
    )
    return result, DeltaState(matrices, jax.freeze(recent_ref))


def head_buffers(rows: int, weights: DeltaWeights, state: DeltaState) -> DeltaInputs:
    """The shapes of the queries, keys and values that the convolution writes."""
    *_, heads, value_size, key_size = state.matrices.shape
    shapes = [(rows, weights.key_heads, key_size)] * 2 + [(rows, heads, value_size)]
    buffers: list[Any] = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    return DeltaInputs._make([*buffers, None, None])


def _convolve(block: jax.Array, refs: Any, out: Any) -> None:
    mixed_ref, weights, recent_ref, layer_ref, slots_ref, (sequences_ref, offsets_ref) = refs
    run, key_head = unravel(block, weights.key_heads)
    channels = ConvChannels(mixed_ref, weights, recent_ref, layer_ref[0], key_head)
    taps, first, rows = channels.taps(), run * _RUN, slots_ref.shape[0]

    def step(token: jax.Array, window: Window) -> Any:
        row, offset = sequences_ref[token], offsets_ref[token]

        def reloaded() -> Window:
            return channels.before(slots_ref[row], token, offset)

        def real() -> Window:
            is_new = (token == first) | (offset == 0)
            own = lax.cond(is_new, reloaded, lambda: window)
            return channels.convolve(taps, own, token, out)

        def padding() -> Window:
            """The chunked rule multiplies a key of padding by zero, so it must be finite."""
            size = out.keys.shape[2]
            out.keys[token, key_head] = full((size,), 0, vector_layout(size))
            return window

        return lax.cond(row < rows, real, padding)

    end = jnp.minimum(first + _RUN, mixed_ref.shape[0])
    lax.fori_loop(first, end, step, [own[1:] for own in taps])  # any window will do to start


def _normalize(block: jax.Array, refs: Any, out_ref: Any) -> None:
    projected, weights, _recent_ref, layer_ref, outputs_ref, _per_row = refs
    run, head = unravel(block, outputs_ref.shape[1])

    @pl.loop(run * _RUN, jnp.minimum((run + 1) * _RUN, out_ref.shape[0]))
    def _(token: jax.Array) -> None:
        gated_norm(outputs_ref, projected.gates, weights, layer_ref[0], token, head, out_ref)


def _store_window(block: jax.Array, refs: Any, _out_ref: Any) -> None:
    projected, weights, recent_ref, layer_ref, _outputs_ref, per_row = refs
    row, key_head = unravel(block, weights.key_heads)
    slot, start, committed = (ref[row] for ref in per_row)

    @pl.when(committed > 0)
    def _() -> None:
        channels = ConvChannels(projected.mixed, weights, recent_ref, layer_ref[0], key_head)
        channels.store_window(slot, channels.before(slot, start + committed, committed))
