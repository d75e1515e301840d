"""Everything a sequence leaves on the device between steps, as one donated pytree."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from callwright.kernels_pallas.paged_attention import KVPages, TokenLayout, to_cache
from callwright.kernels_pallas.weight import pad_axis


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
    return write_rows(
        pages, (layer, page, offset), to_cache(new.reshape(len(new), -1), pages.dtype)
    )


def read_rows(table: jax.Array, index: tuple[jax.Array, ...]) -> jax.Array:
    return table[_never_one(index, 0)][: len(index[-1])]


def write_rows(table: jax.Array, index: tuple[jax.Array, ...], rows: jax.Array) -> jax.Array:
    """A row whose index is out of range is dropped."""
    index = _never_one(index, max(table.shape))
    return table.at[index].set(pad_axis(rows, 0, len(index[-1])), mode="drop")


def _never_one(index: tuple[jax.Array, ...], spare: int) -> tuple[jax.Array, ...]:
    """To reach a single row, a TPU copies the whole table to another layout, and back."""
    layer, *rest = index
    return layer, *(jnp.append(one, spare) if len(one) == 1 else one for one in rest)
