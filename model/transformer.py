"""The decoder that every family shares."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from callwright.kernels_pallas.kernels import Kernels
from callwright.kernels_pallas.selection import Workload
from callwright.model.attention import Attention
from callwright.model.cache import Cache
from callwright.model.config import ModelConfig
from callwright.model.delta_net import DeltaNet
from callwright.model.feed_forward import DenseMlp, Experts
from callwright.model.layers import Linear
from callwright.model.ngram_layer import NgramLayer
from callwright.model.quantize import Precision
from callwright.model.residual import residual
from callwright.model.rotary import rotation
from callwright.model.step import Batch, Step
from callwright.model.vision import VisionTower

_Carry = tuple[jax.Array, Cache]  # the streams [tokens, streams, hidden], and the cache


class _Kind(NamedTuple):
    is_delta: bool
    has_experts: bool


class Transformer(nnx.Module):
    def __init__(self, config: ModelConfig, precision: Precision) -> None:
        layers, hidden, dense_count = (
            config.layer_count,
            config.hidden_size,
            len(config.dense_layers),
        )

        def table() -> Linear:
            storage = precision.other_format, precision.dtype
            return Linear((1,), config.vocabulary_size, hidden, *storage)

        self.config = config
        self.precision = precision
        self.embedding = table()
        self.vision = VisionTower(config.vision, hidden, precision.dtype) if config.vision else None
        self.ngrams = NgramLayer(config, config.ngrams, precision) if config.ngrams else None
        self.before_mixer = residual(config, precision, layers)
        self.attention = Attention(config, precision)
        self.delta = DeltaNet(config, config.delta, precision) if config.delta else None
        self.before_mlp = residual(config, precision, layers)
        self.experts = Experts(config.experts, hidden, precision) if config.experts else None
        self.dense = (
            DenseMlp((dense_count,), hidden, config.mlp_width, precision) if dense_count else None
        )
        self.before_head = residual(config, precision, 1, writes=False)
        self.head = None if config.tied_embeddings else table()

    def __call__(self, batch: Batch, cache: Cache, kernels: Kernels) -> tuple[jax.Array, Cache]:
        """The last hidden state of every token [tokens, hidden], and the cache with them added."""
        config, images = self.config, batch.images
        places = batch.layout.positions if images is None else images.coordinates
        step = Step(kernels, batch, rotation(config.rotary, places))
        x = self.embedding.rows(batch.tokens) * config.embedding_scale
        if images is not None:
            x = jnp.where(images.is_image[:, None], images.features[0], x)
        streams = jnp.repeat(x[:, None], config.streams.count if config.streams else 1, axis=1)

        layers = range(config.layer_count)
        pattern = _shortest_period(
            [_Kind(i in config.delta_layers, i in config.expert_layers) for i in layers]
        )

        def run_period(period: jax.Array, carry: _Carry) -> _Carry:
            for offset in range(len(pattern)):
                carry = self._layer(*carry, period, pattern, offset, step)
            return carry

        streams, cache = lax.fori_loop(0, len(layers) // len(pattern), run_period, (streams, cache))
        return self.before_head(streams, 0, step)[0], cache

    def logits(self, hidden: jax.Array, kernels: Kernels) -> jax.Array:
        """[rows, hidden] -> float32 [rows, vocabulary]."""
        head = self.embedding if self.head is None else self.head
        return head(hidden, 0, kernels.grouped_matmul, len(hidden)) * self.config.logit_scale

    def workload(self) -> Workload:
        config, delta = self.config, self.config.delta
        weights = [part.weight for _, part in nnx.iter_graph(self) if isinstance(part, Linear)]
        delta_heads = (
            (delta.key_heads, delta.heads, delta.key_size, delta.value_size) if delta else None
        )
        return Workload(
            weights,
            config.heads,
            config.kv_heads,
            config.head_size,
            self.precision.dtype,
            delta_heads,
        )

    def _layer(
        self,
        streams: jax.Array,
        cache: Cache,
        period: jax.Array,
        pattern: list[_Kind],
        offset: int,
        step: Step,
    ) -> _Carry:
        kind, layer = pattern[offset], period * len(pattern) + offset

        def index_among(flags: list[bool]) -> jax.Array:
            """How many earlier layers are of the same kind as this one."""
            return period * flags.count(flags[offset]) + flags[:offset].count(flags[offset])

        if self.ngrams is not None and any(
            i % len(pattern) == offset for i in self.ngrams.config.layers
        ):
            streams, cache = self.ngrams(streams, cache, layer, step)
        mixer = self.delta if kind.is_delta else self.attention
        mlp = self.experts if kind.has_experts else self.dense
        assert mixer is not None
        assert mlp is not None

        x, shares = self.before_mixer(streams, layer, step)
        x, cache = mixer(x, cache, index_among([one.is_delta for one in pattern]), step)
        streams += shares * x[:, None]
        x, shares = self.before_mlp(streams, layer, step)
        streams += shares * mlp(x, index_among([one.has_experts for one in pattern]), step)[:, None]
        if (images := step.batch.images) is not None and len(images.features) > 1:
            streams += (
                jnp.asarray(images.features).at[layer + 1].get(mode="fill", fill_value=0)[:, None]
            )
        return streams, cache


def abstract_model(config: ModelConfig, precision: Precision) -> Transformer:
    """A model that has every shape and dtype, and takes no memory."""
    return nnx.eval_shape(lambda: Transformer(config, precision))


def _shortest_period(kinds: list[_Kind]) -> list[_Kind]:
    """The shortest run of layers that, repeated, gives them all. Only that run is compiled."""
    runs = (kinds[:length] for length in range(1, len(kinds) + 1))
    return next(run for run in runs if run * (len(kinds) // len(run)) == kinds)
