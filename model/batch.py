"""The inputs of one forward pass."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp

from callwright.kernels_pallas.common.operands import TokenCount
from callwright.kernels_pallas.common.weight import pad_axis
from callwright.kernels_pallas.gated_delta import StateLayout
from callwright.kernels_pallas.gated_delta.schedule import Schedule, schedule_of
from callwright.kernels_pallas.paged_attention import TokenLayout
from callwright.kernels_pallas.paged_attention.query_tiles import plan_once
from callwright.kernels_pallas.registry import Kernels, Operations
from callwright.model.layers.rope import RotaryConfig, rotation


class ImageInputs(NamedTuple):
    is_image: jax.Array  # [tokens]
    features: jax.Array  # [1 + deep layers, tokens, hidden]; zero for text
    coordinates: jax.Array  # [3, tokens] the time, row and column that M-RoPE uses as positions
    group_coordinates: jax.Array | None = None  # of the first token in each one's indexer group


class Batch(NamedTuple):
    """A ragged batch: some tokens from each sequence, end to end, followed by padding."""

    tokens: jax.Array  # [tokens]
    layout: TokenLayout
    logit_tokens: jax.Array  # [rows] the indices of the tokens whose logits are wanted
    states: StateLayout | None = None  # only for a model with recurrent layers
    images: ImageInputs | None = None
    ngrams: jax.Array | None = None  # [n-gram layers, tokens, size]


@dataclass(frozen=True)
class Step:
    """The context of one forward pass: values that are computed once and used by every layer."""

    kernels: Kernels
    batch: Batch
    tokens: TokenCount
    rotation: jax.Array  # [2, rows, 1, rotated size / 2] the cosines and sines of RoPE
    delta_schedule: Schedule | None

    @classmethod
    def of(cls, batch: Batch, places: jax.Array, rotary: RotaryConfig, kernels: Kernels) -> "Step":
        """Pad the batch to the rows that the kernels need. `places` holds the RoPE positions."""
        most = len(batch.tokens)
        tokens = TokenCount(batch.layout.is_real.sum(keepdims=True), most)
        batch = _padded(batch, rows := kernels.rows_for(most))
        turns = rotation(rotary, pad_axis(places, -1, rows))
        return cls(kernels, batch, tokens, turns, batch.states and schedule_of(batch.states))

    def with_query_tiles(self, heads_per_kv_head: int) -> "Step":
        layout = plan_once(self.layout, heads_per_kv_head, self.kernels.paged_attention)
        return replace(self, batch=self.batch._replace(layout=layout))

    @property
    def operations(self) -> Operations:
        return self.kernels.operations(self.tokens.most)

    @property
    def layout(self) -> TokenLayout:
        return self.batch.layout


def _padded(batch: Batch, rows: int) -> Batch:
    layout, images = batch.layout, batch.images
    spare = 0, rows - len(batch.tokens)
    sequences = jnp.pad(layout.sequences, spare, constant_values=len(layout.page_table))
    if images:
        images = images._replace(
            is_image=jnp.pad(images.is_image, spare), features=pad_axis(images.features, 1, rows)
        )
    return batch._replace(
        tokens=jnp.pad(batch.tokens, spare),
        layout=layout._replace(sequences=sequences, positions=jnp.pad(layout.positions, spare)),
        states=batch.states and batch.states._replace(sequences=sequences),
        images=images,
        ngrams=None if batch.ngrams is None else pad_axis(batch.ngrams, 1, rows),
    )
