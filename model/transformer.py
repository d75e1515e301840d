"""A whole model: tokens and images in, logits out."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from callwright.kernels_pallas.common.operands import MAX_DECODE_TOKENS, TokenCount
from callwright.kernels_pallas.common.weight import pad_axis
from callwright.kernels_pallas.registry import Kernels
from callwright.model.batch import Batch, Step, Taps
from callwright.model.cache.state import Cache
from callwright.model.config import ModelConfig, Precision
from callwright.model.decoder import Decoder
from callwright.model.layers.linear import Linear, project
from callwright.model.layers.lora import LowRank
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
            vocabulary = partition.bands("vocabulary", config.vocabulary_size)
            return Linear(1, vocabulary, hidden, precision.other_format, precision.dtype)

        self.embedding = table()
        self.vision = VisionTower(config.vision, hidden, precision.dtype) if config.vision else None
        self.head = None if config.tied_embeddings else table()
        self.drafter = MTPHead(config, precision, partition) if config.has_drafter else None

    def __call__(self, batch: Batch, cache: Cache, kernels: Kernels) -> tuple[jax.Array, Cache]:
        """Return the final hidden states [tokens, hidden] and the updated cache."""
        return self.controlled(batch, cache, kernels)[:2]

    def controlled(
        self,
        batch: Batch,
        cache: Cache,
        kernels: Kernels,
        factors: dict[int, LowRank] | None = None,
    ) -> tuple[jax.Array, Cache, Taps | None]:
        """The same, with the taps of a batch that has controls. `factors` are `Adapters.of`."""
        places = batch.images.coordinates if batch.images else batch.layout.positions
        step = Step.of(batch, places, self.config.rotary, kernels, self.partition)
        step = step.with_adapters(factors) if factors else step
        x = step.own(self.embed(step.whole.batch.tokens))
        if images := step.batch.images:
            x = jnp.where(images.is_image[:, None], images.features[0], x)
        return self.decode(x, cache, step)

    @jax.named_scope("embedding")
    def embed(self, tokens: jax.Array) -> jax.Array:  # [tokens] -> [tokens, hidden]
        rows = self.partition.all_reduce(self.embedding.rows(tokens), "vocabulary")
        return rows * self.config.embedding_scale

    @property
    def output_head(self) -> Linear:
        return self.embedding if self.head is None else self.head

    @jax.named_scope("lm_head")
    def own_logits(
        self,
        hidden: jax.Array,  # [rows, hidden]
        kernels: Kernels,
    ) -> jax.Array:  # float32 [rows, this device's shard of the vocabulary], -inf for padding
        rows, shard, size = len(hidden), self.output_head.outputs, self.config.vocabulary_size
        if rows > MAX_DECODE_TOKENS:  # prefill kernels may quantize activations, so avoid them
            kernels = dataclasses.replace(kernels, prefill_matmul=None, fused={})
        operations = kernels.operations(rows)
        x, tokens = pad_axis(hidden, 0, kernels.rows_for(rows)), TokenCount.exactly(rows)
        (logits,) = project([self.output_head], x, 0, operations, tokens)
        is_real = shard.own_part() * shard.local + jnp.arange(shard.local) < size
        return jnp.where(is_real, logits[:rows] * self.config.logit_scale, -jnp.inf)

    def greedy_tokens(self, hidden: jax.Array, kernels: Kernels) -> jax.Array:  # [rows]
        """The argmax of the logits. Devices all-gather only their own best token."""
        logits, shard = self.own_logits(hidden, kernels), self.output_head.outputs
        best = logits.argmax(-1) + shard.own_part() * shard.local
        if not shard.mesh_axes:
            return best
        peaks, tokens = lax.all_gather((logits.max(-1), best), shard.mesh_axes)
        return jnp.take_along_axis(tokens, peaks.argmax(0)[None], 0)[0]
