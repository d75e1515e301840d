"""Linear layers. Kernels read a `Linear` in its packed form, and a `Dense` is plain floats."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.typing import DTypeLike

from callwright.kernels_pallas.common.operands import Matrices, TokenCount
from callwright.kernels_pallas.common.precision import dot_transposed
from callwright.kernels_pallas.common.weight import Weight, WeightFormat, dequantize_rows
from callwright.kernels_pallas.registry import Operations
from callwright.model.batch import Step
from callwright.model.sharding.parameters import (
    Parameter,
    find_nodes,
    local_part,
    parameter,
    replace_nodes,
)
from callwright.model.sharding.partition import Split

_Value = TypeVar("_Value")


class Dense(nnx.Module):
    """Matrices [layers, out, in] that are too small, or too sensitive, to be worth quantizing."""

    def __init__(
        self,
        layers: int,
        outputs: int | Split,
        inputs: int,
        dtype: DTypeLike = jnp.float32,
        bias: bool = False,
    ) -> None:
        self.matrices = parameter(layers, outputs, inputs, dtype=dtype)
        self.bias = parameter(layers, outputs) if bias else None

    @jax.named_scope("dense")
    def __call__(
        self,
        x: jax.Array,  # [rows, in]
        layer: jax.Array | int,
    ) -> jax.Array:  # float32 [rows, out]
        matrix = self.matrices[...][layer]
        product = dot_transposed(x.astype(matrix.dtype), matrix)
        return product if self.bias is None else product + self.bias[...][layer]


class WeightStack(nnx.Module):
    """The arrays of one `Weight`: the matrices of those layers that share a format and a memory."""

    values: Parameter

    def __init__(
        self,
        layers: tuple[int, ...],
        experts: Sequence[Split],
        bands: tuple[Split, Split],
        weight_format: WeightFormat,
        dtype: DTypeLike,
        on_host: bool,
    ) -> None:
        self.layers, self.format = layers, weight_format
        outputs, inputs = bands
        for name, layout in weight_format.layouts.items():
            columns = inputs.times(layout.per_column_band) if layout.per_column_band else 1
            sides = layout.oriented(outputs.times(layout.per_row_band), columns)
            shape: list[int | Split] = [len(layers), *experts, *sides]
            setattr(self, name, parameter(*shape, dtype=layout.dtype or dtype, on_host=on_host))

    @property
    def parts(self) -> dict[str, Parameter]:
        return {name: getattr(self, name) for name in self.format.layouts}

    @property
    def weight(self) -> Weight:
        return self.format.weight({name: one.get_value() for name, one in self.parts.items()})

    @property
    def local_weight(self) -> Weight:
        """The shapes of one device's shard, without the arrays."""
        return self.format.weight({name: local_part(one) for name, one in self.parts.items()})


class Linear(nnx.Module):
    """Matrices [layers, (experts,) out, in]. If `in` is sharded, outputs need an all-reduce.

    The last `host_layers` stay in host memory, from where their caller must fetch them.
    """

    def __init__(
        self,
        layers: int,
        outputs: int | Split,
        inputs: int | Split,
        formats: WeightFormat | Sequence[WeightFormat],
        dtype: DTypeLike,
        *,
        experts: Split | None = None,
        bias: bool = False,
        host_layers: int = 0,
    ) -> None:
        self.outputs, self.inputs = Split.of(outputs), Split.of(inputs)
        self.layer_count, self.experts, self.dtype = layers, experts, dtype
        self.bias = parameter(layers, outputs) if bias else None
        self.formats = (formats,) * layers if isinstance(formats, WeightFormat) else tuple(formats)
        self.host_layers = host_layers
        axes = [experts] if experts else []
        bands = self.outputs.bands, self.inputs.bands
        kinds = [(one, layer >= layers - host_layers) for layer, one in enumerate(self.formats)]
        self.stacks = nnx.List[WeightStack]()
        for kind in dict.fromkeys(kinds):
            own = tuple(layer for layer in range(layers) if kinds[layer] == kind)
            self.stacks.append(WeightStack(own, axes, bands, kind[0], dtype, on_host=kind[1]))

    def replace(self, **changes: Any) -> "Linear":
        """A copy with no weights, and with other `formats` or `host_layers`."""
        same = {name: vars(self)[name] for name in ("formats", "dtype", "experts", "host_layers")}
        shape = self.layer_count, self.outputs, self.inputs
        return Linear(*shape, bias=self.bias is not None, **same | changes)

    def place_of(self, layer: int) -> tuple[int, int]:
        """The number of the stack that holds this layer, and the layer's index in that stack."""
        stacks = enumerate(self.stacks)
        return next((n, one.layers.index(layer)) for n, one in stacks if layer in one.layers)

    def __call__(
        self,
        x: jax.Array,  # [rows, in]
        layer: jax.Array | int,
        step: Step,
    ) -> jax.Array:  # float32 [rows, out]
        return project([self], x, layer, step.operations, step.tokens)[0].astype(jnp.float32)

    def in_parts(self, x: jax.Array, layer: jax.Array | int, step: Step) -> jax.Array:
        """Return split-K partial sums [parts, rows, out], which the next RMSNorm adds up."""
        (parts,) = _project([self], x, layer, step.operations, step.tokens, self.bias is None)
        return step.adapted(self, parts, x, layer)

    def pad_input(self, x: jax.Array) -> jax.Array:  # [rows, in] -> [rows, padded in]
        return self.inputs.into_bands(x.astype(self.dtype))

    def first_matrix(self, place: jax.Array | int) -> jax.Array:
        """Where a layer's matrices start in its flattened stack, given its place there."""
        return jnp.array([place * (self.experts.local if self.experts else 1)])

    def matrices(self, stack: int, first: jax.Array) -> Matrices:
        count = self.experts.local if self.experts else 1
        return Matrices(self.stacks[stack].weight.flatten_stack(), first, count)

    def rows(self, indices: jax.Array) -> jax.Array:  # [tokens] -> float32 [tokens, in]
        """An embedding lookup. Rows that are on another device come back as zeros."""
        count = self.outputs.local
        own = indices - self.outputs.own_part() * count
        rows = dequantize_rows(self.stacks[0].weight, own.clip(0, count - 1))
        return jnp.where(((own >= 0) & (own < count))[:, None], rows[:, : self.inputs.size], 0)


