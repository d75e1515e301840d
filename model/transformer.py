"""A whole model: tokens and images in, logits out."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from callwright.kernels_pallas.common.operands import MAX_DECODE_TOKENS, TokenCount
from callwright.kernels_pallas.common.weight import pad_axis
from callwright.kernels_pallas.registry import Kernels
from callwright.model.batch import Batch, Step
from callwright.model.cache.state import Cache
from callwright.model.checkpoint.quantize import Precision
from callwright.model.config import ModelConfig
from callwright.model.decoder import Decoder
from callwright.model.layers.linear import Linear, project
from callwright.model.layers.mtp import MTPHead
from callwright.model.layers.vision import VisionTower
from callwright.model.sharding.partition import ONE_DEVICE, Partition


class Transformer(Decoder):
    def __init__(
        self, config: ModelConfig, precision: Precision, partition: Partition = ONE_DEVICE
    ) -> None:
        super().__init__(config, precision, partition)
        hidden = config.hidden_size

        def table() -> Linear:
            words = partition.bands("vocabulary", config.vocabulary_size)
            return Linear(1, words, hidden, precision.other_format, precision.dtype)

        self.embedding = table()
        self.vision = VisionTower(config.vision, hidden, precision.dtype) if config.vision else None
        self.head = None if config.tied_embeddings else table()
        self.drafter = MTPHead(config, precision, partition) if config.has_drafter else None

    def __call__(self, batch: Batch, cache: Cache, kernels: Kernels) -> tuple[jax.Array, Cache]:
        """The last hidden state of every token [tokens, hidden], and the cache with them added."""
        places = batch.images.coordinates if batch.images else batch.layout.positions
        step = Step.of(batch, places, self.config.rotary, kernels)
        x = self.embed(step.batch.tokens)
        if images := step.batch.images:
            x = jnp.where(images.is_image[:, None], images.features[0], x)
        return self.decode(x, cache, step)

    def embed(self, tokens: jax.Array) -> jax.Array:
        rows = self.partition.total(self.embedding.rows(tokens), "vocabulary")
        return rows * self.config.embedding_scale

    @property
    def output_head(self) -> Linear:
        return self.embedding if self.head is None else self.head

    def own_logits(self, hidden: jax.Array, kernels: Kernels) -> jax.Array:
        """[rows, hidden] -> float32 [rows, this device's words], with -inf for their padding."""
        rows, words = len(hidden), self.output_head.outputs
        if rows > MAX_DECODE_TOKENS:  # logits keep their precision, however many there are
            kernels = dataclasses.replace(kernels, prefill_matmul=None, fused={})
        operations = kernels.operations(rows)
        x, tokens = pad_axis(hidden, 0, kernels.rows_for(rows)), TokenCount.exactly(rows)
        (logits,) = project([self.output_head], x, 0, operations, tokens)
        is_word = (
            words.own_part() * words.local + jnp.arange(words.local) < self.config.vocabulary_size
        )
        return jnp.where(is_word, logits[:rows] * self.config.logit_scale, -jnp.inf)

    def likeliest(self, hidden: jax.Array, kernels: Kernels) -> jax.Array:
        """[rows, hidden] -> [rows]. Devices exchange only their own best words."""
        logits, words = self.own_logits(hidden, kernels), self.output_head.outputs
        best = logits.argmax(-1) + words.own_part() * words.local
        if not words.mesh_axes:
            return best
        peaks, tokens = lax.all_gather((logits.max(-1), best), words.mesh_axes)
        return jnp.take_along_axis(tokens, peaks.argmax(0)[None], 0)[0]
