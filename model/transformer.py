"""The decoder that every family shares. The residual stream is float32 throughout."""

import jax
from flax import nnx
from jax import lax

from callwright.kernels_pallas.kernels import Kernels
from callwright.kernels_pallas.selection import Workload
from callwright.model.attention import Attention
from callwright.model.cache import Cache
from callwright.model.config import ModelConfig
from callwright.model.feed_forward import DenseMlp, Experts
from callwright.model.layers import Linear, Norm
from callwright.model.quantize import Precision
from callwright.model.rotary import rotation
from callwright.model.step import Batch, Step

_Carry = tuple[jax.Array, Cache]


class Transformer(nnx.Module):
    def __init__(self, config: ModelConfig, precision: Precision) -> None:
        layers, hidden, epsilon = config.layer_count, config.hidden_size, config.norm_epsilon
        dense_count = len(config.dense_layers)

        def table() -> Linear:
            storage = precision.other_format, precision.dtype
            return Linear((1,), config.vocabulary_size, hidden, *storage)

        self.config = config
        self.precision = precision
        self.embedding = table()
        self.attention_norm = Norm(layers, hidden, epsilon)
        self.attention = Attention(config, precision)
        self.mlp_norm = Norm(layers, hidden, epsilon)
        self.experts = Experts(config.experts, hidden, precision) if config.experts else None
        self.dense = (
            DenseMlp((dense_count,), hidden, config.mlp_width, precision) if dense_count else None
        )
        self.final_norm = Norm(1, hidden, epsilon)
        self.head = None if config.tied_embeddings else table()

    def __call__(self, batch: Batch, cache: Cache, kernels: Kernels) -> tuple[jax.Array, Cache]:
        """The last hidden state of every token [tokens, hidden], and the cache with them added."""
        config, layout = self.config, batch.layout
        step = Step(kernels, layout, rotation(config.rotary, config.head_size, layout.positions))
        kinds = [layer in config.expert_layers for layer in range(config.layer_count)]
        pattern = _shortest_period(kinds)

        def run_period(period: jax.Array, carry: _Carry) -> _Carry:
            for offset, has_experts in enumerate(pattern):
                layer = period * len(pattern) + offset
                index = period * pattern.count(has_experts) + pattern[:offset].count(has_experts)
                mlp = self.experts if has_experts else self.dense
                assert mlp is not None
                carry = self._layer(*carry, layer, mlp, index, step)
            return carry

        x = self.embedding.rows(batch.tokens) * config.embedding_scale
        x, cache = lax.fori_loop(0, len(kinds) // len(pattern), run_period, (x, cache))
        return self.final_norm(x, 0), cache

    def logits(self, hidden: jax.Array, kernels: Kernels) -> jax.Array:
        """[rows, hidden] -> float32 [rows, vocabulary]."""
        head = self.embedding if self.head is None else self.head
        return head(hidden, 0, kernels.grouped_matmul, len(hidden)) * self.config.logit_scale

    def workload(self) -> Workload:
        config = self.config
        weights = [part.weight for _, part in nnx.iter_graph(self) if isinstance(part, Linear)]
        return Workload(
            weights, config.heads, config.kv_heads, config.head_size, self.precision.dtype
        )

    def _layer(
        self,
        x: jax.Array,
        cache: Cache,
        layer: jax.Array,
        mlp: Experts | DenseMlp,
        mlp_index: jax.Array,
        step: Step,
    ) -> _Carry:
        scale = self.config.residual_scale
        mixed, pages = self.attention(self.attention_norm(x, layer), cache.attention, layer, step)
        x += scale * mixed
        x += scale * mlp(self.mlp_norm(x, layer), mlp_index, step)
        return x, cache._replace(attention=pages)


def abstract_model(config: ModelConfig, precision: Precision) -> Transformer:
    """A model that has every shape and dtype, and takes no memory."""
    return nnx.eval_shape(lambda: Transformer(config, precision))


def _shortest_period(kinds: list[bool]) -> list[bool]:
    """The shortest run of layers that, repeated, gives them all. Only that run is compiled."""
    runs = (kinds[:length] for length in range(1, len(kinds) + 1))
    return next(run for run in runs if run * (len(kinds) // len(run)) == kinds)
