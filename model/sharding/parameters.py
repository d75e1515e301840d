"""A model's weights, as a pytree that is replaced and never changed in place.

Each array is described, with a `Split` for every axis, before it is allocated.
"""

import functools
import math
from collections.abc import Iterable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from callwright.model.sharding.partition import Split

Parameter = nnx.Param[Any]
HOST_MEMORY = "pinned_host"
"""The JAX memory kind that a device can read by itself."""
_Node = TypeVar("_Node")


def parameter(
    *axes: int | Split, dtype: DTypeLike = jnp.float32, on_host: bool = False
) -> Parameter:
    """Until the parameter is loaded, its value is only the shape of one device's shard."""
    splits = tuple(map(Split.of, axes))
    shard = jax.ShapeDtypeStruct([one.local for one in splits], dtype)
    return nnx.Param(shard, splits=splits, on_host=on_host)


def whole_shape(parameter: Parameter) -> tuple[int, ...]:
    return tuple(one.size for one in parameter.splits)


def local_part(parameter: Parameter) -> Any:
    """The shape and dtype of what one device holds."""
    shape = [one.local for one in parameter.splits]
    return jax.ShapeDtypeStruct(shape, parameter.get_value().dtype)


def partition_spec(parameter: Parameter) -> PartitionSpec:
    return PartitionSpec(*(one.mesh_axes or None for one in parameter.splits))


def sharding_of(parameter: Parameter, mesh: Mesh | AbstractMesh) -> NamedSharding:
    kind = HOST_MEMORY if parameter.on_host else None
    return NamedSharding(mesh, partition_spec(parameter), memory_kind=kind)


def parts_together(parameter: Parameter) -> tuple[int, ...]:
    """The shape of the loaded array: all shards side by side, with their padding and overlaps."""
    return tuple(one.held.size for one in parameter.splits)


def parameters_of(module: nnx.Module) -> dict[str, Parameter]:
    """Every parameter by its attribute path, in the order of `jax.tree.leaves`."""
    return find_nodes(module, nnx.Param)


def find_nodes(module: nnx.Module, kind: type[_Node]) -> dict[str, _Node]:
    """The submodules or parameters of one class, by attribute path."""
    nodes, _ = jax.tree.flatten_with_path(module, lambda node: isinstance(node, kind))
    path_of = functools.partial(jax.tree_util.keystr, simple=True, separator=".")
    return {path_of(path): node for path, node in nodes if isinstance(node, kind)}


def replace_nodes(module: _Node, pairs: Iterable[tuple[Any, Any]]) -> _Node:
    """Copy the module, replacing each (old, new) submodule or parameter. Arrays are shared."""
    new = {id(old): one for old, one in pairs}
    copy: _Node = jax.tree.map(
        lambda node: new.get(id(node), node), module, is_leaf=lambda node: id(node) in new
    )
    return copy


def bytes_per_device(module: nnx.Module, *, on_host: bool = False) -> int:
    """In a device's own memory, or else in the host's memory for that device."""
    parts = (local_part(one) for one in parameters_of(module).values() if one.on_host == on_host)
    return sum(math.prod(part.shape) * part.dtype.itemsize for part in parts)
