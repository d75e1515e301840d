"""Everything a sequence leaves on the device between steps, as one donated pytree."""

from typing import NamedTuple

import jax

from callwright.kernels_pallas.paged_attention import KVPages


class IndexPages(NamedTuple):
    """The indexer's keys, in the same pages as attention's."""

    tokens: jax.Array  # [layers, pages, page size, head size]
    groups: jax.Array  # [layers, pages, groups in a page, head size]


class Recurrent(NamedTuple):
    """State that sums up a whole past, so it cannot be cut short. Each is [layers, slots, ...]."""

    delta: jax.Array  # [heads, value size, key size]
    delta_inputs: jax.Array  # [reach * channels]: what its convolution has last seen
    ngram_inputs: jax.Array | None  # likewise


class Cache(NamedTuple):
    attention: KVPages
    indexer: IndexPages | None = None
    recurrent: Recurrent | None = None
    drafter: KVPages | None = None


def copy_slot(recurrent: Recurrent, source: jax.Array, target: jax.Array) -> Recurrent:
    def copy(part: jax.Array) -> jax.Array:
        # Read out first, or XLA would keep the old array by copying all of it.
        return part.at[:, target].set(jax.lax.optimization_barrier(part[:, source]))

    copied: Recurrent = jax.tree.map(copy, recurrent)
    return copied
