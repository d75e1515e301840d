"""A short causal convolution over each channel, which remembers its last inputs between steps."""

import jax
import jax.numpy as jnp
from flax import nnx

from callwright.kernels_pallas.gated_delta import StateLayout
from callwright.model.cache import read_rows, write_rows
from callwright.model.parameters import parameter
from callwright.model.sharding import Split


class Convolution(nnx.Module):
    def __init__(self, layers: int, channels: int | Split, taps: int, spacing: int = 1) -> None:
        self.taps = parameter(layers, taps, channels)
        self.spacing = spacing

    def __call__(
        self, x: jax.Array, memory: jax.Array, layer: jax.Array, layout: StateLayout
    ) -> tuple[jax.Array, jax.Array]:
        """[tokens, channels] through SiLU, and its memory [layers, slots, reach * channels]."""
        rows, reach = len(layout.slots), memory.shape[2] // x.shape[1]
        earlier = read_rows(memory, (layer, layout.slots)).reshape(rows, reach, -1)
        # Rounded at once, so that a result does not depend on where steps divide a sequence.
        inputs = jnp.concatenate([*earlier.swapaxes(0, 1), x.astype(memory.dtype)])

        def at(row: jax.Array, offset: jax.Array) -> jax.Array:
            """A row's input at this offset from its first token, which may be negative."""
            in_step = reach * rows + layout.starts[row] + offset
            return inputs[jnp.where(offset < 0, (reach + offset) * rows + row, in_step)]

        row, taps = jnp.minimum(layout.sequences, rows - 1), self.taps[...][layer]
        total = jnp.zeros(x.shape)
        for age, tap in enumerate(taps[::-1]):
            total += tap * at(row, layout.offsets - age * self.spacing)

        kept = at(jnp.arange(rows)[:, None], layout.committed[:, None] + jnp.arange(-reach, 0))
        slots = jnp.where(layout.committed > 0, layout.slots, memory.shape[1])
        return jax.nn.silu(total), write_rows(memory, (layer, slots), kept.reshape(rows, -1))
