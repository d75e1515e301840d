"""The convolution and the gated RMSNorm, as the decode and prefill kernels both run them."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from callwright.kernels_pallas.common.mosaic import concatenate, load, sigmoid
from callwright.kernels_pallas.delta_net import L2_NORM_EPSILON

Window = list[list[jax.Array]]
"""The convolution's sliding window: for each head, its last inputs, oldest first."""


class ConvChannels:
    """The convolution channels that one block owns, inside a kernel.

    They are one query head, its key head, and the value heads that share those, in that order.
    """

    def __init__(
        self, mixed_ref: Any, weights: Any, recent_ref: Any, layer: jax.Array, key_head: jax.Array
    ) -> None:
        self._mixed, self._weights, self._recent = mixed_ref, weights, recent_ref
        self._layer, self._key_head = layer, key_head
        _, self._tap_count, self._width = weights.taps.shape
        key_heads, key_size, size = weights.key_heads, weights.key_size, weights.value_size
        self.group_size = weights.log_forgetting.shape[1] // key_heads
        first_value = 2 * key_heads * key_size + key_head * self.group_size * size
        self._heads = [((n * key_heads + key_head) * key_size, key_size) for n in (0, 1)]
        self._heads += [(first_value + rank * size, size) for rank in range(self.group_size)]

    def taps(self) -> Window:
        taps_ref, ages = self._weights.taps.at[self._layer], range(self._tap_count)
        return [[load(taps_ref.at[age, pl.ds(*head)]) for age in ages] for head in self._heads]

    def load_window(self, slot: jax.Array) -> Window:
        ages = range(self._tap_count - 1)
        return [[load(self._memory(slot, age, head)) for age in ages] for head in self._heads]

    def store_window(self, slot: jax.Array, window: Window) -> None:
        for head, inputs in zip(self._heads, window, strict=True):
            for age, x in enumerate(inputs):
                self._memory(slot, age, head)[...] = x.astype(self._recent.dtype)

    def before(self, slot: jax.Array, token: jax.Array, offset: jax.Array) -> Window:
        """The window before a token. `offset` counts its sequence's earlier tokens in this step."""
        first = token - jnp.minimum(offset, self._tap_count - 1)
        window: Window = lax.fori_loop(
            first, token, lambda at, old: _shifted(self._appended(old, at)), self.load_window(slot)
        )
        return window

    def convolve(self, taps: Window, window: Window, token: jax.Array, out: Any) -> Window:
        """Write a token's L2-normalized query and key, and its values. Returns the next window."""
        window, key_size = self._appended(window, token), self._weights.key_size
        totals = (
            functools.reduce(jnp.add, map(jnp.multiply, *pair))
            for pair in zip(taps, window, strict=True)
        )
        query, key, *values = (total * sigmoid(total) for total in totals)
        for ref, x, scale in ((out.queries, query, key_size**-0.5), (out.keys, key, 1)):
            x *= lax.rsqrt((x * x).sum() + L2_NORM_EPSILON) * scale
            ref[token, self._key_head] = concatenate([x], ref.shape[2])
        for rank, x in enumerate(values):
            head = self._key_head * self.group_size + rank
            out.values[token, head] = concatenate([x], out.values.shape[2])
        return _shifted(window)

    def _appended(self, window: Window, token: jax.Array) -> Window:
        """Append a token's inputs, rounded to the state's dtype as in the reference."""
        new = (load(self._mixed.at[token, pl.ds(*head)]) for head in self._heads)
        new = (x.astype(self._recent.dtype).astype(jnp.float32) for x in new)
        return [[*old, x] for old, x in zip(window, new, strict=True)]

    def _memory(self, slot: jax.Array, age: int, head: tuple[jax.Array, int]) -> Any:
        return self._recent.at[self._layer, slot, pl.ds(age * self._width + head[0], head[1])]


def gated_norm(
    outputs_ref: Any,
    gates_ref: Any,
    weights: Any,
    layer: jax.Array,
    token: jax.Array,
    head: jax.Array,
    out_ref: Any,
) -> None:
    size, norm = weights.value_size, weights.norm
    place = token, pl.ds(head * size, size)
    x, gate = load(outputs_ref.at[token, head, :size]), load(gates_ref.at[place])
    x *= lax.rsqrt((x * x).sum() / size + norm.epsilon)
    x *= (load(norm.scales.at[layer]) + norm.offset) * sigmoid(gate)
    out_ref[place] = (x * gate if weights.gate == "silu" else x).astype(out_ref.dtype)


def _shifted(window: Window) -> Window:
    return [inputs[1:] for inputs in window]
