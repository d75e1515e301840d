"""The residual add and RMSNorm for Hopper GPUs.

A block normalizes one token. With dense matrices, more blocks repeat that for a few rows each,
which is quicker than waiting for another launch. A prefill leaves the larger matrices to XLA.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from callwright.kernels_pallas.add_norm import Normalized
from callwright.kernels_pallas.common.hopper import WANTED_BLOCKS, launch, load, unravel
from callwright.kernels_pallas.common.operands import NormWeights, TokenCount
from callwright.kernels_pallas.common.precision import dot_transposed

_MOST_PRODUCTS = 64 * 512  # each reads its row of the matrix again
_VALUES_IN_FLIGHT = 8192  # 64 registers a thread


def add_norm(
    stream: jax.Array,
    update: jax.Array,
    norm: NormWeights,
    dense: Sequence[tuple[jax.Array, jax.Array]],
    layer: jax.Array,
    tokens: TokenCount,
    *,
    update_scale: float,
    dtype: DTypeLike,
    **options: Any,
) -> Normalized:
    given = stream, update, norm, layer, tokens, update_scale, options
    is_own = [tokens.most * matrices.shape[1] <= _MOST_PRODUCTS for matrices, _ in dense]
    dtypes = [dtype] if all(is_own) else [dtype, jnp.float32]
    stream, xs, own = _add_norm(list(itertools.compress(dense, is_own)), dtypes, *given)
    products = [
        own.pop(0) if is_done else dot_transposed(xs[-1], matrices[at])
        for is_done, (matrices, at) in zip(is_own, dense, strict=True)
    ]
    return Normalized(stream, xs[0], products)


def _add_norm(
    dense: Sequence[tuple[jax.Array, jax.Array]],
    dtypes: Sequence[DTypeLike],
    stream: jax.Array,
    update: jax.Array,
    norm: NormWeights,
    layer: jax.Array,
    tokens: TokenCount,
    update_scale: float,
    options: dict[str, Any],
) -> Any:
    """As `Normalized`, with an x for each of the dtypes."""
    rows, hidden = stream.shape
    at_once = max(1, _VALUES_IN_FLIGHT // hidden)

    def normalized(token: jax.Array, refs: Any) -> tuple[jax.Array, jax.Array]:
        stream_ref, update_ref, scales_ref, layer_ref, *_ = refs
        parts = (load(update_ref.at[part, token]) for part in range(len(update)))
        total = load(stream_ref.at[token]) + update_scale * functools.reduce(jnp.add, parts)
        factor = lax.rsqrt((total * total).sum() / hidden + norm.epsilon)
        return total, total * factor * (load(scales_ref.at[layer_ref[0]]) + norm.offset)

    def store(token: jax.Array, refs: Any, out: Any) -> None:
        out.stream[token], x = normalized(token, refs)
        for x_ref in out.x:
            x_ref[token] = x.astype(x_ref.dtype)

    def multiply(index: int, blocks: int, block: jax.Array, refs: Any, out: Any) -> None:
        (token, group), (matrices_ref, layer_ref) = unravel(block, blocks), refs[-1][index]
        own = matrices_ref.shape[1] // blocks
        width = math.gcd(own, 1 << at_once.bit_length() - 1)

        @pl.when(token < refs[-2][0])
        def _() -> None:
            x = normalized(token, refs)[1]

            @pl.loop(0, own, step=width)
            def _(start: jax.Array) -> None:
                outputs = [group * own + start + row for row in range(width)]
                loaded = [load(matrices_ref.at[layer_ref[0], row]) for row in outputs]
                for row, weights in zip(outputs, loaded, strict=True):
                    out.products[index][token, row] = (weights * x).sum()

    sizes = [matrices.shape[1] for matrices, _ in dense]
    least_rows = max(at_once, sum(sizes) * tokens.most // WANTED_BLOCKS)
    counts = [math.gcd(size, 1 << max(size // least_rows, 1).bit_length() - 1) for size in sizes]
    jobs = [(tokens.most * n, functools.partial(multiply, i, n)) for i, n in enumerate(counts)]
    inputs = stream, update, norm.scales, layer[None], tokens.actual
    shape: Any = jax.ShapeDtypeStruct
    outputs: Any = [shape((rows, size), jnp.float32) for size in sizes]
    xs = [shape(stream.shape, dtype) for dtype in dtypes]
    return launch(
        "add_norm",
        [(tokens.most, store), *jobs],
        (*inputs, [(matrices, at[None]) for matrices, at in dense]),
        Normalized._make([shape(stream.shape, jnp.float32), xs, outputs]),
        **options,
    )
