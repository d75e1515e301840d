"""How each array is sharded. A shard is called a part here.

The whole forward pass runs under one `shard_map`. Each device runs a narrower model, with its own
heads, experts and vocabulary. Each layer has two all-reduces, after the mixer and the MLP.
With data-parallel attention, `exchange.py` replaces the second.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import mesh_utils
from jax.sharding import Mesh

from callwright.kernels_pallas.common.encodings import ALIGNMENT
from callwright.kernels_pallas.common.weight import pad_axis

LogicalAxis = Literal["heads", "experts", "expert_width", "width", "vocabulary"]

MESH_AXES = ("expert", "tensor")
LOGICAL_AXES: dict[LogicalAxis, tuple[str, ...]] = {
    "heads": ("tensor",),
    "experts": ("expert", "tensor"),
    "expert_width": ("tensor",),  # only if the experts do not divide among all devices
    "width": ("expert", "tensor"),
    "vocabulary": ("expert", "tensor"),
}
"""The mesh axes that shard each logical axis. Every other axis is replicated."""

_PADDING = -1


@dataclass(frozen=True, eq=False)
class Split:
    """An axis, and the entries of it that each of its parts holds. Parts may overlap."""

    size: int
    held: np.ndarray  # [parts, entries in a part]
    mesh_axes: tuple[str, ...] = ()

    # Compared by value, so that jit sees two models of the same shapes as one tree structure.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, Split) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    @functools.cached_property
    def _key(self) -> tuple[Any, ...]:
        return self.size, self.mesh_axes, self.held.shape, self.held.tobytes()

    @classmethod
    def of(cls, axis: "int | Split") -> "Split":
        return axis if isinstance(axis, Split) else cls(axis, np.arange(axis)[None])

    @property
    def local(self) -> int:
        return int(self.held.shape[1])

    def own_part(self) -> jax.Array | int:
        """The index of this device's part. Call it only under `shard_map`."""
        return lax.axis_index(self.mesh_axes) if self.mesh_axes else 0

    def times(self, count: int) -> "Split":
        """Expand each entry into `count` adjacent entries, such as a head into its dimensions."""
        spread = self.held[..., None] * count + np.arange(count)
        held = np.maximum(spread, _PADDING).reshape(len(self.held), -1)
        return Split(self.size * count, held, self.mesh_axes)

    def then(self, other: "Split") -> "Split":
        """Concatenate the two axes."""
        later = np.where(other.held == _PADDING, _PADDING, other.held + self.size)
        return Split(self.size + other.size, np.hstack([self.held, later]), self.mesh_axes)

    @property
    def bands(self) -> "Split":
        """The bands that cover each part. A band is 128 adjacent entries of the axis.

        A matrix is stored in whole bands, so no scale block or packed byte is ever cut.
        """
        return self._cover[0]

    def into_bands(self, x: jax.Array) -> jax.Array:  # [..., local] -> [..., bands * 128]
        width, places = self.bands.local * ALIGNMENT, self._cover[1]
        if places is None:
            return pad_axis(x, -1, width)
        spread = jnp.zeros((*x.shape[:-1], width), x.dtype)
        return spread.at[..., jnp.asarray(places)[self.own_part()]].set(x, unique_indices=True)

    def unpad(self, x: jax.Array) -> jax.Array:  # [..., bands * 128] -> [..., local]
        if (places := self._cover[1]) is None:
            return x[..., : self.local]
        return x[..., jnp.asarray(places)[self.own_part()]]

    @functools.cached_property
    def _cover(self) -> tuple["Split", np.ndarray | None]:
        """The bands, and each entry's offset in them. Offsets of 0, 1, 2... are given as None."""
        position = np.arange(self.local)
        is_padding = self.held == _PADDING
        band = np.where(is_padding, _PADDING - position // ALIGNMENT, self.held // ALIGNMENT)
        rank = np.cumsum(np.diff(band, prepend=band[:, :1]) != 0, axis=1)
        bands = np.full((len(band), rank.max() + 1), _PADDING)
        np.put_along_axis(bands, rank, np.maximum(band, _PADDING), axis=1)
        places = rank * ALIGNMENT + np.where(is_padding, position, self.held) % ALIGNMENT
        split = Split(-(-self.size // ALIGNMENT), bands, self.mesh_axes)
        return split, None if (places == position).all() else places

    @functools.cached_property
    def runs(self) -> list[list[tuple[int, range]]]:
        """Each part's runs of adjacent entries, as (offset in the part, entries)."""

        def of_part(held: np.ndarray) -> Iterator[tuple[int, range]]:
            breaks = np.flatnonzero((np.diff(held) != 1) | (held[:-1] == _PADDING)) + 1
            for start, end in itertools.pairwise([0, *breaks.tolist(), len(held)]):
                if held[start] != _PADDING:
                    yield start, range(held[start], held[end - 1] + 1)

        return [list(of_part(held)) for held in self.held]


@dataclass(frozen=True)
class Partition:
    """The size of each mesh axis."""

    expert: int = 1
    tensor: int = 1
    is_data_parallel: bool = False
    """Whether each tensor-parallel group, or rank, has its own sequences and its own cache."""

    @property
    def ranks(self) -> int:
        return self.expert if self.is_data_parallel else 1

    def own_rank(self) -> jax.Array | int:
        """Call it only under `shard_map`."""
        return lax.axis_index("expert") if self.is_data_parallel else 0

    @property
    def device_count(self) -> int:
        return self.expert * self.tensor

    def mesh(self, devices: Sequence[Any]) -> Mesh:
        shape = self.expert, self.tensor
        if len(devices) == self.device_count > 1:
            return Mesh(mesh_utils.create_device_mesh(shape, devices), MESH_AXES)
        return Mesh(np.array(devices[: self.device_count]).reshape(shape), MESH_AXES)

    def mesh_axes(self, axis: LogicalAxis) -> tuple[str, ...]:
        return tuple(name for name in LOGICAL_AXES[axis] if getattr(self, name) > 1)

    def heads(self, count: int) -> Split:
        """If there are fewer heads than devices, neighbouring devices replicate a head."""
        return self._even(count, self.mesh_axes("heads"))

    def experts(self, count: int, width: int) -> tuple[Split, Split]:
        """Shard the axis of experts, and the axis of each expert's width."""
        across = self.mesh_axes("expert_width") if count % self.device_count else ()
        among = tuple(name for name in self.mesh_axes("experts") if name not in across)
        return self._even(count, among), self._banded(width, across)

    def bands(self, axis: LogicalAxis, size: int) -> Split:
        """Shard an axis in whole bands, padding it with zeros so that any mesh divides it."""
        return self._banded(size, self.mesh_axes(axis))

    @jax.named_scope("all_reduce")
    def all_reduce(self, partial: jax.Array, axis: LogicalAxis) -> jax.Array:
        names = self.mesh_axes(axis)
        return lax.psum(partial, names) if names else partial

    def all_reduce_parts(self, parts: jax.Array, axis: LogicalAxis) -> jax.Array:
        """All-reduce split-K partial sums [parts, ...]. On one device they stay unsummed."""
        is_sharded = bool(self.mesh_axes(axis))
        return self.all_reduce(parts.sum(0, keepdims=True), axis) if is_sharded else parts

    def _even(self, count: int, names: tuple[str, ...]) -> Split:
        parts = self._parts(names)
        firsts = np.arange(parts)[:, None] * count // parts
        return Split(count, firsts + np.arange(max(1, count // parts)), names)

    def _banded(self, size: int, names: tuple[str, ...]) -> Split:
        count, parts = -(-size // ALIGNMENT), self._parts(names)
        bands = np.arange(count + -count % parts).reshape(parts, -1)
        return Split(count, np.where(bands < count, bands, _PADDING), names).times(ALIGNMENT)

    def _parts(self, names: tuple[str, ...]) -> int:
        return math.prod(getattr(self, name) for name in names)


ONE_DEVICE = Partition()


def shard_mapped(
    function: Callable[..., Any], mesh: Mesh, in_specs: Any, out_specs: Any
) -> Callable[..., Any]:
    if mesh.size == 1:
        return function
    return jax.shard_map(
        function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
    )
