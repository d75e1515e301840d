"""Experts that stay in host memory, for a model that is larger than its device.

A step copies to the device only as many of a layer's experts as its tokens can choose.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from callwright.kernels_pallas.common.operands import Matrices, TokenCount
from callwright.kernels_pallas.common.weight import Weight
from callwright.kernels_pallas.moe import RoutedExperts

_COPIES_AT_ONCE = 16
_TIE = 4e-6


def fetched(routed: RoutedExperts, tokens: TokenCount) -> tuple[RoutedExperts, jax.Array]:
    """The same experts to the step's tokens, with their matrices on the device.

    Also returns the index that each of those matrices had.
    """
    held, slots = routed.down.count, tokens.most * routed.chosen
    if jax.typeof(routed.down.stack.values).memory_space != jax.memory.Space.Host:
        return routed, jnp.arange(held)
    if 2 * slots > held:
        gate_up, down = (_copied(one, None) for one in (routed.gate_up, routed.down))
        return dataclasses.replace(routed, gate_up=gate_up, down=down), jnp.arange(held)

    # The experts are numbered afresh: this device's chosen ones, its others, and then the rest.
    own = jnp.arange(routed.logits.shape[1]) - routed.first_held
    best, choices = lax.top_k(routed.logits, routed.chosen)
    chooses = (choices[..., None] == jnp.arange(len(own))).any(1)  # [rows, experts]
    is_chosen = chooses[: tokens.most].any(0)
    # With the new numbers, a tie would go another way than on the other devices.
    logits = jnp.where(chooses, routed.logits, jnp.minimum(routed.logits, best[:, -1:] - _TIE))
    order = jnp.argsort(jnp.where((own >= 0) & (own < held), ~is_chosen, 2))
    indices = own[order[:slots]]
    gate_up, down = (_copied(one, indices) for one in (routed.gate_up, routed.down))
    renumbered = dataclasses.replace(
        routed,
        gate_up=gate_up,
        down=down,
        logits=logits[:, order],
        first_held=jnp.zeros_like(routed.first_held),
    )
    return renumbered, indices


def _copied(matrices: Matrices, experts: jax.Array | None) -> Matrices:
    """Some experts of a layer, or all. XLA can slice host memory, but cannot gather from it."""

    def copy(first: jax.Array, count: int) -> Weight:
        def part(array: jax.Array) -> jax.Array:
            start = matrices.first[0] + first
            piece = lax.dynamic_slice_in_dim(array, start, count, allow_negative_indices=False)
            return jnp.asarray(jax.device_put(piece, jax.memory.Space.Device))

        return matrices.stack.map(part)

    if experts is None:
        stack = copy(jnp.int32(0), matrices.count)
    else:
        _, stacks = lax.scan(lambda _, one: ((), copy(one, 1)), (), experts, unroll=_COPIES_AT_ONCE)
        stack = stacks.flatten_stack()
    return Matrices(stack, jnp.zeros_like(matrices.first), len(stack.values))
