"""How a layer reads from the residual stream and adds to it. The stream is float32 throughout."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from callwright.model.batch import Step
from callwright.model.checkpoint.quantize import Precision
from callwright.model.config import ModelConfig, StreamsConfig
from callwright.model.layers.linear import Linear
from callwright.model.layers.rms_norm import Dense, RMSNorm


class Streams(NamedTuple):
    values: jax.Array  # [tokens, streams, hidden]
    update: jax.Array | None = None
    """[parts, tokens, hidden]: the last layer's output, which the next norm adds as it reads."""


class Reading(NamedTuple):
    x: jax.Array  # [tokens, hidden]
    products: list[jax.Array]
    """Of x and each of the small matrices that were asked for."""
    write: Callable[[jax.Array], Streams]
    """Takes the layer's output, in parts."""


Small = Sequence[tuple[Dense, jax.Array]]
"""Small matrices that read a layer's input, each with the index of its layer."""


class PreNorm(nnx.Module):
    """One stream."""

    def __init__(self, config: ModelConfig, layers: int, dtype: DTypeLike) -> None:
        self.norm = RMSNorm(layers, config.hidden_size, config.norm_epsilon, config.norm_offset)
        self.share, self.dtype = config.residual_scale, dtype

    def __call__(self, streams: Streams, layer: jax.Array, step: Step, small: Small) -> Reading:
        dense = [(one.matrices[...], index) for one, index in small]
        values, x, products = step.operations.add_norm(
            *(streams.values[:, 0], streams.update, self.norm.weights, dense, layer, step.tokens),
            update_scale=self.share,
            dtype=self.dtype,
        )
        return Reading(x, products, functools.partial(Streams, values[:, None]))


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

    def __call__(self, streams: Streams, layer: jax.Array, step: Step, small: Small) -> Reading:
        normalized = self.norm(streams.values, layer)
        count, flat = normalized.shape[1], normalized.reshape(len(normalized), -1)
        gates = self.up(jax.nn.silu(self.down(flat, layer, step) / count), layer, step)
        x = (jax.nn.sigmoid(gates).reshape(normalized.shape) * normalized).mean(1)

        def write(update: jax.Array) -> Streams:
            assert self.shares is not None
            shares = 2 * jax.nn.sigmoid(self.shares(flat, layer) / count)
            return Streams(streams.values + shares[..., jnp.newaxis] * update.sum(0)[:, None])

        return Reading(x, [one(x, index) for one, index in small], write)


Residual = PreNorm | HyperConnection


def residual(
    config: ModelConfig, precision: Precision, layers: int, *, writes: bool = True
) -> Residual:
    if config.streams is None:
        return PreNorm(config, layers, precision.dtype if writes else jnp.float32)
    return HyperConnection(config, config.streams, precision, layers, writes)


def stream_norm(config: ModelConfig, layers: int) -> RMSNorm:
    """Normalizes each stream by itself, with scales of its own."""
    shape = (config.streams.count if config.streams else 1, config.hidden_size)
    return RMSNorm(layers, shape, config.norm_epsilon, config.norm_offset)
