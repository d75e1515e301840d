"""Low-rank adapters (LoRA). Each token adds the product of its own request's adapter."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from callwright.kernels_pallas.common.precision import einsum
from callwright.model.sharding.parameters import parameter
from callwright.model.sharding.partition import Split

NO_ADAPTER = -1


class LowRank(nnx.Module):
    """Every adapter's factors for one module's matrices, with zeros where an adapter has none."""

    def __init__(
        self,
        stack: tuple[int | Split, ...],  # (layers,) or (layers, experts)
        slots: int,
        rank: int,
        sides: tuple[Split, Split],
        dtype: DTypeLike,
    ) -> None:
        self.outputs, self.inputs = sides
        self.down = parameter(*stack, slots, rank, self.inputs, dtype=dtype)
        self.up = parameter(*stack, slots, self.outputs, rank, dtype=dtype)

    @jax.named_scope("lora")
    def __call__(
        self,
        x: jax.Array,  # [..., rows, in]
        slots: jax.Array,  # [..., rows] each row's adapter, or NO_ADAPTER
        index: tuple[jax.Array | int, ...],  # the layer, and for experts [...] each tile's
    ) -> jax.Array:  # float32 [..., rows, out]
        """Every row is multiplied by every slot. The ranks are too small for sorting to pay."""
        down, up = self.down[...][index], self.up[...][index]
        low = einsum("...ti,...sri->...tsr", x.astype(down.dtype), down)
        is_own = slots[..., None, None] == jnp.arange(down.shape[-3])[:, None]
        return einsum("...tsr,...sor->...to", jnp.where(is_own, low, 0).astype(up.dtype), up)


class Adaptation(NamedTuple):
    """The adapters of one step."""

    factors: dict[int, LowRank]  # by the `id` of the module that they adapt
    slots: jax.Array  # [rows]

    def added(
        self, module: nnx.Module, product: jax.Array, x: jax.Array, layer: jax.Array | int
    ) -> jax.Array:
        """`product` is the module's own: [rows, out], or partial sums [parts, rows, out]."""
        if (factors := self.factors.get(id(module))) is None:
            return product
        change = factors(x, self.slots, (layer,)).astype(product.dtype)
        return product + change if product.ndim == 2 else product.at[0].add(change)

    def of_tiles(
        self,
        module: nnx.Module,
        tiles: jax.Array,  # [tiles, rows, padded in]
        sources: jax.Array,  # [tiles, rows] each row's token
        index: tuple[jax.Array, ...],
    ) -> jax.Array | float:  # [tiles, rows, padded out]
        if (factors := self.factors.get(id(module))) is None:
            return 0.0
        change = factors(factors.inputs.unpad(tiles), self.slots[sources], index)
        return factors.outputs.into_bands(change)
