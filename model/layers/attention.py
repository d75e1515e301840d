"""Grouped-query attention with RoPE, over the paged KV cache."""

import jax
import jax.numpy as jnp
from flax import nnx

from callwright.kernels_pallas.gated_attention import AttentionHeads
from callwright.kernels_pallas.gated_attention.reference import apply_gate, rotate_and_cache
from callwright.model.batch import Step
from callwright.model.cache.state import Cache
from callwright.model.config import ModelConfig, Precision
from callwright.model.layers.linear import Dense, Linear, project_adapted
from callwright.model.layers.residual import LayerInput
from callwright.model.layers.rms_norm import RMSNorm
from callwright.model.layers.sparse_attention import Indexer
from callwright.model.sharding.partition import Partition, Split


class SelfAttention(nnx.Module):
    def __init__(self, config: ModelConfig, precision: Precision, partition: Partition) -> None:
        layers, hidden = len(config.attention_layers), config.hidden_size
        head_size = config.head_size
        self.heads, self.kv_heads = partition.heads(config.heads), partition.heads(config.kv_heads)

        def linear(outputs: int | Split, inputs: int | Split) -> Linear:
            storage = precision.other_format, precision.dtype
            return Linear(layers, outputs, inputs, *storage, bias=config.attention_bias)

        def head_norm() -> RMSNorm | None:
            norm = RMSNorm(layers, head_size, config.norm_epsilon, config.norm_offset)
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

    @property
    def projections(self) -> list[Linear]:
        return [self.query, self.key, self.value]

    def dense_projections(self) -> list[Dense]:
        return []

    @jax.named_scope("attention")
    def __call__(
        self, inputs: LayerInput, cache: Cache, layer: jax.Array, step: Step
    ) -> tuple[jax.Array, Cache]:  # [parts, rows, hidden] partial sums over this device's heads
        config, operations = self.config, step.operations
        queries, keys, values = project_adapted(self.projections, inputs.x, layer, step)
        heads = AttentionHeads(
            *(queries, keys, values),
            query_norm=self.query_norm.weights if self.query_norm else None,
            key_norm=self.key_norm.weights if self.key_norm else None,
            size=config.head_size,
            has_gate=config.attention_gate,
            scale=config.attention_scale,
            dtype=self.query.dtype,
        )
        operands = heads, self._rotation(step, layer), cache.attention, layer, step.layout
        if self.indexer is None:
            mixed, pages = operations.gated_attention(*operands, step.tokens)
            cache = cache._replace(attention=pages)
        else:
            queries, pages = rotate_and_cache(*operands)
            cache = cache._replace(attention=pages)
            mixed, cache = self.indexer.attend(inputs.x, queries, cache, layer, step)
            mixed = apply_gate(heads, mixed)
        return self.output.in_parts(mixed, layer, step), cache

    def _rotation(self, step: Step, layer: jax.Array) -> jax.Array:
        if not self.config.nope_layers:
            return step.rotation
        no_turn = jnp.array([1.0, 0.0])[:, None, None, None]  # the cosine and the sine of zero
        return jnp.where(
            jnp.isin(layer, jnp.array(self.config.nope_layers)), no_turn, step.rotation
        )
