"""Writes a step's keys or values into the paged cache."""

import jax
import jax.numpy as jnp

from callwright.kernels_pallas.common.rows import write_rows
from callwright.kernels_pallas.paged_attention import TokenLayout, to_cache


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
