"""The grouped matmul: each tile of rows times the matrix of its group, such as its expert.

    grouped_matmul(x, weight, groups, count, out_dtype) -> [tiles, rows, out]

`x` is [tiles, rows, in], `weight` is a stack [groups, out, in], and `groups` is [tiles]. For each
tile below `count`, the result is `x[tile] @ weight[groups[tile]].T`. What the other tiles hold is
unspecified, and a matrix that no tile names is never read. Layers are stacked too, so a group is
one expert of one layer.

With `quantize_x`, `x` is first rounded to 8 bits, if the device has 8-bit products for the weight.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from callwright.kernels_pallas.common.kernel import Kernel
from callwright.kernels_pallas.common.operands import Matrices
from callwright.kernels_pallas.common.weight import Weight


@dataclass(frozen=True)
class TiledMatmul:
    """A grouped matmul with the gather or SwiGLU that makes its tiles, which a kernel may fuse."""

    x: jax.Array  # [tiles, rows, in], or [tokens, in] with `sources`
    matrices: Matrices
    groups: jax.Array | None  # [tiles] an index among the matrices; None if there is only one
    count: jax.Array  # [] how many tiles are in use; with no `groups`, how many rows
    dtype: DTypeLike  # of the tiles
    out_dtype: DTypeLike
    sources: jax.Array | None = None  # [tiles, rows] the row of `x` to gather into each place
    swiglu: bool = False  # if so, `x` is twice as wide: the gate, then the up projection

    @property
    def weight(self) -> Weight:
        return self.matrices.stack

    @property
    def stack_indices(self) -> jax.Array:
        """[tiles]: the index of each tile's matrix in the stack of all layers."""
        groups = jnp.zeros(self.tiled_shape[0], jnp.int32) if self.groups is None else self.groups
        return self.matrices.first + groups

    @property
    def tiled_shape(self) -> tuple[int, int, int]:
        tiles, rows = (self.x if self.sources is None else self.sources).shape[:2]
        return tiles, rows, self.weight.in_features

    def tiles_in_use(self, count: jax.Array) -> jax.Array:
        """From `count`, as a kernel has loaded it. Outside one, this would cost a GPU a launch."""
        height = self.tiled_shape[1]
        if self.groups is not None:
            return count
        return jnp.maximum(lax.div(count + (height - 1), height), 1)

    def tiles(self) -> jax.Array:
        """[tiles, rows, in]."""
        x = self.x if self.sources is None else self.x[self.sources]
        if self.swiglu:
            gate, up = jnp.split(x.astype(jnp.float32), 2, axis=-1)
            x = jax.nn.silu(gate) * up
        return x.astype(self.dtype)


@dataclass(frozen=True)
class MatmulKernel(Kernel):
    tile_rows: tuple[int, ...]
    """The tile heights to choose from."""
    run_together: Callable[[Sequence[TiledMatmul]], list[jax.Array]] | None = None
    """For a kernel that can run several matmuls in one launch."""

    def run_all(self, matmuls: Sequence[TiledMatmul]) -> list[jax.Array]:
        if self.run_together:
            return self.run_together(matmuls)
        return [
            self.run(m.tiles(), m.weight, m.stack_indices, m.tiles_in_use(m.count), m.out_dtype)
            for m in matmuls
        ]

    def best_tile_rows(self, rows: int, groups: int) -> int:
        """The tile height for this many rows, spread over this many groups."""
        # A little above the mean, since a group that needs a second tile reads its weights twice.
        return min(self.tile_rows, key=lambda height: abs(height - 1.25 * rows / groups))
