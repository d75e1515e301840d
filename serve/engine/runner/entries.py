"""Pure functions on the cache's entries: pages, or slots of recurrent state, in every layer."""

from typing import Any

import jax
import jax.numpy as jnp

from callwright.model.cache.state import Cache
from callwright.model.sharding.partition import Partition
from callwright.serve.engine.scheduler.host_cache import Kind


def arrays_of(cache: Cache, kind: Kind) -> Any:
    """Each has its entries along axis 1."""
    return cache.recurrent if kind == "snapshot" else cache._replace(recurrent=None)


def copy_entry(
    kind: Kind,
    partition: Partition,
    cache: Cache,
    rank: jax.Array,
    source: jax.Array,
    target: jax.Array,
) -> Cache:
    target = jnp.where(partition.own_rank() == rank, target, source)

    def copy(array: jax.Array) -> jax.Array:
        # The barrier makes XLA read the entry first. Without it, XLA copies the whole array.
        return array.at[:, target].set(jax.lax.optimization_barrier(array[:, source]))

    return _replaced(cache, kind, jax.tree.map(copy, arrays_of(cache, kind)))


def read_entries(kind: Kind, cache: Cache, indices: jax.Array) -> Any:
    return jax.tree.map(lambda array: array[:, indices], arrays_of(cache, kind))


def write_entries(
    kind: Kind, partition: Partition, cache: Cache, rank: jax.Array, indices: jax.Array, batch: Any
) -> Cache:
    def write(array: jax.Array, entries: jax.Array) -> jax.Array:
        own = jnp.where(partition.own_rank() == rank, indices, array.shape[1])
        return array.at[:, own].set(entries, mode="drop")

    return _replaced(cache, kind, jax.tree.map(write, arrays_of(cache, kind), batch))


def _replaced(cache: Cache, kind: Kind, arrays: Any) -> Cache:
    if kind == "snapshot":
        return cache._replace(recurrent=arrays)
    return Cache(*arrays)._replace(recurrent=cache.recurrent)
