"""This host's part of the weights and the cache. Every host makes the same calls, in order."""

import functools
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from callwright.kernels_pallas.registry import Kernels
from callwright.model.adapters import Adapters
from callwright.model.batch import Controls, Taps
from callwright.model.checkpoint.files import Checkpoint
from callwright.model.checkpoint.peft import PeftAdapter
from callwright.model.checkpoint.update import WeightSource, WeightUpdate
from callwright.model.transformer import Transformer
from callwright.sampling.logprobs import Logprobs
from callwright.serve.engine.runner.executables import ExecutableCache
from callwright.serve.engine.runner.extra_inputs import feature_shape
from callwright.serve.engine.runner.host_store import HostStore
from callwright.serve.engine.runner.limits import EngineLimits
from callwright.serve.engine.runner.packing import PackedBatch
from callwright.serve.engine.runner.programs import BY_DEVICE, REPLICATED, ModelPrograms
from callwright.serve.engine.scheduler.host_cache import Key, Kind


class ForwardPass(NamedTuple):
    """Row i of the logits is for chunk i, and the rows of draft tokens follow."""

    logits: jax.Array  # [rows, vocabulary]
    hidden: jax.Array  # [tokens, hidden] after the final norm
    taps: Taps | None = None
    tapped_rows: jax.Array | None = None  # [rows, hidden]


