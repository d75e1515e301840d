"""The smallest parts of a model.

A module holds its parameters for all layers, stacked, and is called with a layer's index. A step
then has a few dozen arguments and compiles one layer, however deep the model. Kernels index into
the stack themselves, so no layer's weights are ever sliced out.
"""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from callwright.kernels_pallas.common.operands import NormWeights
from callwright.kernels_pallas.common.precision import dot_transposed
from callwright.model.sharding.parameters import parameter
from callwright.model.sharding.partition import Split


class RMSNorm(nnx.Module):
    """RMS normalization, in float32."""

    def __init__(
        self, layers: int, shape: int | tuple[int, ...], epsilon: float, offset: float = 0.0
    ) -> None:
        self.scale = parameter(layers, *np.atleast_1d(shape).tolist())
        self.epsilon, self.offset = epsilon, offset

    @property
    def weights(self) -> NormWeights:
        return NormWeights(self.scale[...], self.epsilon, self.offset)

    def __call__(self, x: jax.Array, layer: jax.Array | int) -> jax.Array:
        return self.weights.apply(x, layer)


class Dense(nnx.Module):
    """Matrices [layers, out, in] that are too small, or too sensitive, to be worth quantizing."""

    def __init__(
        self,
        layers: int,
        outputs: int | Split,
        inputs: int,
        dtype: DTypeLike = jnp.float32,
        *,
        bias: bool = False,
    ) -> None:
        self.matrices = parameter(layers, outputs, inputs, dtype=dtype)
        self.bias = parameter(layers, outputs) if bias else None

    def __call__(self, x: jax.Array, layer: jax.Array | int) -> jax.Array:
        """[rows, in] -> float32 [rows, out]."""
        matrix = self.matrices[...][layer]
        product = dot_transposed(x.astype(matrix.dtype), matrix)
        return product if self.bias is None else product + self.bias[...][layer]
