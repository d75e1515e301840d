"""Grouped-query attention over the paged cache."""

import jax
import jax.numpy as jnp
from flax import nnx

from callwright.kernels_pallas.paged_attention import KVPages
from callwright.kernels_pallas.weight import pad_axis
from callwright.model.cache import Cache, write_tokens
from callwright.model.config import ModelConfig
from callwright.model.indexer import Indexer
from callwright.model.layers import Norm
from callwright.model.linear import Linear
from callwright.model.quantize import Precision
from callwright.model.rotary import rotate
from callwright.model.sharding import Partition, Split
from callwright.model.step import Step


class Attention(nnx.Module):
    def __init__(self, config: ModelConfig, precision: Precision, partition: Partition) -> None:
        layers, hidden = len(config.attention_layers), config.hidden_size
        head_size = config.head_size
        self.heads, self.kv_heads = partition.heads(config.heads), partition.heads(config.kv_heads)

        def linear(outputs: int | Split, inputs: int | Split) -> Linear:
            storage = precision.other_format, precision.dtype
            return Linear(layers, outputs, inputs, *storage, bias=config.attention_bias)

        def head_norm() -> Norm | None:
            norm = Norm(layers, head_size, config.norm_epsilon, config.norm_offset)
            return norm if config.query_key_norm else None

        self.config = config
        # With a gate, each head's query is followed by its gate.
        self.query = linear(self.heads.times(head_size * (1 + config.attention_gate)), hidden)
        self.key = linear(self.kv_heads.times(head_size), hidden)
        self.value = linear(self.kv_heads.times(head_size), hidden)
        self.output = linear(hidden, self.heads.times(head_size))
        self.query_norm = head_norm()
        self.key_norm = head_norm()
        self.indexer = Indexer(config, config.indexer, precision) if config.indexer else None

    def __call__(
        self, x: jax.Array, cache: Cache, layer: jax.Array, step: Step
    ) -> tuple[jax.Array, Cache]:
        """[tokens, hidden] -> its heads' share of the same. `layer` counts layers of this kind."""
        config, pages = self.config, cache.attention
        queries = self.query.of_step(x, layer, step).reshape(len(x), self.heads.local, -1)
        queries, gates = jnp.split(queries, [config.head_size], axis=-1)
        keys, values = (
            linear.of_step(x, layer, step).reshape(len(x), -1, config.head_size)
            for linear in (self.key, self.value)
        )
        if self.query_norm is not None and self.key_norm is not None:
            queries, keys = self.query_norm(queries, layer), self.key_norm(keys, layer)
        queries, keys, values = (
            pad_axis(heads.astype(self.query.dtype), 2, pages.keys.shape[-1] // self.kv_heads.local)
            for heads in (rotate(queries, step.rotation), rotate(keys, step.rotation), values)
        )
        # A page's next holder weighs stale values by zero, which would not hide a NaN. The key
        # keeps its own, so this sequence still fails.
        values = jnp.where(jnp.isfinite(values), values, 0)
        pages = KVPages(
            write_tokens(pages.keys, layer, step.layout, keys),
            write_tokens(pages.values, layer, step.layout, values),
        )
        cache = cache._replace(attention=pages)
        if self.indexer is None:
            attend = step.kernels.paged_attention.run
            mixed = attend(queries, pages, layer, step.layout, config.attention_scale)
        else:
            mixed, cache = self.indexer.attend(x, queries, cache, layer, step)
        mixed = mixed[..., : config.head_size]
        if config.attention_gate:
            mixed = mixed * jax.nn.sigmoid(gates)
        return self.output.of_step(mixed.reshape(len(x), -1), layer, step), cache
