"""The bytes of the host cache. One thread copies them, in the order that it is asked to."""

from collections import deque
from collections.abc import Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from callwright.serve.engine.scheduler.host_cache import TRANSFER_BYTES, Key

UNSAVED_TRANSFERS = 4
"""A step waits if more than this many transfers' bytes have yet to leave the device."""

_Entry = list[dict[Any, np.ndarray]]  # for each array of the cache, each device's shard


class HostStore:
    """Entries come and go in batches: pytrees of the cache's arrays, with entries along axis 1."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="host-cache")
        self._entries: dict[tuple[int, Key], _Entry] = {}  # only the thread touches it
        self._saving: deque[tuple[Future[None], int]] = deque()  # with its bytes on each device
        self._staged: dict[int, deque[Future[Any]]] = {}  # by rank

    def save(self, rank: int, keys: Sequence[Key], batch: Any, devices: Collection[Any]) -> None:
        """Keep the shards that these devices have."""
        arrays = jax.tree.leaves(batch)
        shards = [
            {one.device: one.data for one in array.addressable_shards if one.device in devices}
            for array in arrays
        ]

        def copy() -> None:
            jax.copy_to_host_async([list(own.values()) for own in shards])
            for index, key in enumerate(keys):
                self._entries[rank, key] = [
                    {device: np.asarray(one)[:, index].copy() for device, one in own.items()}
                    for own in shards
                ]

        size = sum(array.addressable_data(0).nbytes for array in arrays)
        self._saving.append((self._thread.submit(copy), size))
        while self._saving and (self._saving[0][0].done() or self._is_behind()):
            self._saving.popleft()[0].result()

    def stage(self, rank: int, keys: Sequence[Key], batch: Any) -> Future[Any]:
        """Upload entries, given the shapes and shardings of their batch. Other ranks get zeros."""
        forms, structure = jax.tree.flatten(batch)

        def upload_one(index: int) -> jax.Array:
            form, parts = forms[index], []
            entries = [self._entries[rank, key][index] for key in keys]
            for device in form.sharding.addressable_devices:
                if device in entries[0]:
                    own = np.stack([entry[device] for entry in entries], axis=1)
                else:
                    own = np.zeros(form.sharding.shard_shape(form.shape), form.dtype)
                parts.append(jax.device_put(own, device))
            return jax.make_array_from_single_device_arrays(form.shape, form.sharding, parts)

        def upload() -> Any:
            arrays = jax.block_until_ready(list(map(upload_one, range(len(forms)))))
            return jax.tree.unflatten(structure, arrays)

        self._staged.setdefault(rank, deque()).append(future := self._thread.submit(upload))
        return future

    def take_staged(self, rank: int) -> Future[Any]:
        return self._staged[rank].popleft()

    def drop(self, rank: int, keys: Sequence[Key]) -> None:
        def forget() -> None:
            for key in keys:
                self._entries.pop((rank, key), None)

        self._thread.submit(forget)

    def _is_behind(self) -> bool:
        waiting = sum(size for _, size in self._saving)
        return len(self._saving) > 1 and waiting > UNSAVED_TRANSFERS * TRANSFER_BYTES
