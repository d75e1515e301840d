"""All of an attention layer between its projections: QK-norm, RoPE, the cache write, and the gate.

    gated_attention(heads, rotation, cache, layer, layout, tokens) -> [rows, heads * size], cache

`rotation` is cosines and sines [2, rows, 1, turned size / 2].
"""

import dataclasses
from typing import Any

import jax

from callwright.kernels_pallas.common.operands import NormWeights, static


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class AttentionHeads:
    """Projections [rows, heads * size], and what is to be done with them."""

    queries: jax.Array
    """With a gate, each head's query is followed by its gate."""
    keys: jax.Array
    values: jax.Array
    query_norm: NormWeights | None
    key_norm: NormWeights | None
    size: int = static()
    has_gate: bool = static()
    scale: float = static()
    dtype: Any = static()
    """Of the queries that meet the cache, and of the result."""

    @property
    def count(self) -> int:
        return self.queries.shape[1] // self.size // (1 + self.has_gate)

    @property
    def kv_count(self) -> int:
        return self.keys.shape[1] // self.size
