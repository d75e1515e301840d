"""How a layer reads from the residual stream and adds to it. The stream is float32 throughout."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from callwright.model.batch import Step
from callwright.model.config import ModelConfig, Precision, StreamsConfig
from callwright.model.layers.linear import Dense, Linear
from callwright.model.layers.rms_norm import RMSNorm

_Index = jax.Array  # the layer's index among the layers that have these dense projections


class Streams(NamedTuple):
    values: jax.Array  # [tokens, streams, hidden]
    update: jax.Array | None = None  # [parts, tokens, hidden] for the next RMSNorm to add


class LayerInput(NamedTuple):
    x: jax.Array  # [tokens, hidden] after the norm
    dense_outputs: list[jax.Array]  # [tokens, out] for each of the layer's dense projections
    write: Callable[[jax.Array], Streams]  # adds the layer's output, [parts, tokens, hidden]


class PreNorm(nnx.Module):
    """The usual pre-norm residual. One kernel adds, normalizes and runs the dense projections."""

    def __init__(self, config: ModelConfig, layers: int, dtype: DTypeLike) -> None:
        self.norm = RMSNorm(layers, config.hidden_size, config.norm_epsilon, config.norm_offset)
        self.share, self.dtype = config.residual_scale, dtype

    @jax.named_scope("add_rms_norm")
    def __call__(
        self, streams: Streams, layer: jax.Array, step: Step, dense: Sequence[Dense], index: _Index
    ) -> LayerInput:
        small = [(one.matrices[...], index) for one in dense]
        values, x, products = step.operations.add_norm(
            *(streams.values[:, 0], streams.update, self.norm.weights, small, layer, step.tokens),
            update_scale=self.share,
            dtype=self.dtype,
        )
        return LayerInput(x, products, functools.partial(Streams, values[:, None]))


class HyperConnection(nnx.Module):
    """Several residual streams. Gates that depend on the token weight each read and write."""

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

    @jax.named_scope("hyper_connection")
    def __call__(
        self, streams: Streams, layer: jax.Array, step: Step, dense: Sequence[Dense], index: _Index
    ) -> LayerInput:
        normalized = self.norm(streams.values, layer)
        count, flat = normalized.shape[1], normalized.reshape(len(normalized), -1)
        gates = self.up(jax.nn.silu(self.down(flat, layer, step) / count), layer, step)
        x = (jax.nn.sigmoid(gates).reshape(normalized.shape) * normalized).mean(1)

        def write(update: jax.Array) -> Streams:
            assert self.shares is not None
            shares = 2 * jax.nn.sigmoid(self.shares(flat, layer) / count)
            return Streams(streams.values + shares[..., jnp.newaxis] * update.sum(0)[:, None])

        return LayerInput(x, [one(x, index) for one in dense], write)


def residual(
    config: ModelConfig, precision: Precision, layers: int, *, writes: bool = True
) -> PreNorm | HyperConnection:
    if config.streams is None:
        return PreNorm(config, layers, precision.dtype if writes else jnp.float32)
    return HyperConnection(config, config.streams, precision, layers, writes)


def stream_norm(config: ModelConfig, layers: int) -> RMSNorm:
    """An RMSNorm that normalizes each stream separately, with separate scales."""
    shape = (config.streams.count if config.streams else 1, config.hidden_size)
    return RMSNorm(layers, shape, config.norm_epsilon, config.norm_offset)
