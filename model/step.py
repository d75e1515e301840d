"""What one forward pass works on."""

from dataclasses import dataclass
from typing import NamedTuple

import jax

from callwright.kernels_pallas.gated_delta import StateLayout
from callwright.kernels_pallas.kernels import Kernels
from callwright.kernels_pallas.paged_attention import TokenLayout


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
    """What every layer of a pass shares."""

    kernels: Kernels
    batch: Batch
    rotation: jax.Array

    @property
    def layout(self) -> TokenLayout:
        return self.batch.layout

    @property
    def states(self) -> StateLayout:
        assert self.batch.states is not None
        return self.batch.states

    @property
    def token_count(self) -> jax.Array:
        """Not counting padding."""
        return self.layout.is_real.sum()
