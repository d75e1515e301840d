"""Causal grouped-query attention over a paged KV cache, for any mix of prefill and decode.

    paged_attention(queries, cache, layer, layout, scale) -> [tokens, heads, head size]

`queries` is [tokens, heads, head size]. Each token attends to its own sequence, up to and including
its own position; the step's keys and values must be in the cache already.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from callwright.kernels_pallas.common.encodings import decode, encode_fp8
from callwright.kernels_pallas.common.kernel import Kernel

FP8_BITS = jnp.int8
"""The dtype of an 8-bit cache. As in a `Weight`, it holds the bits of float8_e4m3fn."""


class KVPages(NamedTuple):
    """Both are [layers, pages, page size, KV heads * head size].

    A token is one row, so a step's write is a plain row scatter that XLA does in place.
    """

    keys: jax.Array
    values: jax.Array


class TokenLayout(NamedTuple):
    """Where a step's tokens belong. One sequence's tokens are adjacent and in order."""

    sequences: jax.Array  # [tokens] a row of the page table; one past the last marks padding
    positions: jax.Array  # [tokens]
    page_table: jax.Array  # [sequences, most pages]; spare entries may name any page
    query_tiles: Any = None  # see `query_tiles.plan_once`

    @property
    def is_real(self) -> jax.Array:
        return self.sequences < len(self.page_table)


PagedAttention = Callable[[jax.Array, KVPages, jax.Array, TokenLayout, float], jax.Array]


@dataclass(frozen=True)
class AttentionKernel(Kernel):
    run: PagedAttention
    page_size: int
    head_alignment: int  # heads are padded to a multiple of this size, in the cache too
    tile_rows: int | None = None  # the height of its query tiles, if that is fixed


def to_cache(entries: jax.Array, dtype: DTypeLike) -> jax.Array:
    return encode_fp8(entries) if dtype == FP8_BITS else entries.astype(dtype)


def from_cache(stored: jax.Array, dtype: DTypeLike) -> jax.Array:
    return (decode(stored, "fp8") if stored.dtype == FP8_BITS else stored).astype(dtype)
