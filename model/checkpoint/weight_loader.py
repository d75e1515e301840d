"""Allocates a model on its devices, and writes pieces of its arrays where they belong."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import tensorstore
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from callwright.kernels_pallas.registry import compiler_options
from callwright.model.sharding import parameters as sharded
from callwright.model.sharding.parameters import Parameter, local_part, replace_nodes
from callwright.model.sharding.partition import Split

_HOST_ALIGNMENT = 64
_Module = TypeVar("_Module")


class WeightLoader:
    """Each device receives only its own shard of a piece, so hosts never wait for each other."""

    def __init__(
        self, parameters: Iterable[Parameter], mesh: Mesh, *, in_place: bool = False
    ) -> None:
        """Arrays start as zeros, or `in_place` as the loaded parameters', which are used up."""
        self._mesh, self._parameters = mesh, list(parameters)
        self._coordinates = {
            device: dict(zip(mesh.axis_names, place, strict=True))
            for place, device in np.ndenumerate(mesh.devices)
            if device in mesh.local_devices
        }
        self._parts: dict[tuple[Any, int], _InDevice | _InHost] = {}
        for one in self._parameters:
            shards = one.get_value().addressable_shards if in_place else ()
            old = {shard.device: shard.data for shard in shards}
            for device in self._coordinates:
                self._parts[device, id(one)] = _allocate(one, device, old.get(device))

    def holder(self, parameter: Parameter, index: Sequence[int]) -> Any:
        """A device of this host that holds `parameter[index]`, or None."""
        shape = [1] * len(index)
        overlaps = self._overlaps(parameter.splits[: len(index)], index, shape)
        return next((device for device, _, _ in overlaps), None)

    def write(self, parameter: Parameter, piece: Any, corner: Sequence[int]) -> None:
        """Write `piece`, which may omit leading axes, at the offsets `corner` of the whole array.

        If the piece is a `TensorStore`, only the slices that this host holds are read.
        """
        lacking = len(corner) - len(piece.shape)
        shape = (*[1] * lacking, *piece.shape)
        for device, place, slices in self._overlaps(parameter.splits, corner, shape):
            is_whole = all(one == slice(0, size) for one, size in zip(slices, shape, strict=True))
            part = piece if is_whole else piece[slices[lacking:]]
            self._parts[device, id(parameter)].write(part, place)

    def finish(self, module: _Module) -> _Module:
        """A copy of the module, with the arrays that were written in place of its parameters."""

        def loaded(one: Parameter) -> Any:
            parts = [self._parts.pop((device, id(one))).finished() for device in self._coordinates]
            placement = sharded.parts_together(one), sharded.sharding_of(one, self._mesh)
            return one.replace(jax.make_array_from_single_device_arrays(*placement, parts))

        return replace_nodes(module, ((one, loaded(one)) for one in self._parameters))

    def _overlaps(
        self, splits: Sequence[Split], corner: Sequence[int], shape: Sequence[int]
    ) -> Iterator[tuple[Any, tuple[int, ...], tuple[slice, ...]]]:
        """Yield (device, offsets in its shard, slices of the piece) for each block to write."""

        def along(device: Any, split: Split, first: int, size: int) -> Iterator[tuple[int, slice]]:
            part = 0
            for name in split.mesh_axes:
                part = part * self._mesh.shape[name] + self._coordinates[device][name]
            for place, run in split.runs[part]:
                start, stop = max(run.start, first), min(run.stop, first + size)
                if start < stop:
                    yield place + start - run.start, slice(start - first, stop - first)

        for device in self._coordinates:
            axes = (along(device, *axis) for axis in zip(splits, corner, shape, strict=True))
            for block in itertools.product(*axes):
                place, slices = zip(*block, strict=True)
                yield device, place, slices


class _InDevice:
    def __init__(self, like: Any, device: Any, old: jax.Array | None) -> None:
        self._device = device
        with jax.default_device(device):  # this avoids a copy from the first device
            self._array = jax.device_put(jnp.zeros_like(like), device) if old is None else old

    def write(self, part: Any, place: Sequence[int]) -> None:
        part = part if isinstance(part, jax.Array) else np.asarray(part)
        part = jax.device_put(part, self._device)
        update = _compiled_update(self._device.platform)
        # Wait for the last write, or pieces would pile up in the device's memory.
        self._array = update(self.finished(), part, np.array(place, np.int32))

    def finished(self) -> jax.Array:
        return self._array.block_until_ready()


class _InHost:
    """Builds an array in NumPy, which uses huge pages. A CPU adopts it without a copy."""

    def __init__(self, like: Any, placement: Any, old: jax.Array | None) -> None:
        size = math.prod(like.shape) * like.dtype.itemsize
        memory = np.zeros(size + _HOST_ALIGNMENT, np.uint8)
        aligned = memory[-memory.ctypes.data % _HOST_ALIGNMENT :][:size]
        self._array, self._placement = aligned.view(like.dtype).reshape(like.shape), placement
        if old is not None:
            self._array[...] = old
            old.delete()

    def write(self, part: Any, place: Sequence[int]) -> None:
        lacking = len(place) - len(part.shape)
        spans = (slice(at, at + n) for at, n in zip(place[lacking:], part.shape, strict=True))
        target = self._array[*place[:lacking], *spans]
        if isinstance(part, tensorstore.TensorStore):
            source = tensorstore.cast(part.translate_to[0], target.dtype)
            tensorstore.array(target, copy=False, write=True).write(source).result()
        else:
            target[...] = part

    def finished(self) -> jax.Array:
        array: jax.Array = jax.device_put(self._array, self._placement, may_alias=True)
        return array


def _allocate(parameter: Parameter, device: Any, old: jax.Array | None) -> _InDevice | _InHost:
    like = local_part(parameter)
    if parameter.on_host:
        alone = Mesh([device], ("device",))
        placement = NamedSharding(alone, PartitionSpec(), memory_kind=sharded.HOST_MEMORY)
        return _InHost(like, placement, old)
    return (_InHost if device.platform == "cpu" else _InDevice)(like, device, old)


@functools.cache
def _compiled_update(platform: str) -> Callable[..., jax.Array]:
    def update(whole: jax.Array, part: jax.Array, place: jax.Array) -> jax.Array:
        part = jnp.array(part, whole.dtype, ndmin=whole.ndim)
        return lax.dynamic_update_slice(whole, part, list(place))

    return jax.jit(update, donate_argnums=0, compiler_options=compiler_options(platform))
