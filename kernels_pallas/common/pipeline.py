"""A GPU kernel's loop that copies blocks into SMEM some steps before it needs them."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from callwright.kernels_pallas.common.gpu import Gpu
from callwright.kernels_pallas.common.mosaic import swizzled_for_copy


@dataclasses.dataclass(frozen=True)
class Stream:
    """The blocks of an array that a loop reads, one in each step."""

    ref: Any
    block_shape: tuple[int | None, ...]  # None for an axis that is indexed away
    index_map: Callable[[jax.Array], tuple[Any, ...]]  # from a step to its block
    is_matrix: bool = True  # an operand of the tensor cores, and so swizzled

    def is_copied(self, gpu: Gpu) -> bool:
        """`cp.async` takes any other block to be contiguous, so those are read where they are."""
        return self.is_matrix or gpu.has_tma

    def in_place(self, step: jax.Array) -> Any:
        places = zip(self.index_map(step), self.block_shape, strict=True)
        return self.ref.at[*(pl.ds(at * size, size) if size else at for at, size in places)]

    def spec(self, gpu: Gpu, delay: int) -> Any:
        shape = tuple(filter(None, self.block_shape))
        transforms = swizzled_for_copy(gpu, self.ref.dtype, shape) if self.is_matrix else ()
        return plgpu.BlockSpec(
            self.block_shape, self.index_map, transforms=transforms, delay_release=delay
        )


def stage_bytes(gpu: Gpu, streams: Any) -> int:
    """The SMEM for one step of a pytree of streams."""
    copied = (one for one in jax.tree.leaves(streams) if one.is_copied(gpu))
    return sum(math.prod(filter(None, one.block_shape)) * one.ref.dtype.itemsize for one in copied)


def run_pipeline(
    gpu: Gpu,
    body: Callable[[jax.Array, Any, Any], Any],
    streams: Any,
    steps: jax.Array | int,
    stages: int,
    carry: Any = (),
    delay: int = 0,
) -> Any:
    """Run `carry = body(step, refs, carry)`, where `refs` has a block for each stream in a pytree.

    `delay` holds each stage for that many more steps, for a wgmma that still reads it.
    """
    leaves, tree = jax.tree.flatten(streams)
    copied = [one for one in leaves if one.is_copied(gpu)]

    def step(indices: Any, *operands: Any) -> Any:
        staged = iter(operands)
        refs = [next(staged) if one.is_copied(gpu) else one.in_place(*indices) for one in leaves]
        return body(indices[0], jax.tree.unflatten(tree, refs), next(staged))

    if isinstance(steps, int) and not gpu.has_tma:
        # For a count that it knows, Pallas would compile the body again for each stage.
        stages = min(steps, stages)
        steps = jnp.int32(steps)
    return plgpu.emit_pipeline(
        step,
        grid=(steps,),
        in_specs=[one.spec(gpu, delay) for one in copied],
        max_concurrent_steps=stages,
        init_carry=carry,
    )(*(one.ref for one in copied))
