"""The paged KV cache and the recurrent state, as one pytree that each step donates."""

from typing import NamedTuple

import jax

from callwright.kernels_pallas.paged_attention import KVPages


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
