"""The largest few values of each row, without sorting the vocabulary."""

import jax
import jax.numpy as jnp
from jax import lax

_BLOCK = 128


def largest(values: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """As `lax.top_k`, which on a GPU or TPU would sort all of [rows, vocabulary].

    The largest values all lie in the blocks that have the largest maxima, so only those are ranked.
    """
    rows, size = values.shape
    if size <= count * _BLOCK:
        top, places = lax.top_k(values, count)
        return top, places
    padded = jnp.pad(values, [(0, 0), (0, -size % _BLOCK)], constant_values=-jnp.inf)
    blocks = padded.reshape(rows, -1, _BLOCK)
    _, chosen = lax.top_k(blocks.max(-1), count)
    candidates = jnp.take_along_axis(blocks, chosen[..., None], 1, mode="promise_in_bounds")
    top, places = lax.top_k(candidates.reshape(rows, -1), count)
    block = jnp.take_along_axis(chosen, places // _BLOCK, 1, mode="promise_in_bounds")
    return top, block * _BLOCK + places % _BLOCK
