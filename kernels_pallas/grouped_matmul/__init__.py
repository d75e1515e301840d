"""Tiles of rows, each times the matrix of its group.

    grouped_matmul(x, weight, groups, count, out_dtype) -> [tiles, rows, out]

`x` is [tiles, rows, in] and `weight` a stack [groups, out, in]. For each tile below `count`, the
result is `x[tile] @ weight[groups[tile]].T`; what the other tiles hold is unspecified. A matrix
that no tile names is never read. Layers are stacked too, so a group is one expert of one layer.
"""

from collections.abc import Callable

import jax
from jax.typing import DTypeLike

from callwright.kernels_pallas.weight import Weight

GroupedMatmul = Callable[[jax.Array, Weight, jax.Array, jax.Array, DTypeLike], jax.Array]
