"""The stack of layers that every family shares."""

import functools
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from callwright.model.attention import Attention
from callwright.model.cache import Cache
from callwright.model.config import ModelConfig
from callwright.model.delta_net import DeltaNet
from callwright.model.feed_forward import DenseMlp, Experts
from callwright.model.ngram_layer import NgramLayer
from callwright.model.quantize import Precision
from callwright.model.residual import residual
from callwright.model.sharding import Partition
from callwright.model.step import Step

_Carry = tuple[jax.Array, Cache]  # the streams [tokens, streams, hidden], and the cache


class _Kind(NamedTuple):
    is_delta: bool
    has_experts: bool


class Decoder(nnx.Module):
    """As built it has shapes and no weights. Its methods see, and run on, one device's part."""

    def __init__(self, config: ModelConfig, precision: Precision, partition: Partition) -> None:
        layers, hidden = config.layer_count, config.hidden_size
        dense_count, placement = len(config.dense_layers), (precision, partition)
        self.config, self.precision, self.partition = config, precision, partition
        self.ngrams = NgramLayer(config, config.ngrams, precision) if config.ngrams else None
        self.before_mixer = residual(config, precision, layers)
        self.attention = Attention(config, *placement)
        self.delta = DeltaNet(config, config.delta, *placement) if config.delta else None
        self.before_mlp = residual(config, precision, layers)
        self.experts = Experts(config.experts, hidden, *placement) if config.experts else None
        self.dense = (
            DenseMlp(dense_count, hidden, config.mlp_width, *placement) if dense_count else None
        )
        self.before_head = residual(config, precision, 1, writes=False)

    def decode(self, x: jax.Array, cache: Cache, step: Step) -> tuple[jax.Array, Cache]:
        """[tokens, hidden] -> the last hidden states, and the cache with the tokens added."""
        config = self.config
        streams = jnp.repeat(x[:, None], config.streams.count if config.streams else 1, axis=1)

        layers = range(config.layer_count)
        pattern = _shortest_period(
            [_Kind(i in config.delta_layers, i in config.expert_layers) for i in layers]
        )

        def run_period(period: jax.Array, carry: _Carry) -> _Carry:
            for _, run in itertools.groupby(range(len(pattern)), pattern.__getitem__):
                offsets = list(run)
                layer = functools.partial(self._layer, step, pattern, offsets, period)
                is_one = len(offsets) == 1
                carry = layer(0, carry) if is_one else lax.fori_loop(0, len(offsets), layer, carry)
            return carry

        streams, cache = lax.fori_loop(0, len(layers) // len(pattern), run_period, (streams, cache))
        return self.before_head(streams, 0, step)[0], cache

    def _layer(
        self,
        step: Step,
        pattern: list[_Kind],
        offsets: list[int],
        period: jax.Array,
        turn: jax.Array | int,
        carry: _Carry,
    ) -> _Carry:
        """`offsets` are adjacent layers of one kind in the pattern. `turn` counts among them."""
        (streams, cache), first = carry, offsets[0]
        kind, layer = pattern[first], period * len(pattern) + first + turn

        def index_among(flags: list[bool]) -> jax.Array:
            """How many earlier layers are of the same kind as this one."""
            return period * flags.count(flags[first]) + flags[:first].count(flags[first]) + turn

        if self.ngrams is not None and any(
            i % len(pattern) in offsets for i in self.ngrams.config.layers
        ):
            streams, cache = self.ngrams(streams, cache, layer, step)
        mixer = self.delta if kind.is_delta else self.attention
        mlp = self.experts if kind.has_experts else self.dense
        assert mixer is not None
        assert mlp is not None

        x, shares = self.before_mixer(streams, layer, step)
        x, cache = mixer(x, cache, index_among([one.is_delta for one in pattern]), step)
        streams += shares * self.partition.total(x, "heads")[:, None]
        x, shares = self.before_mlp(streams, layer, step)
        x = mlp(x, index_among([one.has_experts for one in pattern]), step)
        streams += shares * self.partition.total(x, "width")[:, None]
        if (images := step.batch.images) is not None and len(images.features) > 1:
            streams += (
                jnp.asarray(images.features).at[layer + 1].get(mode="fill", fill_value=0)[:, None]
            )
        return streams, cache


def _shortest_period(kinds: list[_Kind]) -> list[_Kind]:
    """The shortest run of layers that, repeated, gives them all. It is compiled once."""
    runs = (kinds[:length] for length in range(1, len(kinds) + 1))
    return next(run for run in runs if run * (len(kinds) // len(run)) == kinds)
