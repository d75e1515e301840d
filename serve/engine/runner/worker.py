"""This host's part of the weights and the cache. Every host makes the same calls, in order."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from callwright.kernels_pallas.registry import Kernels
from callwright.model.transformer import Transformer
from callwright.sampling.logprobs import Logprobs
from callwright.serve.engine.runner.executables import ExecutableCache
from callwright.serve.engine.runner.extra_inputs import feature_shape
from callwright.serve.engine.runner.limits import EngineLimits
from callwright.serve.engine.runner.packing import PackedBatch
from callwright.serve.engine.runner.programs import REPLICATED, ModelPrograms


class Worker:
    """With several hosts, it returns arrays on its first device, and takes a NumPy feed."""

    def __init__(
        self,
        model: Transformer,
        kernels: Kernels,
        limits: EngineLimits,
        mesh: Mesh,
        executables: ExecutableCache | None = None,
    ) -> None:
        self.programs = programs = ModelPrograms(model, kernels, limits, mesh)
        self._weights, self._replicated = jax.tree.leaves(model), NamedSharding(mesh, REPLICATED)
        self._cache, self._page_tables, self._no_feed = programs.empty_state()
        self._executables, self._forward_for = executables, functools.cache(self._forward_program)
        self._is_single_host = self._replicated.is_fully_addressable
        self._last: tuple[Any, ...] = ()  # the last step's inputs and hidden states, for MTP
        self._no_images = {
            programs.packer.size(size): programs.jit_per_device(
                functools.partial(jnp.zeros, shape, model.precision.dtype), (), REPLICATED
            )()
            for size in limits.buckets
            if (shape := feature_shape(model.config, size))
        }

    @property
    def logits_placement(self) -> NamedSharding:
        placement = self.programs.logits_placement
        if self._is_single_host:
            return placement
        return NamedSharding(Mesh(self.programs.mesh.local_devices[:1], ("device",)), REPLICATED)

    def forward(self, packed: PackedBatch, feed: Any) -> tuple[jax.Array, jax.Array]:
        if self._no_images:
            blank = self._no_images[len(packed.integers)]
            features = blank if packed.features is None else self._placed(packed.features)
            packed = packed._replace(features=features)
        feed = self._no_feed if feed is None else self._placed(feed)
        logits, hidden, self._cache, self._page_tables = self._forward_for(len(packed.integers))(
            self._weights, self._cache, self._page_tables, packed, feed
        )
        self._last = packed, feed, hidden
        if self._is_single_host:
            return logits, hidden
        return jax.device_put(own_copy(logits), self.logits_placement), own_copy(hidden)

    def draft(self, feed: Any, is_wanted: bool) -> jax.Array:
        packed, last_feed, hidden = self._last
        state, feeds = (self._cache, self._page_tables), (last_feed, self._placed(feed))
        feed, self._cache = self.programs.draft(
            self._weights, *state, packed, feeds, hidden, np.bool_(is_wanted)
        )
        own: jax.Array = feed if self._is_single_host else own_copy(feed)
        own.copy_to_host_async()
        return own

    def score(self, hidden: np.ndarray, tokens: np.ndarray) -> Logprobs:
        logprobs: Logprobs = own_copy(self.programs.score(self._weights, hidden, tokens))
        return logprobs

    def copy_state(self, source: int, target: int) -> None:
        slots = np.int32(source), np.int32(target)
        recurrent = self.programs.copy_slot(self._cache.recurrent, *slots)
        self._cache = self._cache._replace(recurrent=recurrent)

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
