"""Times a hybrid model's whole steps, with random fp8 weights and a greedy choice of token."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.shapes import CHOSEN_EXPERTS, MOST_CONTEXT, MOST_SEQUENCES, Load, Shapes
from benchmarks.timing import jit, seconds
from callwright.kernels_pallas.gated_delta import StateLayout
from callwright.kernels_pallas.kernels import Kernels
from callwright.kernels_pallas.paged_attention import TokenLayout
from callwright.model.cache_layout import empty_cache
from callwright.model.families import read_config
from callwright.model.quantize import Precision
from callwright.model.step import Batch
from callwright.model.transformer import Transformer


def hybrid_model(shapes: Shapes) -> Transformer:
    """With no weights yet."""
    assert shapes.delta_heads is not None
    head_keys = "num_attention_heads", "num_key_value_heads", "head_dim"
    delta_keys = "num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim"
    config = {
        "model_type": "qwen3_5_moe_text",
        "max_position_embeddings": MOST_CONTEXT,
        "num_hidden_layers": shapes.layers,
        "vocab_size": shapes.vocabulary,
        "hidden_size": shapes.hidden,
        "num_experts": shapes.experts,
        "num_experts_per_tok": CHOSEN_EXPERTS,
        "moe_intermediate_size": shapes.expert_width,
        "shared_expert_intermediate_size": shapes.expert_width,
        **dict(zip(head_keys, shapes.heads, strict=True)),
        **{f"linear_{key}": n for key, n in zip(delta_keys, shapes.delta_heads, strict=True)},
    }
    return Transformer(read_config(config), Precision.named("bfloat16", "fp8"))


class OneStream:
    """Steps with the shapes that the server gives to a lone request."""

    def __init__(self, model: Transformer, kernels: Kernels, load: Load) -> None:
        self._model, self._kernels, self._load = model, kernels, load
        self._pages = load.context // kernels.paged_attention.page_size
        weights, structure = jax.tree.flatten(model)

        @functools.partial(jit, donate_argnums=1)
        def forward(weights: list[jax.Array], cache: Any, batch: Batch) -> Any:
            model = structure.unflatten(weights)
            hidden, cache = model(batch, cache, kernels)
            return model.logits(hidden[batch.logit_tokens], kernels).argmax(-1), cache

        self._forward = functools.partial(forward, weights)

    def decode_seconds(self) -> float:
        """For a token at the end of the context. Each is fed the last one's choice."""
        batch = self._batch(self._load.context - 1, 1)

        def step(last: Any) -> Any:
            return self._forward(last[1], batch._replace(tokens=last[0]))

        return seconds(step, (batch.tokens, self._empty_cache()))

    def prefill_seconds(self) -> float:
        """For a prompt that fills the context."""
        size = self._load.step_tokens
        batches = [self._batch(start, size) for start in range(0, self._load.context, size)]

        def prompt(last: Any) -> Any:
            for batch in batches:
                last = self._forward(last[1], batch)
            return last

        return seconds(prompt, (None, self._empty_cache()), calls=1)

    def _empty_cache(self) -> Any:
        return empty_cache(self._model, self._kernels, self._pages, 1)

    def _batch(self, start: int, length: int) -> Batch:
        is_own = jnp.arange(min(length, MOST_SEQUENCES)) == 0
        pages = jnp.arange(MOST_CONTEXT // self._kernels.paged_attention.page_size) % self._pages
        sequences = jnp.zeros(length, int)
        layout = TokenLayout(sequences, jnp.arange(start, start + length), is_own[:, None] * pages)
        states = StateLayout(sequences, jnp.zeros(len(is_own), int), is_own * length)
        tokens = np.random.default_rng(start).integers(
            0, self._model.config.vocabulary_size, length
        )
        return Batch(jnp.asarray(tokens), layout, is_own * (length - 1), states)
