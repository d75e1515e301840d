"""What one forward pass works on."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp

from callwright.kernels_pallas.common.operands import TokenCount
from callwright.kernels_pallas.common.weight import pad_axis
from callwright.kernels_pallas.gated_delta import StateLayout
from callwright.kernels_pallas.gated_delta.schedule import Schedule, schedule_of
from callwright.kernels_pallas.paged_attention import TokenLayout
from callwright.kernels_pallas.registry import Kernels, Operations
from callwright.model.layers.rope import RotaryConfig, rotation


class ImageInputs(NamedTuple):
    is_image: jax.Array  # [tokens]
    features: jax.Array  # [1 + deep layers, tokens, hidden]; zero for text
    coordinates: jax.Array  # [3, tokens] time, row and column, which rotate in place of positions


class Batch(NamedTuple):
    """Any number of tokens from each of several sequences, end to end, then padding.

    The last three are for the models that have such layers.
    """

    tokens: jax.Array  # [tokens]
    layout: TokenLayout
    logit_tokens: jax.Array  # [rows] the indices of the tokens whose logits are wanted
    states: StateLayout | None = None
    images: ImageInputs | None = None
    ngrams: jax.Array | None = None  # [n-gram layers, tokens, size]


@dataclass(frozen=True)
class Step:
    """What every layer of a pass shares, worked out once."""

    kernels: Kernels
    batch: Batch
    tokens: TokenCount
    rotation: jax.Array
    delta_schedule: Schedule | None

    @classmethod
    def of(cls, batch: Batch, places: jax.Array, rotary: RotaryConfig, kernels: Kernels) -> "Step":
        """Its batch is padded to the rows that the kernels need. `places` is as for `rotation`."""
        most = len(batch.tokens)
        tokens = TokenCount(batch.layout.is_real.sum(keepdims=True), most)
        batch = _padded(batch, rows := kernels.rows_for(most))
        turns = rotation(rotary, pad_axis(places, -1, rows))
        return cls(kernels, batch, tokens, turns, batch.states and schedule_of(batch.states))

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
