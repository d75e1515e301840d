"""The gated MLP, dense or as a mixture of experts."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from callwright.kernels_pallas.tiling import tile_by_group
from callwright.model.config import ExpertsConfig
from callwright.model.layers import Dense
from callwright.model.linear import Linear
from callwright.model.quantize import Precision
from callwright.model.sharding import Partition, Split
from callwright.model.step import Step


class GatedWeights(nnx.Module):
    """`gate_up` is the gate's rows then the up projection's, each padded to the alignment."""

    def __init__(
        self,
        layers: int,
        hidden_size: int,
        width: int,
        padded: Split,
        precision: Precision,
        experts: Split | None = None,
    ) -> None:
        storage = precision.mlp_format, precision.dtype
        self.width = width
        self.gate_up = Linear(layers, padded.then(padded), hidden_size, *storage, experts=experts)
        self.down = Linear(layers, hidden_size, padded, *storage, experts=experts)

    def activate(self, gate_up: jax.Array) -> jax.Array:
        gate, up = jnp.split(gate_up.astype(jnp.float32), 2, axis=-1)
        return jax.nn.silu(gate) * up


class DenseMlp(GatedWeights):
    def __init__(
        self, layers: int, hidden_size: int, width: int, precision: Precision, partition: Partition
    ) -> None:
        super().__init__(layers, hidden_size, width, partition.bands("width", width), precision)

    def __call__(self, x: jax.Array, index: jax.Array, step: Step) -> jax.Array:
        """[tokens, hidden] -> this device's share of the same. `index` counts dense layers."""
        return self.down.of_step(self.activate(self.gate_up.of_step(x, index, step)), index, step)


class Experts(GatedWeights):
    def __init__(
        self, config: ExpertsConfig, hidden_size: int, precision: Precision, partition: Partition
    ) -> None:
        layers = len(config.layers)
        self.config = config
        self.held, padded = partition.experts(config.count, config.width)
        super().__init__(layers, hidden_size, config.width, padded, precision, self.held)
        # Never quantized: a small error here picks a different expert.
        self.router = Dense(layers, config.count, hidden_size)
        width = config.shared_width
        self.shared = DenseMlp(layers, hidden_size, width, precision, partition) if width else None
        self.shared_gate = Dense(layers, 1, hidden_size) if width else None

    def __call__(self, x: jax.Array, index: jax.Array, step: Step) -> jax.Array:
        """[tokens, hidden] -> this device's share of the same. `index` counts expert layers."""
        config, matmul, count = self.config, step.kernels.grouped_matmul, self.held.local
        probabilities = jax.nn.softmax(self.router(x, index))
        shares, experts = lax.top_k(probabilities, config.chosen)
        if config.normalize:
            shares /= shares.sum(-1, keepdims=True)

        # Padding, and a choice of another device's expert, make the kernel read nothing.
        experts -= self.held.own_part() * count
        is_own = step.layout.is_real[:, None] & (experts >= 0) & (experts < count)
        tiling = tile_by_group(
            jnp.where(is_own, experts, count).ravel(),
            count,
            matmul.tile_rows(experts.size, config.count),
            has_gaps=count < config.count,
        )
        tiles = x.astype(self.gate_up.dtype)[tiling.sources // config.chosen]
        hidden = self.activate(self.gate_up.grouped(tiles, index, tiling, matmul))
        results = tiling.untile(self.down.grouped(hidden, index, tiling, matmul))
        weighted = results.reshape(len(x), config.chosen, -1) * shares[..., None]
        # Not a product with zero: another request's NaN would come through that.
        total = jnp.where(is_own[..., None], weighted, 0).sum(1)
        if self.shared is not None and self.shared_gate is not None:
            total += jax.nn.sigmoid(self.shared_gate(x, index)) * self.shared(x, index, step)
        return total
