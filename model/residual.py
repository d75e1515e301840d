"""How a layer reads from the residual stream and adds to it. The stream is float32 throughout."""

import jax
import jax.numpy as jnp
from flax import nnx

from callwright.model.config import ModelConfig, StreamsConfig
from callwright.model.layers import Dense, Norm
from callwright.model.linear import Linear
from callwright.model.quantize import Precision
from callwright.model.step import Step

Reading = tuple[jax.Array, jax.Array | float]
"""A layer's input [tokens, hidden], and the share of its output that each stream takes."""


class PreNorm(nnx.Module):
    """One stream."""

    def __init__(self, config: ModelConfig, layers: int) -> None:
        self.norm = Norm(layers, config.hidden_size, config.norm_epsilon, config.norm_offset)
        self.share = config.residual_scale

    def __call__(self, streams: jax.Array, layer: jax.Array | int, step: Step) -> Reading:
        """`streams` is [tokens, streams, hidden]."""
        return self.norm(streams[:, 0], layer), self.share


class HyperConnection(nnx.Module):
    """Several streams, mixed and added to by gates that depend on the token."""

    def __init__(
        self,
        model: ModelConfig,
        config: StreamsConfig,
        precision: Precision,
        layers: int,
        writes: bool,
    ) -> None:
        width, storage = config.count * model.hidden_size, (precision.other_format, precision.dtype)
        self.norm = stream_norm(model, layers)
        self.down = Linear(layers, config.rank, width, *storage)
        self.up = Linear(layers, width, config.rank, *storage)
        self.shares = Dense(layers, config.count, width) if writes else None

    def __call__(self, streams: jax.Array, layer: jax.Array | int, step: Step) -> Reading:
        streams = self.norm(streams, layer)
        count, flat = streams.shape[1], streams.reshape(len(streams), -1)
        gates = self.up.of_step(
            jax.nn.silu(self.down.of_step(flat, layer, step) / count), layer, step
        )
        mixed = (jax.nn.sigmoid(gates).reshape(streams.shape) * streams).mean(1)
        if self.shares is None:
            return mixed, 0.0
        return mixed, 2 * jax.nn.sigmoid(self.shares(flat, layer) / count)[..., jnp.newaxis]


Residual = PreNorm | HyperConnection


def residual(
    config: ModelConfig, precision: Precision, layers: int, *, writes: bool = True
) -> Residual:
    if config.streams is None:
        return PreNorm(config, layers)
    return HyperConnection(config, config.streams, precision, layers, writes)


def stream_norm(config: ModelConfig, layers: int) -> Norm:
    """Normalizes each stream by itself, with scales of its own."""
    shape = (config.streams.count if config.streams else 1, config.hidden_size)
    return Norm(layers, shape, config.norm_epsilon, config.norm_offset)
