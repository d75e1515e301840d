"""Each kernel with abstract operands, for a compiler that has no device to run them on."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from benchmarks.kernels.shapes import FORMATS, MOST_CONTEXT, MOST_SEQUENCES, Matrix, Shapes
from callwright.kernels_pallas.checks.compare import with_schedule
from callwright.kernels_pallas.common.tiling import tile_by_group
from callwright.kernels_pallas.common.weight import WeightFormat
from callwright.kernels_pallas.gated_delta import DeltaInputs, StateLayout
from callwright.kernels_pallas.paged_attention import FP8_BITS, KVPages, TokenLayout
from callwright.kernels_pallas.registry import Kernels


class Program(NamedTuple):
    function: Callable[..., Any]
    operands: tuple[Any, ...]


def integers(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.int32)


def matmul(kernels: Kernels, tokens: int, matrix: Matrix, weight_format: WeightFormat) -> Program:
    kernel, rows = kernels.grouped_matmul, matrix.rows_for(tokens)
    height = kernel.best_tile_rows(rows, matrix.groups)
    groups = jax.eval_shape(
        lambda experts: tile_by_group(experts, matrix.groups, height).groups, integers(rows)
    )
    x = jax.ShapeDtypeStruct((len(groups), height, matrix.inputs), jnp.bfloat16)
    weight = weight_format.describe(matrix.shape, jnp.bfloat16)
    out_dtype = jnp.float32 if matrix.groups == 1 else jnp.bfloat16
    return Program(lambda *given: kernel.run(*given, out_dtype), (x, weight, groups, integers()))


def attention(
    kernels: Kernels, tokens: int, heads: tuple[int, int, int], dtype: DTypeLike, stored: DTypeLike
) -> Program:
    """`heads` is the query heads, the KV heads and their size."""
    kernel, (query_heads, kv_heads, size) = kernels.paged_attention, heads
    table = integers(min(tokens, MOST_SEQUENCES), MOST_CONTEXT // kernel.page_size)
    layout = TokenLayout(integers(tokens), integers(tokens), table)
    pages = jax.ShapeDtypeStruct((2, 4096, kernel.page_size, kv_heads * size), stored)
    queries = jax.ShapeDtypeStruct((tokens, query_heads, size), dtype)
    operands = queries, KVPages(pages, pages), integers(), layout
    return Program(lambda *given: kernel.run(*given, size**-0.5), operands)


def delta_rule(kernels: Kernels, tokens: int, delta_heads: tuple[int, int, int, int]) -> Program:
    def floats(*shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, jnp.float32)

    assert kernels.gated_delta is not None
    key_heads, heads, key_size, value_size = delta_heads
    query, per_head = floats(tokens, key_heads, key_size), floats(tokens, heads)
    inputs = DeltaInputs(query, query, floats(tokens, heads, value_size), per_head, per_head)
    states = floats(8, MOST_SEQUENCES, heads, value_size, key_size)
    rows = min(tokens, MOST_SEQUENCES)
    layout = StateLayout(*map(integers, (tokens, rows, rows)))
    return Program(with_schedule(kernels.gated_delta), (inputs, states, integers(), layout))


def programs_of(kernels: Kernels, model: Shapes, tokens: int) -> Iterator[tuple[str, Program]]:
    """Every kernel in a step of this many tokens. Each of a model's matrices has the same label."""
    for matrix, name in model.stored_matrices:
        yield f"matmul, {name}", matmul(kernels, tokens, matrix, FORMATS[name])
    for name, stored in (("bf16", jnp.bfloat16), ("fp8", FP8_BITS)):
        label = f"attention, heads of {model.heads[2]}, {name} cache"
        yield label, attention(kernels, tokens, model.heads, jnp.bfloat16, stored)
    if model.delta_heads:
        yield "delta rule", delta_rule(kernels, tokens, model.delta_heads)
