"""Everything a sequence leaves on the device between steps, as one donated pytree."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from callwright.kernels_pallas.kernels import Kernels
from callwright.kernels_pallas.paged_attention import KVPages, TokenLayout
from callwright.kernels_pallas.weight import round_up
from callwright.model.config import ModelConfig


class IndexPages(NamedTuple):
    """The indexer's keys, in the same pages as attention's."""

    tokens: jax.Array  # [layers, pages, page size, head size]
    groups: jax.Array  # [layers, pages, groups in a page, head size]


class Recurrent(NamedTuple):
    """State that sums up a whole past, so it cannot be cut short. Each is [layers, slots, ...]."""

    delta: jax.Array  # [heads, value size, key size]
    delta_inputs: jax.Array  # [reach, channels]: what its convolution has last seen
    ngram_inputs: jax.Array | None  # likewise


class Cache(NamedTuple):
    attention: KVPages
    indexer: IndexPages | None
    recurrent: Recurrent | None


def empty_cache(
    config: ModelConfig, dtype: DTypeLike, kernels: Kernels, page_count: int, slot_count: int = 0
) -> Cache:
    attention = kernels.paged_attention

    def pages(rows: int, width: int) -> jax.Array:
        return jnp.zeros((len(config.attention_layers), page_count, rows, width), dtype)

    width = config.kv_heads * round_up(config.head_size, attention.head_alignment)
    index = None
    if indexer := config.indexer:
        rows = attention.page_size, attention.page_size // indexer.group_size
        index = IndexPages(*(pages(count, indexer.head_size) for count in rows))
    return Cache(
        KVPages(pages(attention.page_size, width), pages(attention.page_size, width)),
        index,
        _empty_recurrent(config, dtype, kernels, slot_count),
    )


def _empty_recurrent(
    config: ModelConfig, dtype: DTypeLike, kernels: Kernels, slot_count: int
) -> Recurrent | None:
    if (delta := config.delta) is None or (kernel := kernels.gated_delta) is None:
        return None
    sizes = (round_up(size, kernel.head_alignment) for size in (delta.value_size, delta.key_size))
    ngram_inputs = None
    if (ngrams := config.ngrams) and config.streams:
        reach, channels = (
            (ngrams.taps - 1) * ngrams.longest,
            config.streams.count * config.hidden_size,
        )
        ngram_inputs = jnp.zeros((len(ngrams.layers), slot_count, reach, channels), dtype)
    return Recurrent(
        jnp.zeros((len(delta.layers), slot_count, delta.heads, *sizes), jnp.float32),
        jnp.zeros((len(delta.layers), slot_count, delta.taps - 1, delta.channels), dtype),
        ngram_inputs,
    )


def page_and_slot_bytes(config: ModelConfig, dtype: DTypeLike, kernels: Kernels) -> tuple[int, int]:
    def size(tree: Any) -> int:
        return sum(part.size * part.dtype.itemsize for part in jax.tree.leaves(tree))

    cache = jax.eval_shape(lambda: empty_cache(config, dtype, kernels, 1, 1))
    return size((cache.attention, cache.indexer)), size(cache.recurrent)


def copy_slot(recurrent: Recurrent, source: jax.Array, target: jax.Array) -> Recurrent:
    def copy(part: jax.Array) -> jax.Array:
        # Read out first, or XLA would keep the old array by copying all of it.
        return part.at[:, target].set(jax.lax.optimization_barrier(part[:, source]))

    copied: Recurrent = jax.tree.map(copy, recurrent)
    return copied


def page_of(layout: TokenLayout, positions: jax.Array, pages: jax.Array) -> jax.Array:
    """The page that holds each position [tokens, ...] of a token's sequence. Padding has none."""
    _, page_count, page_size, _ = pages.shape
    rows = layout.sequences.reshape(-1, *[1] * (positions.ndim - 1))
    table = jnp.asarray(layout.page_table)
    return table.at[rows, positions // page_size].get(mode="fill", fill_value=page_count)


def write_tokens(
    pages: jax.Array, layer: jax.Array, layout: TokenLayout, new: jax.Array
) -> jax.Array:
    """Store [tokens, ...] in [layers, pages, page size, width]. Padding is dropped."""
    page, offset = page_of(layout, layout.positions, pages), layout.positions % pages.shape[2]
    return pages.at[layer, page, offset].set(
        new.reshape(len(new), -1).astype(pages.dtype), mode="drop"
    )
