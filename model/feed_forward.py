"""The gated MLP, dense or as a mixture of experts."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from callwright.kernels_pallas.tiling import tile_by_group
from callwright.kernels_pallas.weight import round_up
from callwright.model.config import ExpertsConfig
from callwright.model.layers import Dense, Linear
from callwright.model.quantize import Precision
from callwright.model.step import Step


class GatedWeights(nnx.Module):
    """`gate_up` is the gate's rows then the up projection's, each padded to the alignment."""

    def __init__(
        self, stack: tuple[int, ...], hidden_size: int, width: int, precision: Precision
    ) -> None:
        storage = precision.mlp_format, precision.dtype
        self.width = width
        self.gate_up = Linear(stack, 2 * round_up(width), hidden_size, *storage)
        self.down = Linear(stack, hidden_size, width, *storage)

    def activate(self, gate_up: jax.Array) -> jax.Array:
        gate, up = jnp.split(gate_up.astype(jnp.float32), 2, axis=-1)
        return (jax.nn.silu(gate) * up)[..., : self.width]


class DenseMlp(GatedWeights):
    def __call__(self, x: jax.Array, index: jax.Array, step: Step) -> jax.Array:
        """[tokens, hidden] -> the same. `index` counts the layers that are dense."""
        return self.down.of_step(self.activate(self.gate_up.of_step(x, index, step)), index, step)


class Experts(GatedWeights):
    def __init__(self, config: ExpertsConfig, hidden_size: int, precision: Precision) -> None:
        stack = (len(config.layers), config.count)
        super().__init__(stack, hidden_size, config.width, precision)
        self.config = config
        # Never quantized: a small error here picks a different expert.
        self.router = Dense(*stack, hidden_size)
        width = config.shared_width
        self.shared = DenseMlp(stack[:1], hidden_size, width, precision) if width else None
        self.shared_gate = Dense(stack[0], 1, hidden_size) if width else None

    def __call__(self, x: jax.Array, index: jax.Array, step: Step) -> jax.Array:
        """[tokens, hidden] -> the same. `index` counts the layers that have experts."""
        config, matmul = self.config, step.kernels.grouped_matmul
        probabilities = jax.nn.softmax(self.router(x, index))
        shares, experts = lax.top_k(probabilities, config.chosen)
        if config.normalize:
            shares /= shares.sum(-1, keepdims=True)

        # Padding chooses no expert, so it makes the kernel read nothing.
        experts = jnp.where(step.layout.is_real[:, None], experts, config.count).ravel()
        tiling = tile_by_group(experts, config.count, matmul.tile_rows(len(experts), config.count))
        tiles = x.astype(self.gate_up.dtype)[tiling.sources // config.chosen]
        hidden = self.activate(self.gate_up.grouped(tiles, index, tiling, matmul))
        results = tiling.untile(self.down.grouped(hidden, index, tiling, matmul))
        total = (results.reshape(len(x), config.chosen, -1) * shares[..., None]).sum(1)
        if self.shared is not None and self.shared_gate is not None:
            total += jax.nn.sigmoid(self.shared_gate(x, index)) * self.shared(x, index, step)
        return total
