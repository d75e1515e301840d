"""Tiles of rows, each times the matrix of its group.

    grouped_matmul(x, weight, groups, count, out_dtype) -> [tiles, rows, out]

`x` is [tiles, rows, in] and `weight` a stack [groups, out, in]. For each tile below `count`, the
result is `x[tile] @ weight[groups[tile]].T`; what the other tiles hold is unspecified. A matrix
that no tile names is never read. Layers are stacked too, so a group is one expert of one layer.

With `quantize_x`, `x` is first rounded to 8 bits, if the weight suits the device's 8-bit products.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from callwright.kernels_pallas.common.kernel import Kernel
from callwright.kernels_pallas.common.operands import Matrices
from callwright.kernels_pallas.common.weight import Weight

GroupedMatmul = Callable[[jax.Array, Weight, jax.Array, jax.Array, DTypeLike], jax.Array]


@dataclass(frozen=True)
class Product:
    """A grouped matmul, with the steps that make its tiles."""

    x: jax.Array
    """[tiles, rows, in], or with `sources` [any, in]."""
    matrices: Matrices
    groups: jax.Array | None
    """[tiles] among the matrices. None where there is only one."""
    count: jax.Array
    dtype: DTypeLike
    """Of the tiles."""
    out_dtype: DTypeLike
    sources: jax.Array | None = None  # [tiles, rows] the row of `x` in each place
    is_gated: bool = False
    """Whether `x` is twice as wide, a gate and then an up projection, to go through SwiGLU."""

    @property
    def weight(self) -> Weight:
        return self.matrices.stack

    @property
    def places(self) -> jax.Array:
        """[tiles]: each one's matrix in the whole stack."""
        groups = jnp.zeros(self.tiled_shape[0], jnp.int32) if self.groups is None else self.groups
        return self.matrices.first + groups

    @property
    def tiled_shape(self) -> tuple[int, ...]:
        return *(self.x if self.sources is None else self.sources).shape[
            :2
        ], self.weight.in_features

    def tiles(self) -> jax.Array:
        x = self.x if self.sources is None else self.x[self.sources]
        if self.is_gated:
            gate, up = jnp.split(x.astype(jnp.float32), 2, axis=-1)
            x = jax.nn.silu(gate) * up
        return x.astype(self.dtype)


@dataclass(frozen=True)
class MatmulKernel(Kernel):
    run: GroupedMatmul
    tile_heights: tuple[int, ...]
    run_together: Callable[[Sequence[Product]], list[jax.Array]] | None = None
    """For a device that can run several in one launch."""

    def run_all(self, products: Sequence[Product]) -> list[jax.Array]:
        if self.run_together:
            return self.run_together(products)
        return [self.run(p.tiles(), p.weight, p.places, p.count, p.out_dtype) for p in products]

    def tile_rows(self, rows: int, groups: int) -> int:
        """The tile height for this many rows, spread over this many groups."""
        # A little above the mean, since a group that spills over reads its weights twice.
        return min(self.tile_heights, key=lambda height: abs(height - 1.25 * rows / groups))
