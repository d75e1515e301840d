"""The large matrices, which the grouped matmul reads packed."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import DTypeLike

from callwright.kernels_pallas.kernels import MatmulKernel
from callwright.kernels_pallas.tiling import Tiling
from callwright.kernels_pallas.weight import (
    ALIGNMENT,
    Weight,
    WeightFormat,
    dequantize_rows,
    pad_axis,
    round_up,
)
from callwright.model.parameters import Parameter, local_part, parameter
from callwright.model.sharding import Split
from callwright.model.step import Step


class Stack(nnx.Module):
    """The arrays of one `Weight`: the matrices of those layers that share a format."""

    def __init__(
        self,
        layers: tuple[int, ...],
        experts: Sequence[Split],
        bands: tuple[Split, Split],
        weight_format: WeightFormat,
        dtype: DTypeLike,
    ) -> None:
        self.layers, self.format = layers, weight_format
        (outputs, inputs), (block_rows, span) = bands, weight_format.block_shape
        is_float = weight_format.encoding == "float"

        def per_block() -> Parameter:
            spans = inputs.times(ALIGNMENT // span) if span else 1
            blocks = spans, outputs.times(ALIGNMENT // block_rows)
            return parameter(len(layers), *experts, *blocks, dtype=weight_format.scale_dtype)

        sides = outputs.times(ALIGNMENT // weight_format.rows_per_byte), inputs.times(ALIGNMENT)
        self.values = parameter(
            len(layers), *experts, *sides, dtype=dtype if is_float else jnp.int8
        )
        self.scales = None if is_float else per_block()
        self.zero_points = per_block() if weight_format.has_zero_points else None

    @property
    def parts(self) -> list[Parameter]:
        return [one for one in (self.values, self.scales, self.zero_points) if one is not None]

    @property
    def weight(self) -> Weight:
        return self.format.weight(*(one.get_value() for one in self.parts))

    @property
    def local_weight(self) -> Weight:
        """Abstract: what one device holds."""
        return self.format.weight(*map(local_part, self.parts))


class Linear(nnx.Module):
    """Matrices [layers, perhaps experts, out, in]. With split inputs, its products are partial."""

    def __init__(
        self,
        layers: int,
        outputs: int | Split,
        inputs: int | Split,
        weight_format: WeightFormat,
        dtype: DTypeLike,
        *,
        experts: Split | None = None,
        bias: bool = False,
    ) -> None:
        self.outputs, self.inputs = Split.of(outputs), Split.of(inputs)
        self.layer_count, self.experts, self.dtype = layers, experts, dtype
        self.bias = parameter(layers, outputs) if bias else None
        self.store_as([weight_format] * layers)

    def store_as(self, formats: Sequence[WeightFormat]) -> None:
        """Before loading, give each layer's format. Checkpoints may leave some unquantized."""
        self.formats = tuple(formats)
        experts = [self.experts] if self.experts else []
        bands = self.outputs.bands, self.inputs.bands
        layers_of = {
            kind: tuple(layer for layer, own in enumerate(formats) if own == kind)
            for kind in dict.fromkeys(formats)
        }
        self.stacks = nnx.List(
            [Stack(layers, experts, bands, kind, self.dtype) for kind, layers in layers_of.items()]
        )

    def place_of(self, layer: int) -> tuple[int, int]:
        """Which stack holds the layer, and where."""
        stacks = enumerate(self.stacks)
        return next((n, one.layers.index(layer)) for n, one in stacks if layer in one.layers)

    def __call__(
        self,
        x: jax.Array,
        layer: jax.Array | int,
        kernel: MatmulKernel,
        row_count: jax.Array | int,
    ) -> jax.Array:
        """[rows, in] times one matrix -> float32 [rows, out]. Rows past `row_count` give zeros."""
        rows = len(x)
        height = kernel.tile_rows(rows, 1)
        tiles = pad_axis(x, 0, round_up(rows, height)).reshape(-1, height, x.shape[1])
        groups, count = jnp.zeros(len(tiles), int), jnp.asarray(-(-row_count // height))
        product = self._multiply(tiles, layer, groups, count, kernel, jnp.float32)
        product = product.reshape(-1, self.outputs.local)[:rows]
        if self.bias is not None:
            product += self.bias[...][layer] * (self.inputs.own_part() == 0)
        return jnp.where(jnp.arange(rows)[:, None] < row_count, product, 0)

    def of_step(self, x: jax.Array, layer: jax.Array | int, step: Step) -> jax.Array:
        """The product for a step's tokens, with zeros for its padding."""
        return self(x, layer, step.kernels.grouped_matmul, step.token_count)

    def grouped(
        self, tiles: jax.Array, layer: jax.Array, tiling: Tiling, kernel: MatmulKernel
    ) -> jax.Array:
        """[tiles, rows, in] times the matrix of each tile's expert."""
        return self._multiply(tiles, layer, tiling.groups, tiling.count, kernel, self.dtype)

    def rows(self, indices: jax.Array) -> jax.Array:
        """Look up rows of the only layer: float32 [indices, in], zero for another device's."""
        count = self.outputs.local
        own = indices - self.outputs.own_part() * count
        rows = dequantize_rows(self.stacks[0].weight, own.clip(0, count - 1))
        return jnp.where(((own >= 0) & (own < count))[:, None], rows[:, : self.inputs.size], 0)

    def _multiply(
        self,
        tiles: jax.Array,
        layer: jax.Array | int,
        groups: jax.Array,
        count: jax.Array,
        kernel: MatmulKernel,
        out_dtype: DTypeLike,
    ) -> jax.Array:
        tiles = self.inputs.into_bands(tiles.astype(self.dtype))

        def multiply(stack: Stack, place: jax.Array | int) -> jax.Array:
            matrices = place * (self.experts.local if self.experts else 1) + groups
            return kernel.run(tiles, stack.weight.flatten_stack(), matrices, count, out_dtype)

        if len(self.stacks) == 1:
            return self.outputs.out_of_bands(multiply(self.stacks[0], layer))
        which, place = jnp.array([self.place_of(n) for n in range(self.layer_count)])[layer]
        branches = [functools.partial(multiply, stack) for stack in self.stacks]
        return self.outputs.out_of_bands(lax.switch(which, branches, place))


def linears_of(model: nnx.Module) -> dict[str, Linear]:
    modules = ((".".join(map(str, path)), module) for path, module in nnx.iter_graph(model))
    return {path: module for path, module in modules if isinstance(module, Linear)}
