"""The causal depthwise conv1d and SiLU, with a state that carries inputs from step to step."""

import jax
import jax.numpy as jnp

from callwright.kernels_pallas.common.rows import read_rows, write_rows
from callwright.kernels_pallas.gated_delta.schedule import Schedule


def convolve(
    x: jax.Array,  # [tokens, channels]
    taps: jax.Array,  # [taps, channels]
    memory: jax.Array,  # [layers, slots, reach * channels] each sequence's last inputs
    layer: jax.Array,
    schedule: Schedule,
    spacing: int = 1,  # the dilation
) -> tuple[jax.Array, jax.Array]:
    """Returns [tokens, channels], and the updated memory."""
    layout = schedule.layout
    rows, reach = len(layout.slots), memory.shape[2] // x.shape[1]
    earlier = read_rows(memory, (layer, layout.slots)).reshape(rows, reach, -1)
    # Round x to the memory's dtype, so that results do not depend on how a prefill is chunked.
    inputs = jnp.concatenate([*earlier.swapaxes(0, 1), x.astype(memory.dtype)])

    def at(row: jax.Array, offset: jax.Array) -> jax.Array:
        """A row's input at this offset from its first token, which may be negative."""
        in_step = reach * rows + schedule.starts[row] + offset
        return inputs[jnp.where(offset < 0, (reach + offset) * rows + row, in_step)]

    row, total = jnp.minimum(layout.sequences, rows - 1), jnp.zeros(x.shape)
    for age, tap in enumerate(taps[::-1]):
        total += tap * at(row, schedule.offsets - age * spacing)

    kept = at(jnp.arange(rows)[:, None], layout.committed[:, None] + jnp.arange(-reach, 0))
    slots = jnp.where(layout.committed > 0, layout.slots, memory.shape[1])
    return jax.nn.silu(total), write_rows(memory, (layer, slots), kept.reshape(rows, -1))
