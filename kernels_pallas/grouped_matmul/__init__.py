"""Tiles of rows, each times the matrix of its group.

    grouped_matmul(x, weight, groups, count, out_dtype) -> [tiles, rows, out]

`x` is [tiles, rows, in] and `weight` a stack [groups, out, in]. For each tile below `count`, the
result is `x[tile] @ weight[groups[tile]].T`; what the other tiles hold is unspecified. A matrix
that no tile names is never read. Layers are stacked too, so a group is one expert of one layer.

With `quantize_x`, `x` is first rounded to 8 bits, if the weight suits the device's 8-bit products.
"""

from collections.abc import Callable
from dataclasses import dataclass

import jax
from jax.typing import DTypeLike

from callwright.kernels_pallas.implementation import Kernel
from callwright.kernels_pallas.weight import Weight

GroupedMatmul = Callable[[jax.Array, Weight, jax.Array, jax.Array, DTypeLike], jax.Array]


@dataclass(frozen=True)
class MatmulKernel(Kernel):
    run: GroupedMatmul
    tile_heights: tuple[int, ...]

    def tile_rows(self, rows: int, groups: int) -> int:
        """The tile height for this many rows, spread over this many groups."""
        # A little above the mean, since a group that spills over reads its weights twice.
        return min(self.tile_heights, key=lambda height: abs(height - 1.25 * rows / groups))
