"""Gated DeltaNet: a layer whose memory of the past is a matrix of fixed size for each head."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from callwright.kernels_pallas.gated_delta import DeltaInputs
from callwright.kernels_pallas.weight import pad_axis
from callwright.model.cache import Cache
from callwright.model.config import DeltaConfig, ModelConfig
from callwright.model.convolution import Convolution
from callwright.model.layers import Dense, Norm
from callwright.model.linear import Linear
from callwright.model.parameters import parameter
from callwright.model.quantize import Precision
from callwright.model.sharding import Partition
from callwright.model.step import Step


class DeltaNet(nnx.Module):
    def __init__(
        self, config: ModelConfig, delta: DeltaConfig, precision: Precision, partition: Partition
    ) -> None:
        layers, hidden = len(delta.layers), config.hidden_size
        self.config = delta
        self.heads, self.key_heads = partition.heads(delta.heads), partition.heads(delta.key_heads)
        keys, values = self.key_heads.times(delta.key_size), self.heads.times(delta.value_size)
        channels = keys.then(keys).then(values)
        storage = precision.other_format, precision.dtype
        self.mixed = Linear(layers, channels, hidden, *storage)
        self.gate = Linear(layers, values, hidden, *storage)
        self.output = Linear(layers, hidden, values, *storage)
        self.convolution = Convolution(layers, channels, delta.taps)
        self.rate = Dense(layers, self.heads, hidden)
        self.time_step = Dense(layers, self.heads, hidden)
        self.time_step_bias = parameter(layers, self.heads)
        self.log_forgetting = parameter(layers, self.heads)
        self.norm = Norm(layers, delta.value_size, config.norm_epsilon)

    def __call__(
        self, x: jax.Array, cache: Cache, layer: jax.Array, step: Step
    ) -> tuple[jax.Array, Cache]:
        """[tokens, hidden] -> its heads' share of the same. `layer` counts layers of this kind."""
        config, state, kernel = self.config, cache.recurrent, step.kernels.gated_delta
        assert state is not None
        assert kernel is not None
        mixed = self.mixed.of_step(x, layer, step)
        mixed, delta_inputs = self.convolution(mixed, state.delta_inputs, layer, step.states)
        key_width = self.key_heads.local * config.key_size
        queries, keys, values = jnp.split(mixed, [key_width, 2 * key_width], axis=-1)
        *_, value_size, key_size = state.delta.shape

        def unit(heads: jax.Array) -> jax.Array:
            heads = pad_axis(heads.reshape(len(x), self.key_heads.local, -1), 2, key_size)
            return heads * lax.rsqrt(jnp.square(heads).sum(-1, keepdims=True) + 1e-6)

        time_step = jax.nn.softplus(self.time_step(x, layer) + self.time_step_bias[...][layer])
        inputs = DeltaInputs(
            queries=unit(queries) * config.key_size**-0.5,
            keys=unit(keys),
            values=pad_axis(values.reshape(len(x), self.heads.local, -1), 2, value_size),
            log_decays=-jnp.exp(self.log_forgetting[...][layer]) * time_step,
            rates=jax.nn.sigmoid(self.rate(x, layer)),
        )
        recalled, delta = kernel.run(inputs, state.delta, layer, step.states)
        recalled = self.norm(recalled[..., : config.value_size], layer).reshape(len(x), -1)
        activation = jax.nn.silu if config.gate == "silu" else jax.nn.sigmoid
        recalled *= activation(self.gate.of_step(x, layer, step))
        state = state._replace(delta=delta, delta_inputs=delta_inputs)
        return self.output.of_step(recalled, layer, step), cache._replace(recurrent=state)