def project(
    linears: Sequence[Linear],
    x: jax.Array,  # [rows, in]
    layer: jax.Array | int,
    operations: Operations,
    tokens: TokenCount,
) -> list[jax.Array]:  # [rows, out] for each linear, from one fused matmul
    return [one[0] for one in _project(linears, x, layer, operations, tokens, False)]


def project_adapted(
    linears: Sequence[Linear], x: jax.Array, layer: jax.Array, step: Step
) -> list[jax.Array]:
    """`project`, with each token's adapter."""
    products = project(linears, x, layer, step.operations, step.tokens)
    return [step.adapted(*pair, x, layer) for pair in zip(linears, products, strict=True)]


def with_matrices(
    linears: Sequence[Linear], layer: jax.Array | int, run: Callable[..., _Value]
) -> _Value:
    """Call `run` on the layer's `Matrices`, with a branch for each combination of formats."""
    table = np.array([[one.place_of(n) for one in linears] for n in range(linears[0].layer_count)])
    mixes, mix_of_layer = np.unique(table[..., 0], axis=0, return_inverse=True)

    def at_layer(column: np.ndarray) -> jax.Array:
        return jnp.squeeze(lax.dynamic_index_in_dim(column, layer, allow_negative_indices=False))

    # On a GPU each lookup is a kernel launch, so only a linear that has several stacks makes one.
    places = [
        at_layer(column) if len(one.stacks) > 1 else layer
        for one, column in zip(linears, table[..., 1].T, strict=True)
    ]
    firsts = list(map(Linear.first_matrix, linears, places))

    def branch(mix: np.ndarray) -> _Value:
        return run(*map(Linear.matrices, linears, mix.tolist(), firsts))

    if len(mixes) == 1:
        return branch(mixes[0])
    branches = [functools.partial(branch, mix) for mix in mixes]
    result: _Value = lax.switch(at_layer(mix_of_layer.ravel()), branches)
    return result


@jax.named_scope("linear")
def _project(
    linears: Sequence[Linear],
    x: jax.Array,  # [rows, in]
    layer: jax.Array | int,
    operations: Operations,
    tokens: TokenCount,
    in_parts: bool,
) -> list[jax.Array]:  # [parts, rows, out] for each linear
    def run(*matrices: Matrices) -> list[jax.Array]:
        return operations.projection(linears[0].pad_input(x), matrices, tokens, in_parts=in_parts)

    def finish(linear: Linear, product: jax.Array) -> jax.Array:
        product = linear.outputs.unpad(product)
        if linear.bias is None:
            return product
        return product + linear.bias[...][layer] * (linear.inputs.own_part() == 0)

    return list(map(finish, linears, with_matrices(linears, layer, run)))


def with_formats(model: _Value, formats: Mapping[tuple[Linear, int], WeightFormat]) -> _Value:
    """Copy a model that has no weights yet, with a new format for each (linear, layer)."""

    def changed(old: Linear) -> Linear:
        return old.replace(formats=[formats[old, layer] for layer in range(old.layer_count)])

    return replace_nodes(model, [(old, changed(old)) for old, layer in formats if layer == 0])


def linears_of(model: nnx.Module) -> dict[str, Linear]:
    return find_nodes(model, Linear)
