"""All of a Gated DeltaNet layer between its projections.

That is the convolution, the unit queries and keys, the decay and rate, the delta rule, and the
gated RMSNorm.

    delta_net(projected, weights, state, layer, schedule) -> [rows, heads * value size], state
"""

import dataclasses
from typing import Any, Literal, NamedTuple

import jax

from callwright.kernels_pallas.common.operands import NormWeights, static

UNIT_EPSILON = 1e-6


class Projected(NamedTuple):
    mixed: jax.Array  # [rows, channels]: queries, keys, then values
    gates: jax.Array  # [rows, heads * value size]
    time_steps: jax.Array  # [rows, heads]
    rates: jax.Array  # [rows, heads], before the sigmoid


class DeltaState(NamedTuple):
    matrices: jax.Array  # [layers, slots, heads, value size, key size], perhaps padded
    recent: jax.Array  # [layers, slots, (taps - 1) * channels]: the convolution's last inputs


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DeltaWeights:
    taps: jax.Array  # [layers, taps, channels]
    time_step_bias: jax.Array  # [layers, heads]
    log_forgetting: jax.Array  # [layers, heads]
    norm: NormWeights
    key_heads: int = static()
    key_size: int = static()
    gate: Literal["silu", "sigmoid"] = static()
    dtype: Any = static()
    """Of the result."""

    @property
    def value_size(self) -> int:
        return self.norm.scales.shape[1]
