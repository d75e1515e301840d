"""The smallest parts of a model.

A module holds its parameters for all layers, stacked, and is called with a layer's index. A step
then has a few dozen arguments and compiles one layer, however deep the model. Kernels index into
the stack themselves, so no layer's weights are ever sliced out.
"""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.typing import DTypeLike

from callwright.kernels_pallas.kernels import MatmulKernel
from callwright.kernels_pallas.precision import dot_transposed
from callwright.kernels_pallas.tiling import Tiling
from callwright.kernels_pallas.weight import (
    Weight,
    WeightFormat,
    dequantize,
    pad_axis,
    round_up,
)
from callwright.model.step import Step


class Norm(nnx.Module):
    """RMS normalization, in float32."""

    def __init__(
        self, layers: int, shape: int | tuple[int, ...], epsilon: float, offset: float = 0.0
    ) -> None:
        self.scale = nnx.Param(jnp.ones((layers, *np.atleast_1d(shape)), jnp.float32))
        self.epsilon, self.offset = epsilon, offset

    def __call__(self, x: jax.Array, layer: jax.Array | int) -> jax.Array:
        x = x.astype(jnp.float32)
        normalized = x * lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + self.epsilon)
        return normalized * (self.scale[...][layer] + self.offset)


class Dense(nnx.Module):
    """Matrices [layers, out, in] that are too small, or too sensitive, to be worth quantizing."""

    def __init__(
        self,
        layers: int,
        outputs: int,
        inputs: int,
        dtype: DTypeLike = jnp.float32,
        *,
        bias: bool = False,
    ) -> None:
        self.matrices = nnx.Param(jnp.zeros((layers, outputs, inputs), dtype))
        self.bias = nnx.Param(jnp.zeros((layers, outputs), jnp.float32)) if bias else None

    def __call__(self, x: jax.Array, layer: jax.Array | int) -> jax.Array:
        """[rows, in] -> float32 [rows, out]."""
        matrix = self.matrices[...][layer]
        product = dot_transposed(x.astype(matrix.dtype), matrix)
        return product if self.bias is None else product + self.bias[...][layer]


class Linear(nnx.Module):
    """Matrices [*stack, out, in], stored padded and perhaps quantized."""

    def __init__(
        self,
        stack: tuple[int, ...],
        outputs: int,
        inputs: int,
        weight_format: WeightFormat,
        dtype: DTypeLike,
        *,
        bias: bool = False,
    ) -> None:
        self.outputs, self.inputs = outputs, inputs
        self.dtype = dtype
        abstract = weight_format.describe((*stack, round_up(outputs), round_up(inputs)), dtype)
        self.matrices = nnx.Param(abstract.map(jnp.zeros_like))
        self.bias = nnx.Param(jnp.zeros((*stack, outputs), jnp.float32)) if bias else None

    @property
    def weight(self) -> Weight:
        weight: Weight = self.matrices.get_value()
        return weight

    def __call__(
        self,
        x: jax.Array,
        index: jax.Array | int,
        kernel: MatmulKernel,
        row_count: jax.Array | int,
    ) -> jax.Array:
        """[rows, in] times one matrix -> float32 [rows, out]. Rows past `row_count` give zeros."""
        rows = len(x)
        height = kernel.tile_rows(rows, 1)
        tiles = pad_axis(x, 0, round_up(rows, height)).reshape(-1, height, x.shape[1])
        groups, count = jnp.full(len(tiles), index), jnp.asarray(-(-row_count // height))
        product = self._multiply(tiles, groups, count, kernel, jnp.float32)
        product = product.reshape(-1, self.outputs)[:rows]
        if self.bias is not None:
            product += self.bias[...][index]
        return jnp.where(jnp.arange(rows)[:, None] < row_count, product, 0)

    def of_step(self, x: jax.Array, index: jax.Array | int, step: Step) -> jax.Array:
        """The product for a step's tokens, with zeros for its padding."""
        return self(x, index, step.kernels.grouped_matmul, step.token_count)

    def grouped(
        self, tiles: jax.Array, layer: jax.Array, tiling: Tiling, kernel: MatmulKernel
    ) -> jax.Array:
        """[tiles, rows, in] times each tile's matrix, from a stack [layers, groups]."""
        groups = layer * self.weight.values.shape[1] + tiling.groups
        return self._multiply(tiles, groups, tiling.count, kernel, self.dtype)

    def rows(self, indices: jax.Array) -> jax.Array:
        """Look up rows of a stack of one, as an embedding does: float32 [indices, in]."""
        weight = self.weight
        assert weight.rows_per_byte == 1
        block_rows, _ = weight.block_shape
        scales, zero_points = jax.tree.map(
            lambda part: part[0][:, indices // block_rows], (weight.scales, weight.zero_points)
        )
        # Asked for a single row of bytes, a TPU first copies the whole table to another layout.
        values = weight.values[0, pad_axis(indices, 0, round_up(len(indices), 8))][: len(indices)]
        rows = Weight(values, scales, zero_points, weight.encoding, (1, weight.block_shape[1]))
        return dequantize(rows)[:, : self.inputs]

    def _multiply(
        self,
        tiles: jax.Array,
        groups: jax.Array,
        count: jax.Array,
        kernel: MatmulKernel,
        out_dtype: DTypeLike,
    ) -> jax.Array:
        tiles = pad_axis(tiles.astype(self.dtype), 2, self.weight.in_features)
        product = kernel.run(tiles, self.weight.flatten_stack(), groups, count, out_dtype)
        return product[..., : self.outputs]
