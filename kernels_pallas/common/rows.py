"""Reads and writes rows of a cache array in place."""

import jax
import jax.numpy as jnp

from callwright.kernels_pallas.common.weight import pad_axis


def read_rows(table: jax.Array, index: tuple[jax.Array, ...]) -> jax.Array:
    """`table[index]`, where the index is a layer and then arrays [rows]."""
    return table[_never_one(index, 0)][: len(index[-1])]


def write_rows(table: jax.Array, index: tuple[jax.Array, ...], rows: jax.Array) -> jax.Array:
    """A row whose index is out of range is dropped."""
    index = _never_one(index, max(table.shape))
    return table.at[index].set(pad_axis(rows, 0, len(index[-1])), mode="drop")


def _never_one(index: tuple[jax.Array, ...], spare: int) -> tuple[jax.Array, ...]:
    """Pad an index to two rows. For a single row, a TPU copies the table to another layout."""
    layer, *rest = index
    return layer, *(jnp.append(one, spare) if len(one) == 1 else one for one in rest)
