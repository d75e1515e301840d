"""A whole model: tokens and images in, logits out."""

import jax
import jax.numpy as jnp
from jax import lax

from callwright.kernels_pallas.kernels import Kernels
from callwright.kernels_pallas.selection import Workload
from callwright.model.cache import Cache
from callwright.model.config import ModelConfig
from callwright.model.decoder import Decoder
from callwright.model.drafter import Drafter
from callwright.model.linear import Linear, linears_of
from callwright.model.quantize import Precision
from callwright.model.rotary import rotation
from callwright.model.sharding import ONE_DEVICE, Partition
from callwright.model.step import Batch, Step
from callwright.model.vision import VisionTower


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
        self.drafter = Drafter(config, precision, partition) if config.has_drafter else None

    def __call__(self, batch: Batch, cache: Cache, kernels: Kernels) -> tuple[jax.Array, Cache]:
        """The last hidden state of every token [tokens, hidden], and the cache with them added."""
        x, places = self.embed(batch.tokens), batch.layout.positions
        if (images := batch.images) is not None:
            x = jnp.where(images.is_image[:, None], images.features[0], x)
            places = images.coordinates
        return self.decode(x, cache, Step(kernels, batch, rotation(self.config.rotary, places)))

    def embed(self, tokens: jax.Array) -> jax.Array:
        rows = self.partition.total(self.embedding.rows(tokens), "vocabulary")
        return rows * self.config.embedding_scale

    def logits(self, hidden: jax.Array, kernels: Kernels) -> jax.Array:
        """[rows, hidden] -> float32 [rows, vocabulary]."""
        head = self.embedding if self.head is None else self.head
        logits = head(hidden, 0, kernels.grouped_matmul, len(hidden))
        if names := head.outputs.mesh_axes:
            logits = lax.all_gather(logits, names, axis=1, tiled=True)
        return logits[:, : self.config.vocabulary_size] * self.config.logit_scale

    def workload(self) -> Workload:
        attention, delta = self.attention, self.delta
        delta_heads = None
        if delta is not None:
            sizes = delta.config.key_size, delta.config.value_size
            delta_heads = delta.key_heads.local, delta.heads.local, *sizes
        return Workload(
            [stack.local_weight for one in linears_of(self).values() for stack in one.stacks],
            attention.heads.local,
            attention.kv_heads.local,
            self.config.head_size,
            self.precision.dtype,
            delta_heads,
            self.precision.has_fp8_cache,
        )
