"""Reads the fields of GGML's blocks. Each function takes [..., bytes] and keeps the other axes."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

Unpacked = tuple[jax.Array, dict[str, jax.Array]]
"""A block's levels, and its scale parts by their names in `Weight`."""


def cut(block: jax.Array, *sizes: int) -> list[jax.Array]:
    """Fields of these sizes, and then the rest."""
    return list(jnp.split(block, list(itertools.accumulate(sizes)), axis=-1))


def words(data: jax.Array, dtype: DTypeLike) -> jax.Array:
    grouped = data.reshape(*data.shape[:-1], -1, np.dtype(dtype).itemsize)
    return lax.bitcast_convert_type(grouped, dtype)


def half(data: jax.Array) -> jax.Array:
    return words(data, jnp.float16).astype(jnp.float32)


def fields(data: jax.Array, bits: int, run: int = 1, count: int | None = None) -> jax.Array:
    """Split words into fields. A `run` of words gives all its lowest fields, then all the next."""
    shifts = np.arange(count or 8 * data.dtype.itemsize // bits, dtype=data.dtype) * bits
    runs = data.reshape(*data.shape[:-1], -1, 1, run)
    own = runs >> shifts[:, None] & (1 << bits) - 1
    return jnp.asarray(own, jnp.int16).reshape(*data.shape[:-1], -1)


def look_up(table: np.ndarray, indices: jax.Array) -> jax.Array:
    """Each index becomes one entry of the table, or one row of it."""
    entries = jnp.asarray(table, jnp.int8).at[indices].get(mode="promise_in_bounds")
    return entries.reshape(*indices.shape[:-1], -1)
