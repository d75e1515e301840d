"""Token masks, packed 32 tokens to a uint32, with the lowest id in the lowest bit."""

from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from callwright.sampling.spans import MAX_SPANS, Array

WORD_BITS = 32


class Mask(NamedTuple):
    """What a constraint allows in one step."""

    tokens: Array  # uint32 [rows, words]
    spans: Array  # bool [rows, MAX_SPANS]
    only_if_top: Array | int = -1
    """[rows]: a token, or -1, that is allowed only if it would be the likeliest with no mask."""
    only_proposes: Array | bool = False
    """[rows]: whether the drawn token is left out of the state, for the caller to choose one."""

    @classmethod
    def of(cls, allowed: np.ndarray) -> "Mask":
        """From bool [rows, vocabulary]. Every span is allowed."""
        return cls(pack_mask(allowed), np.ones((len(allowed), MAX_SPANS), bool))


def pack_mask(allowed: np.ndarray) -> np.ndarray:
    """bool [rows, vocabulary] -> uint32 [rows, words]."""
    padded = np.pad(allowed, [(0, 0), (0, -allowed.shape[1] % WORD_BITS)])
    return np.packbits(padded, axis=1, bitorder="little").view("<u4")


def unpack_mask(mask: Array, vocabulary_size: int) -> jax.Array:
    """uint32 [rows, words] -> bool [rows, vocabulary]."""
    bits = (jnp.asarray(mask)[..., None] >> jnp.arange(WORD_BITS, dtype=jnp.uint32)) & 1
    return bits.reshape(len(mask), -1)[:, :vocabulary_size].astype(bool)


def with_tokens(mask: np.ndarray, tokens: Iterable[int], *, allowed: bool = True) -> np.ndarray:
    """A copy of one packed row, with these tokens allowed or forbidden."""
    words, bits = np.divmod(np.fromiter(tokens, np.uint32), WORD_BITS)
    chosen = np.zeros_like(mask)
    np.bitwise_or.at(chosen, words, np.uint32(1) << bits)
    result: np.ndarray = mask | chosen if allowed else mask & ~chosen
    return result
