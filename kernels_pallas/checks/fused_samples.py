"""Random calls of each fused operation at a model's widths, for the start-up check and tests."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from callwright.kernels_pallas.checks.samples import (
    random_attention,
    random_normal,
    random_state_layout,
    random_weight,
)
from callwright.kernels_pallas.checks.workload import Layers, Workload
from callwright.kernels_pallas.common.operands import (
    MAX_DECODE_TOKENS,
    Matrices,
    NormWeights,
    TokenCount,
)
from callwright.kernels_pallas.common.weight import Weight
from callwright.kernels_pallas.delta_net import DeltaState, DeltaWeights, Projected
from callwright.kernels_pallas.gated_attention import AttentionHeads
from callwright.kernels_pallas.gated_delta.schedule import schedule_of
from callwright.kernels_pallas.moe import RoutedExperts, SharedExpert
from callwright.kernels_pallas.registry import Kernels

_MAX_OUTPUTS = 16384  # an output head is cut to this
_MAX_HELD = 12  # experts; the others count as another device's
_LAYER, _EPSILON = np.int32(1), 1e-6


class SampleCall(NamedTuple):
    call: Callable[..., Any]
    """Takes (operation, *operands). It drops padding, and rounds results to the promised dtype."""
    operands: tuple[Any, ...]


@dataclasses.dataclass(frozen=True)
class FusedSamples:
    """Calls for a step of `most` tokens, with sequences of these lengths and then padding."""

    workload: Workload
    kernels: Kernels
    most: int
    lengths: Sequence[int]

    def of(self, operation: str) -> Iterator[SampleCall]:
        if self.workload.layers:
            yield from getattr(self, f"_{operation}")(self.workload.layers)

    def _add_norm(self, layers: Layers) -> Iterator[SampleCall]:
        def call(operation: Any, *operands: Any) -> Any:
            result = operation(*operands, update_scale=0.5, dtype=self.workload.dtype)
            return jax.tree.map(lambda one: one[: self._count], result)

        size = layers.hidden_size
        for outputs in layers.norms:
            dense = [(random_normal((2, n, size), "float32", n), _LAYER) for n in outputs]
            update = np.stack([self._rows(size, seed) for seed in range(1, 10)])
            yield SampleCall(
                call, (self._rows(size), update, _norm(size), dense, _LAYER, self._tokens)
            )

    def _projection(self, layers: Layers) -> Iterator[SampleCall]:
        for weights, in_parts in _distinct(layers.projections):

            def call(operation: Any, *operands: Any, in_parts: bool = in_parts) -> Any:
                return list(map(self._summed, operation(*operands, in_parts=in_parts)))

            x = self._rows(weights[0].in_features).astype(self.workload.dtype)
            yield SampleCall(call, (x, [_matrices(one) for one in weights], self._tokens))

    def _moe(self, layers: Layers) -> Iterator[SampleCall]:
        for routed_weights, shared_weights, routing in _distinct(layers.mlps):
            routed = shared = None
            if routing:
                held = min(routing.experts, _MAX_HELD)
                logits, first = self._rows(routing.experts, 1), routing.experts - held
                logits[:, first:] += 2  # so that tokens share experts, and most choices are held
                gate_up, down = (_matrices(one, held) for one in routed_weights)
                routed = RoutedExperts(gate_up, down, logits, jnp.array([first]), *routing[1:])
            if shared_weights:
                gate_up, down = (_matrices(one, most_outputs=None) for one in shared_weights)
                shared = SharedExpert(gate_up, down, routing and self._rows(1, 2))
            x = self._rows(gate_up.stack.in_features).astype(self.workload.dtype)
            operands = x, routed, shared, self._tokens
            yield SampleCall(lambda operation, *given: self._summed(operation(*given)), operands)

    def _gated_attention(self, layers: Layers) -> Iterator[SampleCall]:
        if layers.turned_size is None:
            return
        workload, kernel = self.workload, self.kernels.paged_attention
        size = workload.head_size
        # A context long enough for flash decoding, one that starts a new page, and an empty one.
        starts = np.resize([766, kernel.page_size, 0], len(self.lengths))
        _, cache, layer, layout = random_attention(
            [(start, start + length) for start, length in zip(starts, self.lengths, strict=True)],
            padding=self.kernels.rows_for(self.most) - self._count,
            **workload.attention_sizes(kernel),
        )
        keys, values = (self._rows(workload.kv_heads * size, seed) for seed in (1, 2))
        query_norm, key_norm = (
            _norm(size, seed) if layers.has_query_key_norm else None for seed in (1, 2)
        )
        heads = AttentionHeads(
            self._rows(workload.heads * size * (1 + layers.has_attention_gate)),
            *(keys, values, query_norm, key_norm),
            size=size,
            has_gate=layers.has_attention_gate,
            scale=size**-0.5,
            dtype=workload.dtype,
        )
        angles = self._rows(layers.turned_size // 2, 3)[:, None]
        rotation = np.stack([np.cos(angles), np.sin(angles)])

        def call(operation: Any, *operands: Any) -> Any:
            mixed, cache = operation(*operands)
            # An fp8 cache is not compared: a key that rounds the other way is off by several %.
            return mixed[: self._count], None if workload.has_fp8_cache else cache

        yield SampleCall(call, (heads, rotation, cache, layer, layout, self._tokens))

    def _delta_net(self, layers: Layers) -> Iterator[SampleCall]:
        if not (self.workload.delta_heads and self.kernels.gated_delta):
            return
        key_heads, heads, key_size, value_size = self.workload.delta_heads
        channels, dtype = 2 * key_heads * key_size + heads * value_size, self.workload.dtype
        sizes = channels, heads * value_size, heads, heads
        wide = jnp.float32 if self.most <= MAX_DECODE_TOKENS else dtype  # as from `projection`
        projected = Projected._make(
            self._rows(n, i).astype(wide if i < 2 else "float32") for i, n in enumerate(sizes)
        )
        weights = DeltaWeights(
            random_normal((2, layers.taps, channels), "float32"),
            random_normal((2, heads), "float32", 1) - 2,
            random_normal((2, heads), "float32", 2),
            _norm(value_size),
            *(key_heads, key_size, layers.delta_gate, dtype),
        )
        slots, alignment = (2, len(self.lengths) + 1), self.kernels.gated_delta.head_alignment
        padding = [(0, 0)] * 3 + [(0, -size % alignment) for size in (value_size, key_size)]
        state = DeltaState(
            jnp.pad(random_normal((*slots, heads, value_size, key_size), "float32"), padding),
            random_normal((*slots, (layers.taps - 1) * channels), dtype),
        )
        layout = random_state_layout(self.lengths, self.kernels.rows_for(self.most) - self._count)
        layout = layout._replace(committed=-(-layout.committed // 2))

        def call(operation: Any, *operands: Any) -> Any:
            recalled, state = operation(*operands[:-1], schedule_of(operands[-1]))
            return recalled[: self._count], state

        yield SampleCall(call, (projected, weights, state, _LAYER, layout))

    @property
    def _count(self) -> int:
        return sum(self.lengths)

    @property
    def _tokens(self) -> TokenCount:
        return TokenCount(jnp.array([self._count]), self.most)

    def _rows(self, width: int, seed: int = 0) -> Any:
        """Padding is NaN, which must reach no token."""
        rows = np.array(random_normal((self.kernels.rows_for(self.most), width), "float32", seed))
        rows[self._count :] = np.nan
        return rows

    def _summed(self, parts: jax.Array) -> jax.Array:
        return parts.sum(0)[: self._count].astype(self.workload.dtype)


def _norm(size: int, seed: int = 0) -> NormWeights:
    return NormWeights(random_normal((2, size), "float32", seed) / 4, _EPSILON, offset=1)


def _matrices(like: Weight, count: int = 1, most_outputs: int | None = _MAX_OUTPUTS) -> Matrices:
    """Random matrices that start at index 1 of their stack, to catch a missing offset."""
    shape = count + 1, min(like.out_features, most_outputs or like.out_features), like.in_features
    stack = random_weight(like.format.describe(shape, like.values.dtype))
    return Matrices(stack, jnp.array([1]), count)


def _distinct(calls: Sequence[Any]) -> list[Any]:
    """Drop calls that differ only in the length of a stack, since they compile the same kernel."""

    def sides(leaf: Any) -> Any:
        return (leaf.shape[-2:], leaf.dtype) if hasattr(leaf, "shape") else leaf

    return list({repr(jax.tree.map(sides, call)): call for call in calls}.values())
