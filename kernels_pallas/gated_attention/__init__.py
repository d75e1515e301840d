"""All of an attention layer between its projections: QK-norm, RoPE, the cache write, and the gate.

    gated_attention(heads, rotation, cache, layer, layout, tokens) -> [rows, heads * size], cache

`rotation` is RoPE's cosines and sines, [2, rows, 1, rotary size / 2].
"""

import dataclasses
from typing import Any

import jax

from callwright.kernels_pallas.common.operands import NormWeights, static


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class AttentionHeads:
    """The outputs of the Q, K and V projections, and the layer's settings."""

    queries: jax.Array  # [rows, heads * size]; with a gate, each query is followed by its gate
    keys: jax.Array  # [rows, KV heads * size]
    values: jax.Array  # [rows, KV heads * size]
    query_norm: NormWeights | None
    key_norm: NormWeights | None
    size: int = static()
    has_gate: bool = static()
    scale: float = static()
    dtype: Any = static()  # of the rotated heads, and of the result

    @property
    def count(self) -> int:
        return self.queries.shape[1] // self.size // (1 + self.has_gate)

    @property
    def kv_count(self) -> int:
        return self.keys.shape[1] // self.size
