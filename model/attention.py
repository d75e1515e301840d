"""Grouped-query attention over the paged cache."""

import jax
from flax import nnx

from callwright.kernels_pallas.paged_attention import KVPages
from callwright.kernels_pallas.weight import pad_axis
from callwright.model.cache import write_tokens
from callwright.model.config import ModelConfig
from callwright.model.layers import Linear, Norm
from callwright.model.quantize import Precision
from callwright.model.rotary import rotate
from callwright.model.step import Step


class Attention(nnx.Module):
    def __init__(self, config: ModelConfig, precision: Precision) -> None:
        layers, hidden, head_size = config.layer_count, config.hidden_size, config.head_size

        def linear(outputs: int, inputs: int) -> Linear:
            storage = precision.other_format, precision.dtype
            return Linear((layers,), outputs, inputs, *storage, bias=config.attention_bias)

        def head_norm() -> Norm | None:
            return Norm(layers, head_size, config.norm_epsilon) if config.query_key_norm else None

        self.config = config
        self.query = linear(config.heads * head_size, hidden)
        self.key = linear(config.kv_heads * head_size, hidden)
        self.value = linear(config.kv_heads * head_size, hidden)
        self.output = linear(hidden, config.heads * head_size)
        self.query_norm = head_norm()
        self.key_norm = head_norm()

    def __call__(
        self, x: jax.Array, pages: KVPages, layer: jax.Array, step: Step
    ) -> tuple[jax.Array, KVPages]:
        """[tokens, hidden] -> the same, and the pages with these tokens added."""
        config, matmul = self.config, step.kernels.grouped_matmul
        queries, keys, values = (
            linear(x, layer, matmul, step.token_count).reshape(len(x), -1, config.head_size)
            for linear in (self.query, self.key, self.value)
        )
        if self.query_norm is not None and self.key_norm is not None:
            queries, keys = self.query_norm(queries, layer), self.key_norm(keys, layer)
        queries, keys, values = (
            pad_axis(heads.astype(pages.keys.dtype), 2, pages.keys.shape[-1] // config.kv_heads)
            for heads in (rotate(queries, step.rotation), rotate(keys, step.rotation), values)
        )
        pages = write_tokens(pages, layer, step.layout, keys, values)
        attend = step.kernels.paged_attention.run
        mixed = attend(queries, pages, layer, step.layout, config.attention_scale)
        mixed = mixed[..., : config.head_size].reshape(len(x), -1)
        return self.output(mixed, layer, matmul, step.token_count), pages
