"""What the fused operations take, beside plain arrays."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from callwright.kernels_pallas.common.weight import Weight

MAX_DECODE_TOKENS = 64
"""The most tokens for which a GPU multiplies every row by each chosen matrix."""


def static(**options: Any) -> Any:
    """A dataclass field that jit treats as a constant."""
    return dataclasses.field(metadata={"static": True}, **options)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TokenCount:
    """How many of an array's rows are tokens. They come first, and padding may hold anything."""

    actual: jax.Array  # int32 [1]
    most: int = static()

    @classmethod
    def exactly(cls, count: int) -> "TokenCount":
        return cls(jnp.array([count]), count)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Matrices:
    """One layer's matrix, or its experts' matrices, in the stack of all layers."""

    stack: Weight
    first: jax.Array  # int32 [1]
    count: int = static(default=1)

    def alone(self) -> "Matrices":
        """A copy without the other layers."""
        own = self.stack.map(lambda part: lax.dynamic_slice_in_dim(part, self.first[0], self.count))
        return Matrices(own, jnp.zeros(1, jnp.int32), self.count)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class NormWeights:
    """An RMSNorm for each layer."""

    scales: jax.Array  # [layers, size]
    epsilon: float = static()
    offset: float = static(default=0.0)

    def apply(self, x: jax.Array, layer: jax.Array | int) -> jax.Array:
        """float32."""
        x = x.astype(jnp.float32)
        normalized = x * lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + self.epsilon)
        return normalized * (self.scales[layer] + self.offset)
