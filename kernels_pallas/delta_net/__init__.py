"""All of a Gated DeltaNet layer between its projections.

    delta_net(projected, weights, state, layer, schedule) -> [rows, heads * value size], state

That is the causal conv1d, the L2 norm of queries and keys, the gates, the delta rule (which is
`gated_delta`), and the gated RMSNorm.
"""

import dataclasses
from typing import Any, Literal, NamedTuple

import jax

from callwright.kernels_pallas.common.operands import NormWeights, static

L2_NORM_EPSILON = 1e-6


class Projected(NamedTuple):
    """The outputs of the input projections. z, a and b are their names in transformers."""

    mixed: jax.Array  # [rows, channels]: queries, keys, then values
    gates: jax.Array  # [rows, heads * value size] z, for the gated RMSNorm
    time_steps: jax.Array  # [rows, heads] a, before the bias and the softplus
    rates: jax.Array  # [rows, heads] b, before the sigmoid


class DeltaState(NamedTuple):
    matrices: jax.Array  # [layers, slots, heads, value size, key size], perhaps padded
    recent: jax.Array  # [layers, slots, (taps - 1) * channels]: the convolution's last inputs


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DeltaWeights:
    taps: jax.Array  # [layers, taps, channels] the conv1d's weights
    time_step_bias: jax.Array  # [layers, heads] dt_bias
    log_forgetting: jax.Array  # [layers, heads] A_log
    norm: NormWeights
    key_heads: int = static()
    key_size: int = static()
    gate: Literal["silu", "sigmoid"] = static()
    dtype: Any = static()  # of the result

    @property
    def value_size(self) -> int:
        return self.norm.scales.shape[1]
