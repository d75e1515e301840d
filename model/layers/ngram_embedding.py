"""Adds each token's n-gram embedding to the residual streams, gated by a query-key product."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from callwright.model.batch import Step
from callwright.model.cache.state import Cache
from callwright.model.config import ModelConfig, NgramConfig, Precision
from callwright.model.layers.convolution import Convolution
from callwright.model.layers.linear import Linear
from callwright.model.layers.residual import stream_norm


class NgramLayer(nnx.Module):
    def __init__(self, model: ModelConfig, config: NgramConfig, precision: Precision) -> None:
        layers, hidden = len(config.layers), model.hidden_size
        width = hidden * (model.streams.count if model.streams else 1)
        storage = precision.other_format, precision.dtype
        self.config = config
        self.key = Linear(layers, width, config.size, *storage)
        self.value = Linear(layers, hidden, config.size, *storage)
        self.key_norm = stream_norm(model, layers)
        self.query_norm = stream_norm(model, layers)
        self.convolution_norm = stream_norm(model, layers)
        self.convolution = Convolution(layers, width, config.taps, spacing=config.longest)

    @jax.named_scope("ngram_embedding")
    def __call__(
        self,
        streams: jax.Array,  # [rows, streams, hidden]
        cache: Cache,
        layer: jax.Array,
        step: Step,
    ) -> tuple[jax.Array, Cache]:  # unchanged if `layer` is not an n-gram layer
        state, embeddings = cache.recurrent, step.batch.ngrams
        assert state is not None
        assert embeddings is not None
        is_own = jnp.array(self.config.layers) == layer
        index = jnp.argmax(is_own)

        def add(streams: jax.Array, memory: jax.Array) -> tuple[jax.Array, jax.Array]:
            embedding = jnp.asarray(embeddings)[index]
            keys = self.key(embedding, index, step).reshape(streams.shape)
            agreement = (self.key_norm(keys, index) * self.query_norm(streams, index)).sum(-1)
            agreement /= streams.shape[-1] ** 0.5
            gates = jax.nn.sigmoid(jnp.sign(agreement) * jnp.sqrt(jnp.abs(agreement).clip(1e-6)))
            values = gates[..., None] * self.value(embedding, index, step)[:, None]
            flat = self.convolution_norm(values, index).reshape(len(streams), -1)
            smoothed, memory = self.convolution(flat, memory, index, step)
            return streams + values + smoothed.reshape(streams.shape), memory

        streams, memory = lax.cond(
            is_own.any(), add, lambda *same: same, streams, state.ngram_inputs
        )
        return streams, cache._replace(recurrent=state._replace(ngram_inputs=memory))
