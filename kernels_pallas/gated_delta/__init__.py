"""The gated delta rule (Yang et al., 2025), for any mix of prefill and decode.

    gated_delta(inputs, states, layer, schedule) -> [tokens, heads, value size], states

`states` is float32 [layers, slots, heads, value size, key size], and is updated in place. The
outputs for padding are unspecified. For each token of a sequence, in each head:

    S = S * exp(log_decay)
    S = S + outer(rate * (value - S @ key), key)
    output = S @ query
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp

from callwright.kernels_pallas.common.kernel import Kernel


@dataclass(frozen=True)
class DeltaKernel(Kernel):
    head_alignment: int  # key and value heads are padded to a multiple of this size


class DeltaInputs(NamedTuple):
    """All float32. Adjacent heads share a query and a key."""

    queries: jax.Array  # [tokens, key heads, key size]
    keys: jax.Array  # [tokens, key heads, key size]
    values: jax.Array  # [tokens, heads, value size]
    log_decays: jax.Array  # [tokens, heads]
    rates: jax.Array  # [tokens, heads] the paper's beta


class StateLayout(NamedTuple):
    """Where a step's sequences, or "rows", keep their state. They come in order, then padding."""

    sequences: jax.Array  # [tokens] each token's row; one past the last marks padding
    slots: jax.Array  # [rows] an index into `states`
    committed: jax.Array  # [rows] the state is stored after this many of the row's tokens

    @property
    def lengths(self) -> jax.Array:
        """[rows]."""
        return (self.sequences[:, None] == jnp.arange(len(self.slots))).sum(0)

    @property
    def starts(self) -> jax.Array:
        """[rows]: the index of each row's first token."""
        return jnp.cumsum(self.lengths) - self.lengths

    @property
    def offsets(self) -> jax.Array:
        """[tokens]: each token's place within its row."""
        return jnp.arange(len(self.sequences)) - self.of_token(self.starts)

    def of_token(self, per_row: jax.Array) -> jax.Array:
        """[rows] -> [tokens]. Padding gets 0."""
        return jnp.asarray(per_row).at[self.sequences].get(mode="fill", fill_value=0)
