"""Packs queries into tiles of one sequence each, with the heads of a GQA group side by side."""

import dataclasses

import jax
import jax.numpy as jnp

from callwright.kernels_pallas.common.tiling import Tiling, tile_by_group
from callwright.kernels_pallas.common.weight import pad_axis, round_up
from callwright.kernels_pallas.paged_attention import AttentionKernel, KVPages, TokenLayout

MASKED = -1e30
"""The score of a masked key. With -inf, the running maximum of a softmax would give NaN."""


@dataclasses.dataclass(frozen=True)
class QueryTiles:
    """A tile is [KV heads, rows, head size], and a row is one head of one token."""

    positions: jax.Array  # [tiles, rows]
    lengths: jax.Array  # [tiles] how many keys each tile needs
    tiling: Tiling
    heads_per_kv_head: int

    @property
    def rows_in_use(self) -> int:
        """A tile's other rows are padding."""
        return self.tiling.sources.shape[1] * self.heads_per_kv_head

    def tile(self, queries: jax.Array) -> jax.Array:
        """[tokens, heads, head size] -> [tiles, KV heads, rows, head size]."""
        sources, head_size = self.tiling.sources, queries.shape[-1]
        tiled = queries[sources].reshape(*sources.shape, -1, self.heads_per_kv_head, head_size)
        tiled = tiled.swapaxes(1, 2).reshape(len(sources), -1, self.rows_in_use, head_size)
        return pad_axis(tiled, 2, self.positions.shape[1])

    def untile(self, result: jax.Array) -> jax.Array:
        tiles, kv_heads, _, head_size = result.shape
        tokens = self.tiling.sources.shape[1]
        result = result[:, :, : self.rows_in_use]
        result = result.reshape(tiles, kv_heads, tokens, -1, head_size).swapaxes(1, 2)
        return self.tiling.untile(result.reshape(tiles, tokens, -1, head_size))


def heads_per_kv_head(queries: jax.Array, cache: KVPages) -> int:
    return queries.shape[1] * queries.shape[2] // cache.keys.shape[-1]


def plan_tiles(
    layout: TokenLayout, group_size: int, *, most_rows: int, row_multiple: int
) -> QueryTiles:
    """`group_size` is the number of query heads that share a KV head."""
    token_count, sequence_count = len(layout.sequences), len(layout.page_table)
    # A step with a sequence for every token is almost always pure decoding.
    tokens = (
        1 if token_count <= sequence_count else min(token_count, max(1, most_rows // group_size))
    )
    tiling = tile_by_group(layout.sequences, sequence_count, tokens)
    positions = jnp.repeat(layout.positions[tiling.sources], group_size, axis=1)
    padded = pad_axis(positions, 1, round_up(tokens * group_size, row_multiple))
    return QueryTiles(padded, positions.max(axis=1) + 1, tiling, group_size)


def plan_once(layout: TokenLayout, group_size: int, kernel: AttentionKernel) -> TokenLayout:
    """Plan the tiles ahead of the loop over layers, since XLA would not hoist that out of it."""
    if not (rows := kernel.tile_rows):
        return layout
    tiles = plan_tiles(layout, group_size, most_rows=rows, row_multiple=rows)
    return layout._replace(query_tiles=tiles)
