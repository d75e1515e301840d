"""The paged KV cache and the recurrent state, as one pytree that each step donates."""

from typing import NamedTuple, TypeVar

import jax

from callwright.kernels_pallas.paged_attention import KVPages

_Arrays = TypeVar("_Arrays")


class IndexPages(NamedTuple):
    """The keys of sparse attention's indexer. They use the same page table as the KV cache."""

    tokens: jax.Array  # [layers, pages, page size, head size]
    groups: jax.Array  # [layers, pages, groups in a page, head size]


class Recurrent(NamedTuple):
    """State that summarizes all earlier tokens. Unlike a KV cache, it cannot be truncated."""

    delta: jax.Array  # [layers, slots, heads, value size, key size]
    delta_inputs: jax.Array  # [layers, slots, window * channels] the convolution's last inputs
    ngram_inputs: jax.Array | None  # the same for the n-gram layers' convolution


class Cache(NamedTuple):
    attention: KVPages
    indexer: IndexPages | None = None
    recurrent: Recurrent | None = None
    drafter: KVPages | None = None


def copy_entry(arrays: _Arrays, source: jax.Array, target: jax.Array) -> _Arrays:
    """Copy a slot of recurrent state, or a page, in every layer of a pytree of the cache."""

    def copy(part: jax.Array) -> jax.Array:
        # The barrier makes XLA read the entry first. Without it, XLA copies the whole array.
        return part.at[:, target].set(jax.lax.optimization_barrier(part[:, source]))

    copied: _Arrays = jax.tree.map(copy, arrays)
    return copied