class Worker:
    """With several hosts, it takes and returns arrays that are on its first device alone."""

    def __init__(
        self,
        model: Transformer,
        kernels: Kernels,
        limits: EngineLimits,
        mesh: Mesh,
        executables: ExecutableCache | None = None,
        adapters: Adapters | None = None,
    ) -> None:
        self.model, self.adapters = model, adapters
        self.programs = programs = ModelPrograms(model, kernels, limits, mesh, adapters)
        self._weights, self._replicated = jax.tree.leaves(model), NamedSharding(mesh, REPLICATED)
        self._cache, self._page_tables, self._no_feed = programs.empty_state()
        self._executables, self._forward_for = executables, functools.cache(self._forward_program)
        self._is_single_host = self._replicated.is_fully_addressable
        self._feed, self._host_store = self._no_feed, HostStore()
        self._batch_forms: dict[tuple[Kind, int], Any] = {}
        self._last: tuple[Any, ...] = ()  # the last step's inputs and hidden states, for MTP
        self._no_images = {
            programs.packer.size(size): programs.jit_per_device(
                functools.partial(jnp.zeros, shape, model.precision.dtype), (), REPLICATED
            )()
            for size in limits.buckets
            if (shape := feature_shape(model.config, limits.tokens_for(size)))
        }

    @property
    def logits_placement(self) -> NamedSharding:
        placement = self.programs.logits_placement
        if self._is_single_host:
            return placement
        return NamedSharding(Mesh(self.programs.mesh.local_devices[:1], ("device",)), REPLICATED)

    def take_feed(self, feed: Any) -> None:
        """Only the first host has it. A collective spreads it, so no host waits for the sampler."""
        if self._is_single_host:
            self._feed = self._placed(feed)
            return
        mesh, (rows, width) = self.programs.mesh, self._no_feed.shape
        parts = {one.device: one.data for one in self._no_feed.addressable_shards}
        if feed is not None:
            parts[mesh.local_devices[0]] = jax.device_put(feed, mesh.local_devices[0])
        stacked = (mesh.size * rows, width), NamedSharding(mesh, BY_DEVICE), list(parts.values())
        self._feed = self.programs.spread_feed(jax.make_array_from_single_device_arrays(*stacked))

    def forward(self, packed: PackedBatch, is_fed: bool, controls: Controls | None) -> ForwardPass:
        if self._no_images:
            blank = self._no_images[len(packed.integers)]
            features = blank if packed.features is None else self._placed(packed.features)
            packed = packed._replace(features=features)
        feed = self._feed if is_fed else self._no_feed
        operands = self._weights, self._cache, self._page_tables, packed, feed
        if controls is None:
            results = self._forward_for(len(packed.integers))(*operands)
        else:
            results = self.programs.forward_controlled(*operands, controls, self.adapters)
        logits, hidden, self._cache, self._page_tables, *taps = results
        self._last, whole = (packed, feed, hidden), ForwardPass(logits, hidden, *taps)
        if self._is_single_host:
            return whole
        own: ForwardPass = own_copy(whole)
        return own._replace(logits=jax.device_put(own.logits, self.logits_placement))

    def draft(self, is_wanted: bool) -> jax.Array:
        packed, last_feed, hidden = self._last
        state, feeds = (self._cache, self._page_tables), (last_feed, self._feed)
        feed, self._cache = self.programs.draft(
            self._weights, *state, packed, feeds, hidden, np.bool_(is_wanted)
        )
        own: jax.Array = feed if self._is_single_host else own_copy(feed)
        own.copy_to_host_async()
        return own

    def score(self, hidden: np.ndarray, tokens: np.ndarray) -> tuple[Logprobs, jax.Array]:
        logprobs, logits = self.programs.score(self._weights, hidden, tokens)
        return own_copy(logprobs), logits if self._is_single_host else own_copy(logits)

    def copy_entry(self, rank: int, kind: Kind, source: int, target: int) -> None:
        """A page, or a slot of recurrent state."""
        copy = self.programs.entries[kind].copy
        self._cache = copy(self._cache, *np.array([rank, source, target], np.int32))

    def save_entries(self, rank: int, keys: Sequence[Key], indices: Sequence[int]) -> None:
        kind, mesh = keys[0][0], self.programs.mesh
        batch = self.programs.entries[kind].read(self._cache, np.array(indices, np.int32))
        if (kind, len(keys)) not in self._batch_forms:  # the warm-up saves a batch of every size
            self._batch_forms[kind, len(keys)] = jax.tree.map(
                lambda one: jax.ShapeDtypeStruct(one.shape, one.dtype, sharding=one.sharding), batch
            )
        devices = mesh.devices.reshape(self.model.partition.ranks, -1)[rank]
        self._host_store.save(rank, keys, batch, set(devices))

    def stage_entries(self, rank: int, keys: Sequence[Key]) -> Future[Any]:
        return self._host_store.stage(rank, keys, self._batch_forms[keys[0][0], len(keys)])

    def load_entries(self, rank: int, kind: Kind, indices: Sequence[int]) -> None:
        staged, write = self._host_store.take_staged(rank), self.programs.entries[kind].write
        if indices:
            places = np.int32(rank), np.array(indices, np.int32)
            self._cache = write(self._cache, *places, staged.result())

    def drop_entries(self, rank: int, keys: Sequence[Key]) -> None:
        self._host_store.drop(rank, keys)

    def release_cache(self) -> None:
        for array in jax.tree.leaves(self._cache):
            array.delete()

    def restore_cache(self) -> None:
        self._cache, self._page_tables, _ = self.programs.empty_state()

    def update_weights(self, source: WeightSource | str) -> None:
        update = WeightUpdate(self.model, Checkpoint(source) if isinstance(source, str) else source)
        try:
            update.apply(self.programs.mesh)
        finally:
            self.model, self._weights = update.model, jax.tree.leaves(update.model)

    def load_adapter(self, slot: int, folder: str) -> None:
        assert self.adapters is not None
        adapter = PeftAdapter(folder, self.model)
        self.adapters = adapter.write(self.adapters, slot, self.programs.mesh)

    def set_page_table(self, slot: int, pages: np.ndarray) -> None:
        row = np.pad(pages, (0, self._page_tables.shape[1] - len(pages)))
        self._page_tables = self.programs.set_page_table(self._page_tables, np.int32(slot), row)

    def _forward_program(self, packed_size: int) -> Any:
        programs = self.programs
        if self._executables is None:
            return programs.forward
        bucket = programs.packer.bucket_of(packed_size)
        return self._executables.get(
            f"forward-{bucket}", lambda: programs.forward.lower(*programs.forward_operands(bucket))
        )

    def _placed(self, array: Any) -> jax.Array:
        """Upload it first, or jit would trace once for NumPy inputs and again for device ones."""
        if isinstance(array, jax.Array):
            return array
        return jax.make_array_from_callback(array.shape, self._replicated, array.__getitem__)


def own_copy(replicated: Any) -> Any:
    return jax.tree.map(lambda array: array.addressable_data(0), replicated)
