"""What one forward pass works on."""

from dataclasses import dataclass
from typing import NamedTuple

import jax

from callwright.kernels_pallas.kernels import Kernels
from callwright.kernels_pallas.paged_attention import TokenLayout


class Batch(NamedTuple):
    """Any number of tokens from each of several sequences, end to end, then padding."""

    tokens: jax.Array  # [tokens]
    layout: TokenLayout
    logit_tokens: jax.Array  # [rows] the indices of the tokens whose logits are wanted


@dataclass(frozen=True)
class Step:
    """What every layer of a pass shares."""

    kernels: Kernels
    layout: TokenLayout
    rotation: jax.Array

    @property
    def token_count(self) -> jax.Array:
        """Not counting padding."""
        return self.layout.is_real.sum()
