"""RMSNorm, computed in float32."""

import jax
import numpy as np
from flax import nnx

from callwright.kernels_pallas.common.operands import NormWeights
from callwright.model.sharding.parameters import parameter


class RMSNorm(nnx.Module):
    def __init__(
        self, layers: int, shape: int | tuple[int, ...], epsilon: float, offset: float = 0.0
    ) -> None:
        self.scale = parameter(layers, *np.atleast_1d(shape).tolist())
        self.epsilon, self.offset = epsilon, offset

    @property
    def weights(self) -> NormWeights:
        return NormWeights(self.scale[...], self.epsilon, self.offset)

    @jax.named_scope("rms_norm")
    def __call__(self, x: jax.Array, layer: jax.Array | int) -> jax.Array:  # [..., *shape]
        return self.weights.apply(x, layer)
