"""Sums over the vocabulary that cost a GPU one launch: by blocks, and then a total that fuses."""

import functools

import jax
import jax.numpy as jnp

BLOCKS = 32


def in_blocks(values: jax.Array, blocks: int = BLOCKS) -> jax.Array:
    """[rows, size] -> [rows, blocks, size / blocks], padded with zeros."""
    padded = jnp.pad(values, [(0, 0), (0, -values.shape[1] % blocks)])
    return padded.reshape(len(values), blocks, -1)


def total(sums: jax.Array) -> jax.Array:
    """Over axis 1. It is unrolled, since a reduction would be a launch of its own."""
    return functools.reduce(jnp.add, jnp.unstack(sums, axis=1))
