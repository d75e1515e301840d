"""The decoder layers that every family shares.

A layer has a token mixer, which is attention or a Gated DeltaNet, and then an MLP. A module holds
the stacked parameters of all layers of its kind, and is called with a layer's index. A step thus
has only a few dozen arguments, and kernels index into the stack without copying a layer out.
"""

import functools
import itertools
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

from callwright.kernels_pallas.common.weight import pad_axis
from callwright.model.batch import FINAL_NORM, Step, Taps
from callwright.model.cache.state import Cache
from callwright.model.config import ModelConfig, Precision
from callwright.model.layers.attention import SelfAttention
from callwright.model.layers.gated_delta_net import GatedDeltaNet
from callwright.model.layers.linear import Dense
from callwright.model.layers.moe import DenseMLP, MoE
from callwright.model.layers.ngram_embedding import NgramLayer
from callwright.model.layers.residual import LayerInput, Streams, residual
from callwright.model.sharding.partition import Partition

_Carry = tuple[Streams, Cache, Taps | None]
_Item = TypeVar("_Item")


class _Kind(NamedTuple):
    is_delta: bool
    has_experts: bool
    may_have_ngrams: bool


class Decoder(nnx.Module):
    """A new decoder has shapes but no weights. Its methods run on one device's shard."""

    def __init__(self, config: ModelConfig, precision: Precision, partition: Partition) -> None:
        layers, hidden = config.layer_count, config.hidden_size
        dense_count, placement = len(config.dense_layers), (precision, partition)
        self.config, self.precision, self.partition = config, precision, partition
        self.ngrams = NgramLayer(config, config.ngrams, precision) if config.ngrams else None
        self.before_mixer = residual(config, precision, layers)
        self.attention = SelfAttention(config, *placement)
        self.delta = GatedDeltaNet(config, config.delta, *placement) if config.delta else None
        self.before_mlp = residual(config, precision, layers)
        self.experts = MoE(config.experts, hidden, *placement) if config.experts else None
        self.dense = (
            DenseMLP(dense_count, hidden, config.mlp_width, *placement) if dense_count else None
        )
        self.before_head = residual(config, precision, 1, writes=False)

    def decode(
        self,
        x: jax.Array,  # [rows, hidden]
        cache: Cache,
        step: Step,
    ) -> tuple[jax.Array, Cache, Taps | None]:  # [tokens, hidden] after the final norm
        """There are taps if the step has controls."""
        config = self.config
        if config.streams:
            streams = Streams(jnp.repeat(x[:, None], config.streams.count, axis=1))
        else:
            streams = Streams(x[:, None], jnp.zeros((1, *x.shape), self.precision.dtype))
        step = step.with_query_tiles(self.attention.heads.local // self.attention.kv_heads.local)
        run = self._unrolled if step.kernels.unrolls(step.tokens.most) else self._rolled
        routes = len(config.expert_layers), len(x), config.experts.chosen if config.experts else 0
        empty = step.controls and Taps(jnp.zeros(x.shape), jnp.zeros(routes, jnp.int32))
        streams, cache, taps = run(step, (streams, cache, empty))
        first = jnp.int32(0)
        hidden = self.before_head(streams, first, step, [], first).x
        if taps and step.controls:
            is_final = step.controls.tapped_layers[:, None] == FINAL_NORM
            experts = step.gathered(taps.experts.swapaxes(0, 1)).swapaxes(0, 1)
            taps = Taps(step.gathered(jnp.where(is_final, hidden, taps.hidden)), experts)
        return step.gathered(hidden), cache, taps

    def _unrolled(self, step: Step, carry: _Carry) -> _Carry:
        """Without a loop, a GPU runs the step as one CUDA graph. Each kind is traced once."""
        layer = jax.jit(functools.partial(self._layer, step), static_argnums=0)
        for kind, indices in zip(*_layers_of(self.config), strict=True):
            carry = layer(kind, tuple(indices), carry)
        return carry

    def _rolled(self, step: Step, carry: _Carry) -> _Carry:
        """Loop over the layers, so that compile time does not grow with the model's depth.

        Qwen3.5 repeats three DeltaNet layers and one attention layer. An outer loop runs over the
        repeats and an inner loop over the three, so only two layers are compiled.
        """
        kinds, indices = _layers_of(self.config)
        pattern = _shortest_period(kinds)

        def run_layer(kind: _Kind, first: int, period: Any, turn: Any, carry: _Carry) -> _Carry:
            # Computed, because on a GPU each lookup in the table would be a kernel launch.
            strides = indices[(first + len(pattern)) % len(kinds)] - indices[first]
            own = tuple(a + period * b + turn for a, b in zip(indices[first], strides, strict=True))
            (values, update), cache, taps = self._layer(step, kind, own, carry)
            if update is not None:  # a loop's carry must keep its shape
                update = update.sum(0, keepdims=True).astype(self.precision.dtype)
            return Streams(values, update), cache, taps

        def run_period(period: jax.Array, carry: _Carry) -> _Carry:
            first = 0
            for kind, run in itertools.groupby(pattern):
                layer, count = functools.partial(run_layer, kind, first, period), len(list(run))
                carry = layer(0, carry) if count == 1 else lax.fori_loop(0, count, layer, carry)
                first += count
            return carry

        result: _Carry = lax.fori_loop(0, len(kinds) // len(pattern), run_period, carry)
        return result

    def _layer(
        self, step: Step, kind: _Kind, indices: tuple[jax.Array, ...], carry: _Carry
    ) -> _Carry:
        (streams, cache, taps), (layer, mixer_index, mlp_index) = carry, indices
        if self.ngrams is not None and kind.may_have_ngrams:
            values, cache = self.ngrams(streams.values, cache, layer, step)
            streams = streams._replace(values=values)
        mixer = self.delta if kind.is_delta else self.attention
        mlp = self.experts if kind.has_experts else self.dense
        assert mixer is not None
        assert mlp is not None

        def read(norm: Any, streams: Streams, dense: list[Dense], index: jax.Array) -> LayerInput:
            inputs: LayerInput = norm(streams, layer, step, dense, index)
            pairs = zip(dense, inputs.dense_outputs, strict=True)
            return inputs._replace(
                dense_outputs=[step.adapted(*one, inputs.x, index) for one in pairs]
            )

        inputs = read(self.before_mixer, streams, mixer.dense_projections(), mixer_index)
        update, cache = mixer(inputs, cache, mixer_index, step)
        streams = inputs.write(self.partition.all_reduce_parts(update, "heads"))
        inputs = read(self.before_mlp, streams, mlp.dense_projections(), mlp_index)
        streams = inputs.write(self._mlp_output(mlp, inputs, mlp_index, step))
        if (images := step.batch.images) is not None and len(images.features) > 1:
            features = jnp.asarray(images.features).at[layer + 1].get(mode="fill", fill_value=0)
            streams = streams._replace(values=streams.values + features[:, None])
        if taps:
            streams, taps = self._controlled(step, layer, streams, taps)
        if taps and kind.has_experts:
            _, experts = lax.top_k(inputs.dense_outputs[0], taps.experts.shape[-1])
            taps = taps._replace(experts=taps.experts.at[mlp_index].set(experts))
        return streams, cache, taps

    def _mlp_output(
        self, mlp: MoE | DenseMLP, inputs: LayerInput, index: jax.Array, step: Step
    ) -> jax.Array:  # [parts, rows, hidden]
        if step.exchange is None:
            return self.partition.all_reduce_parts(mlp(inputs, index, step), "width")
        x, *dense_outputs = (
            pad_axis(step.gathered(one), 0, step.whole.rows)
            for one in (inputs.x, *inputs.dense_outputs)
        )
        parts = mlp(inputs._replace(x=x, dense_outputs=dense_outputs), index, step.whole)
        return pad_axis(step.exchange.combine(parts), 0, step.rows)[None]

    def _controlled(
        self, step: Step, layer: jax.Array, streams: Streams, taps: Taps
    ) -> tuple[Streams, Taps]:
        """Steer a layer's output, and then tap it. Of several streams, the tap is the mean."""
        assert step.controls is not None
        _, tapped_layers, steered_layers, vectors = step.controls
        values = streams.values + jnp.where(steered_layers[:, None] == layer, vectors, 0)[:, None]
        output = values.mean(1)
        if streams.update is not None:
            output += self.config.residual_scale * streams.update.sum(0, dtype=output.dtype)
        hidden = jnp.where(tapped_layers[:, None] == layer, output, taps.hidden)
        return streams._replace(values=values), taps._replace(hidden=hidden)


def _layers_of(config: ModelConfig) -> tuple[list[_Kind], np.ndarray]:
    """Each layer's kind, and [layers, 3]: its number and its index in its mixer and its MLP."""
    layers = range(config.layer_count)
    plain = [(i in config.delta_layers, i in config.expert_layers) for i in layers]
    indices = [[i, *(np.equal(plain[:i], plain[i]).sum(0) if i else (0, 0))] for i in layers]
    # Marking only the few n-gram layers would break the pattern, so every repeat is marked.
    period = len(_shortest_period(plain))
    places = {layer % period for layer in config.ngrams.layers} if config.ngrams else set()
    return [_Kind(*plain[i], i % period in places) for i in layers], np.array(indices, np.int32)


def _shortest_period(kinds: list[_Item]) -> list[_Item]:
    """The shortest prefix that gives the whole list when it is repeated."""
    runs = (kinds[:length] for length in range(1, len(kinds) + 1))
    return next(run for run in runs if run * (len(kinds) // len(run)) == kinds)
