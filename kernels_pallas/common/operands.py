"""The pytrees that the fused operations take as operands."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from callwright.kernels_pallas.common.weight import Weight

MAX_DECODE_TOKENS = 64
"""A step of up to this many tokens is a decode step, and a larger one is a prefill step. At this
size a matmul is bound by memory, so a GPU can multiply every row by each matrix that it reads."""


def static(**options: Any) -> Any:
    """A dataclass field that jit treats as a constant."""
    return dataclasses.field(metadata={"static": True}, **options)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TokenCount:
    """How many of a step's rows are real tokens. They come first; padding may hold anything."""

    actual: jax.Array  # int32 [1]
    most: int = static()  # the step's bucket size

    @classmethod
    def exactly(cls, count: int) -> "TokenCount":
        return cls(jnp.array([count]), count)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Matrices:
    """One layer's matrix, or its experts' matrices, in the stack of all layers."""

    stack: Weight
    first: jax.Array  # int32 [1] the index in the stack
    count: int = static(default=1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class NormWeights:
    """An RMSNorm for each layer. It multiplies by `scales + offset`."""

    scales: jax.Array  # [layers, size]
    epsilon: float = static()
    offset: float = static(default=0.0)

    def apply(self, x: jax.Array, layer: jax.Array | int) -> jax.Array:
        """[..., size] -> float32 [..., size]."""
        x = x.astype(jnp.float32)
        normalized = x * lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + self.epsilon)
        return normalized * (self.scales[layer] + self.offset)
