"""The loop over tiles that the plain JAX operations share."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax


def map_tiles(
    function: Callable[..., jax.Array], operands: tuple[Any, ...], count: jax.Array, at_once: int
) -> jax.Array:
    """Apply a function to the first `count` tiles of each operand, `at_once` tiles a call.

    Unlike `lax.map`, this does no work for spare tiles, so a step costs what it holds and not what
    its bucket could hold.
    """
    tiles = len(operands[0])
    if tiles <= at_once:
        return function(*operands)

    def run(start: jax.Array | int) -> jax.Array:
        # The last call's window is clamped to the array, and may repeat some tiles.
        return function(*(lax.dynamic_slice_in_dim(part, start, at_once) for part in operands))

    def step(index: jax.Array, results: jax.Array) -> jax.Array:
        # Fused into the update, the work would run on one CPU core.
        piece = lax.optimization_barrier(run(index * at_once))
        return lax.dynamic_update_slice_in_dim(results, piece, index * at_once, 0)

    piece = jax.eval_shape(run, 0)
    results = jnp.zeros((tiles, *piece.shape[1:]), piece.dtype)
    filled: jax.Array = lax.fori_loop(0, -(-count // at_once), step, results)
    return filled
