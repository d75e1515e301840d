"""Packs ragged groups of rows into tiles of one size, so that a tile belongs to one group.

The groups are experts for the matmul and sequences for attention. Kernels then index by tile, skip
the tiles that are not in use, and never see a group's edge.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp


@dataclass(frozen=True)
class Tiling:
    groups: jax.Array  # [tiles] each tile's group; a spare tile repeats a group that is in use
    count: jax.Array  # [] how many tiles are in use; they come first
    sources: jax.Array  # [tiles, size] the row to gather into each place; spare places repeat one
    places: jax.Array  # [rows] the inverse: where each row went, as tile * size + offset

    def untile(self, tiles: jax.Array) -> jax.Array:
        """[tiles, size, ...] -> [rows, ...]. A padding row gets a copy of some real row."""
        return tiles.reshape(-1, *tiles.shape[2:])[self.places]


def tile_by_group(
    group_of_row: jax.Array, group_count: int, size: int, *, has_gaps: bool = False
) -> Tiling:
    """Pack rows into tiles of `size`, given each row's group [rows]. The sort is stable.

    Rows whose group is `group_count` are padding and take no place. They must come last,
    unless `has_gaps`. If every row is padding, one tile is in use all the same.
    """
    rows = len(group_of_row)
    is_real = group_of_row < group_count
    if size == 1 and not has_gaps:
        places = jnp.where(is_real, jnp.arange(rows), 0)
        groups = jnp.minimum(group_of_row[places], group_count - 1)
        return Tiling(groups, jnp.maximum(is_real.sum(), 1), places[:, None], places)

    order = jnp.argsort(group_of_row, stable=True)
    row_counts = (group_of_row[:, None] == jnp.arange(group_count)).sum(0)
    row_ends = jnp.cumsum(row_counts)
    tile_counts = -(-row_counts // size)
    tile_ends = jnp.cumsum(tile_counts)
    count = jnp.maximum(tile_ends[-1], 1)
    # How far the spare places of earlier groups push a group's rows from their sorted position.
    shifts = (tile_ends - tile_counts) * size - (row_ends - row_counts)

    tiles = jnp.minimum(jnp.arange(most_tiles(rows, group_count, size)), count - 1)
    groups = (tiles[:, None] >= tile_ends[:-1]).sum(1)
    ranks = tiles[:, None] * size + jnp.arange(size) - shifts[groups, None]
    sources = order[jnp.clip(ranks, 0, row_ends[groups, None] - 1)]
    rank_of_row = jnp.zeros_like(order).at[order].set(jnp.arange(rows), unique_indices=True)
    places = jnp.where(is_real, rank_of_row + shifts.at[group_of_row].get(mode="clip"), 0)
    return Tiling(groups, count, sources, places)


def most_tiles(rows: int, group_count: int, size: int) -> int:
    return (rows + min(group_count, rows) * (size - 1)) // size
