"""The large matrices, which the grouped matmul reads packed."""

import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.typing import DTypeLike

from callwright.kernels_pallas.common.operands import Matrices, TokenCount
from callwright.kernels_pallas.common.weight import ALIGNMENT, Weight, WeightFormat, dequantize_rows
from callwright.kernels_pallas.registry import Operations
from callwright.model.batch import Step
from callwright.model.sharding.parameters import Parameter, find_nodes, local_part, parameter
from callwright.model.sharding.partition import Split

_Result = TypeVar("_Result")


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
        weight_format: WeightFormat | Sequence[WeightFormat],
        dtype: DTypeLike,
        *,
        experts: Split | None = None,
        bias: bool = False,
    ) -> None:
        self.outputs, self.inputs = Split.of(outputs), Split.of(inputs)
        self.layer_count, self.experts, self.dtype = layers, experts, dtype
        self.bias = parameter(layers, outputs) if bias else None
        formats = (
            [weight_format] * layers if isinstance(weight_format, WeightFormat) else weight_format
        )
        self.formats = tuple(formats)
        axes = [experts] if experts else []
        bands = self.outputs.bands, self.inputs.bands
        layers_of = {
            kind: tuple(layer for layer, own in enumerate(formats) if own == kind)
            for kind in dict.fromkeys(formats)
        }
        self.stacks = nnx.List(
            [Stack(own, axes, bands, kind, dtype) for kind, own in layers_of.items()]
        )

    def with_formats(self, formats: Sequence[WeightFormat]) -> "Linear":
        """An abstract copy with a format for each layer. Checkpoints may leave some unquantized."""
        shape, bias = (self.layer_count, self.outputs, self.inputs), self.bias is not None
        return Linear(*shape, formats, self.dtype, experts=self.experts, bias=bias)

    def place_of(self, layer: int) -> tuple[int, int]:
        """Which stack holds the layer, and where."""
        stacks = enumerate(self.stacks)
        return next((n, one.layers.index(layer)) for n, one in stacks if layer in one.layers)

    def __call__(self, x: jax.Array, layer: jax.Array | int, step: Step) -> jax.Array:
        """[rows, in] -> float32 [rows, out]."""
        return project([self], x, layer, step.operations, step.tokens)[0].astype(jnp.float32)

    def in_parts(self, x: jax.Array, layer: jax.Array | int, step: Step) -> jax.Array:
        """Likewise, but as parts [parts, rows, out] that the residual stream will add up."""
        return _project([self], x, layer, step.operations, step.tokens, self.bias is None)[0]

    def as_stored(self, x: jax.Array) -> jax.Array:
        """[rows, in], in the dtype and the bands that its matrices take."""
        return self.inputs.into_bands(x.astype(self.dtype))

    def matrices(self, stack: int, place: jax.Array | int) -> Matrices:
        count = self.experts.local if self.experts else 1
        return Matrices(
            self.stacks[stack].weight.flatten_stack(), jnp.array([place * count]), count
        )

    def rows(self, indices: jax.Array) -> jax.Array:
        """Look up rows of the only layer: float32 [indices, in], zero for another device's."""
        count = self.outputs.local
        own = indices - self.outputs.own_part() * count
        rows = dequantize_rows(self.stacks[0].weight, own.clip(0, count - 1))
        return jnp.where(((own >= 0) & (own < count))[:, None], rows[:, : self.inputs.size], 0)


def project(
    linears: Sequence[Linear],
    x: jax.Array,
    layer: jax.Array | int,
    operations: Operations,
    tokens: TokenCount,
) -> list[jax.Array]:
    """[rows, in] -> [rows, out] for each, in one operation."""
    return [one[0] for one in _project(linears, x, layer, operations, tokens, False)]


def with_matrices(
    linears: Sequence[Linear], layer: jax.Array | int, run: Callable[..., _Result]
) -> _Result:
    """Call `run` with each one's `Matrices` for the layer.

    Where formats differ between layers, each mix of them is a branch of its own.
    """
    table = np.array([[one.place_of(n) for one in linears] for n in range(linears[0].layer_count)])
    mixes, mix_of_layer = np.unique(table[..., 0], axis=0, return_inverse=True)

    def branch(mix: np.ndarray) -> _Result:
        places = [layer] * len(linears) if len(mixes) == 1 else jnp.asarray(table[..., 1])[layer]
        return run(*map(Linear.matrices, linears, mix.tolist(), places))

    if len(mixes) == 1:
        return branch(mixes[0])
    branches = [functools.partial(branch, mix) for mix in mixes]
    result: _Result = lax.switch(jnp.asarray(mix_of_layer.ravel())[layer], branches)
    return result


def _project(
    linears: Sequence[Linear],
    x: jax.Array,
    layer: jax.Array | int,
    operations: Operations,
    tokens: TokenCount,
    in_parts: bool,
) -> list[jax.Array]:
    def run(*matrices: Matrices) -> list[jax.Array]:
        return operations.projection(linears[0].as_stored(x), matrices, tokens, in_parts=in_parts)

    def finish(linear: Linear, product: jax.Array) -> jax.Array:
        product = linear.outputs.out_of_bands(product)
        if linear.bias is None:
            return product
        return product + linear.bias[...][layer] * (linear.inputs.own_part() == 0)

    return list(map(finish, linears, with_matrices(linears, layer, run)))


def linears_of(model: nnx.Module) -> dict[str, Linear]:
    return find_nodes(model, Linear)
