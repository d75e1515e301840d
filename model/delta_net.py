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
from callwright.model.layers import Dense, Linear, Norm
from callwright.model.quantize import Precision
from callwright.model.step import Step


class DeltaNet(nnx.Module):
    def __init__(self, config: ModelConfig, delta: DeltaConfig, precision: Precision) -> None:
        layers, hidden, width = (
            len(delta.layers),
            config.hidden_size,
            delta.heads * delta.value_size,
        )
        storage = precision.other_format, precision.dtype
        self.config = delta
        self.mixed = Linear((layers,), delta.channels, hidden, *storage)
        self.gate = Linear((layers,), width, hidden, *storage)
        self.output = Linear((layers,), hidden, width, *storage)
        self.convolution = Convolution(layers, delta.channels, delta.taps)
        self.rate = Dense(layers, delta.heads, hidden)
        self.time_step = Dense(layers, delta.heads, hidden)
        self.time_step_bias = nnx.Param(jnp.zeros((layers, delta.heads)))
        self.log_forgetting = nnx.Param(jnp.zeros((layers, delta.heads)))
        self.norm = Norm(layers, delta.value_size, config.norm_epsilon)

    def __call__(
        self, x: jax.Array, cache: Cache, layer: jax.Array, step: Step
    ) -> tuple[jax.Array, Cache]:
        """[tokens, hidden] -> the same. `layer` counts the layers of this kind."""
        config, state, kernel = self.config, cache.recurrent, step.kernels.gated_delta
        assert state is not None
        assert kernel is not None
        mixed = self.mixed.of_step(x, layer, step)
        mixed, delta_inputs = self.convolution(mixed, state.delta_inputs, layer, step.states)
        key_width = config.key_heads * config.key_size
        queries, keys, values = jnp.split(mixed, [key_width, 2 * key_width], axis=-1)
        *_, value_size, key_size = state.delta.shape

        def unit(heads: jax.Array) -> jax.Array:
            heads = pad_axis(heads.reshape(len(x), config.key_heads, -1), 2, key_size)
            return heads * lax.rsqrt(jnp.square(heads).sum(-1, keepdims=True) + 1e-6)

        time_step = jax.nn.softplus(self.time_step(x, layer) + self.time_step_bias[...][layer])
        inputs = DeltaInputs(
            queries=unit(queries) * config.key_size**-0.5,
            keys=unit(keys),
            values=pad_axis(values.reshape(len(x), config.heads, -1), 2, value_size),
            log_decays=-jnp.exp(self.log_forgetting[...][layer]) * time_step,
            rates=jax.nn.sigmoid(self.rate(x, layer)),
        )
        recalled, delta = kernel.run(inputs, state.delta, layer, step.states)
        recalled = self.norm(recalled[..., : config.value_size], layer).reshape(len(x), -1)
        activation = jax.nn.silu if config.gate == "silu" else jax.nn.sigmoid
        recalled *= activation(self.gate.of_step(x, layer, step))
        state = state._replace(delta=delta, delta_inputs=delta_inputs)
        return self.output.of_step(recalled, layer, step), cache._replace(recurrent=state)
