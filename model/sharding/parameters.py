"""A model's arrays. Each is described, with a `Split` for every axis, before it is allocated."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

from callwright.model.sharding.partition import Split

Parameter = nnx.Param[Any]


def parameter(*axes: int | Split, dtype: DTypeLike = jnp.float32) -> Parameter:
    """Until it is loaded, its value is the shape of one device's part."""
    splits = tuple(map(Split.of, axes))
    return nnx.Param(jax.ShapeDtypeStruct([one.local for one in splits], dtype), splits=splits)


def splits_of(parameter: Parameter) -> tuple[Split, ...]:
    splits: tuple[Split, ...] = parameter.splits
    return splits


def whole_shape(parameter: Parameter) -> tuple[int, ...]:
    return tuple(one.size for one in splits_of(parameter))


def local_part(parameter: Parameter) -> Any:
    """The shape and dtype of what one device holds."""
    shape = [one.local for one in splits_of(parameter)]
    return jax.ShapeDtypeStruct(shape, parameter.get_value().dtype)


def partition_spec(parameter: Parameter) -> PartitionSpec:
    return PartitionSpec(*(one.mesh_axes or None for one in splits_of(parameter)))


def parts_together(parameter: Parameter) -> tuple[int, ...]:
    """The shape of the loaded array: all parts side by side, with their padding and overlaps."""
    return tuple(one.held.size for one in splits_of(parameter))


def parameters_of(module: nnx.Module) -> dict[str, Parameter]:
    """By path, in the order of `jax.tree.leaves`."""
    leaves, _ = jax.tree.flatten_with_path(module, lambda node: isinstance(node, nnx.Param))
    return {jax.tree_util.keystr(path, simple=True, separator="."): one for path, one in leaves}


def bytes_per_device(module: nnx.Module) -> int:
    parts = map(local_part, parameters_of(module).values())
    return sum(math.prod(part.shape) * part.dtype.itemsize for part in parts)
