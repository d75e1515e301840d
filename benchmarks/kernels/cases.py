"""One kernel on one problem: how many bytes it must move, and how long it takes."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.kernels.shapes import CHOSEN_EXPERTS, Matrix
from benchmarks.kernels.timing import TURNS, copies_to_stay_cold, seconds_per_turn
from callwright.kernels_pallas.checks.samples import (
    random_attention,
    random_delta,
    random_normal,
    random_weight,
)
from callwright.kernels_pallas.common.tiling import tile_by_group
from callwright.kernels_pallas.common.weight import Weight, WeightFormat
from callwright.kernels_pallas.gated_delta.schedule import schedule_of
from callwright.kernels_pallas.registry import Kernels


@dataclasses.dataclass(frozen=True)
class Matmul:
    matrix: Matrix
    format: WeightFormat
    tokens: int

    def operands(self) -> tuple[jax.Array, Weight, np.ndarray]:
        """x [rows, in], the stack of weights, and each row's matrix in each turn [turns, rows]."""
        weight, generator = _weight_stack(self.matrix, self.format), np.random.default_rng(0)
        if self.matrix.groups == 1:
            groups = np.arange(TURNS)[:, None].repeat(self.tokens, 1) % len(weight.values)
        else:
            scores = generator.random((TURNS, self.tokens, self.matrix.groups))
            groups = np.sort(scores.argsort()[..., :CHOSEN_EXPERTS].reshape(TURNS, -1))
        return random_normal((groups.shape[1], weight.in_features), jnp.bfloat16), weight, groups

    def size(self) -> float:
        """Each chosen matrix is read once."""
        _, weight, groups = self.operands()
        one = sum(part.nbytes for part in jax.tree.leaves(weight)) / len(weight.values)
        return float(one * np.mean([len(set(turn)) for turn in groups]))

    def time(self, kernels: Kernels) -> float:
        kernel, (x, weight, groups) = kernels.grouped_matmul, self.operands()
        height = kernel.best_tile_rows(len(x), self.matrix.groups)

        @jax.jit
        def tile(x: jax.Array, own: jax.Array) -> tuple[jax.Array, ...]:
            if self.matrix.groups == 1:
                count = -(-len(own) // height)
                return jnp.resize(x, (count, height, x.shape[1])), own[:count], jnp.int32(count)
            tiling = tile_by_group(own, self.matrix.groups, height)
            return x[tiling.sources], tiling.groups, tiling.count

        def run(_: Any, weight: Weight, x: Any, groups: Any, count: Any) -> Any:
            return kernel.run(x, weight, groups, count, x.dtype), ()

        return seconds_per_turn(run, weight, [tile(x, own) for own in groups])


@dataclasses.dataclass(frozen=True)
class Attention:
    heads: tuple[int, int, int]
    context: int
    rows: int
    length: int
    has_fp8_cache: bool = False

    def size(self) -> float:
        """Each key and value is read once."""
        entries = 2 * self.rows * self.context * math.prod(self.heads[1:])
        return entries * (1 if self.has_fp8_cache else 2)

    def time(self, kernels: Kernels) -> float:
        kernel, (heads, kv_heads, head_size) = kernels.paged_attention, self.heads
        queries, cache, _, layout = random_attention(
            [(self.context - self.length, self.context)],
            heads=heads,
            kv_heads=kv_heads,
            head_size=head_size,
            page_size=kernel.page_size,
            dtype=jnp.bfloat16,
            has_fp8_cache=self.has_fp8_cache,
        )
        # One sequence is drawn, and each of the others gets a copy of its pages.
        rows, layers = jnp.arange(self.rows), copies_to_stay_cold(self.size())
        queries = jnp.tile(queries, (self.rows, 1, 1))
        cache = jax.tree.map(lambda part: jnp.tile(part[:1], (layers, self.rows, 1, 1)), cache)
        layout = layout._replace(
            sequences=rows.repeat(self.length),
            positions=jnp.tile(layout.positions, self.rows),
            page_table=layout.page_table + rows[:, None] * layout.page_table.size,
        )

        def run(_: Any, shared: Any, queries: Any, layer: Any) -> Any:
            cache, layout = shared
            return kernel.run(queries, cache, layer, layout, head_size**-0.5), ()

        turns = [(queries, np.int32(turn % layers)) for turn in range(TURNS)]
        return seconds_per_turn(run, (cache, layout), turns)


@dataclasses.dataclass(frozen=True)
class DeltaRule:
    heads: tuple[int, int, int, int]
    rows: int
    length: int

    def size(self) -> float:
        """Each state is read and written."""
        return 2 * 4 * self.rows * math.prod(self.heads[1:])

    def time(self, kernels: Kernels) -> float:
        kernel = kernels.gated_delta
        assert kernel is not None
        inputs, states, _, layout = random_delta([self.length] * self.rows, *self.heads)
        layers = copies_to_stay_cold(self.size() / 2)

        def run(states: Any, schedule: Any, inputs: Any, layer: Any) -> Any:
            return kernel.run(inputs, states, layer, schedule)

        turns = [(inputs, np.int32(turn % layers)) for turn in range(TURNS)]
        return seconds_per_turn(run, schedule_of(layout), turns, states[:1].repeat(layers, 0))


Case = Matmul | Attention | DeltaRule


@functools.lru_cache(maxsize=1)
def _weight_stack(matrix: Matrix, weight_format: WeightFormat) -> Weight:
    """The experts of one layer, or a dense matrix of several layers."""
    one = random_weight(weight_format.describe((1, matrix.outputs, matrix.inputs), jnp.bfloat16))
    count = matrix.groups if matrix.groups > 1 else copies_to_stay_cold(one.values.nbytes)
    return one.map(lambda part: part.repeat(count, 0))
