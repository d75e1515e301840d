"""The residual add and RMSNorm for GPUs.

One block normalizes each token. For a dense matrix, further blocks each repeat the norm and compute
a few of the outputs, which is quicker than another launch. Large products are left to XLA.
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
from callwright.kernels_pallas.common.gpu import Gpu
from callwright.kernels_pallas.common.mosaic import BlockTask, launch, load, unravel
from callwright.kernels_pallas.common.operands import NormWeights, TokenCount
from callwright.kernels_pallas.common.precision import dot_transposed

_MAX_FUSED_OUTPUTS = 64 * 512  # over all tokens; each output reads its row of the matrix again
_VALUES_IN_FLIGHT = 8192  # 64 registers a thread


def add_norm(
    stream: jax.Array,  # [rows, hidden]
    update: jax.Array,  # [parts, rows, hidden]
    norm: NormWeights,
    dense: Sequence[tuple[jax.Array, jax.Array]],
    layer: jax.Array,
    tokens: TokenCount,
    *,
    update_scale: float,
    dtype: DTypeLike,
    gpu: Gpu,
    **options: Any,
) -> Normalized:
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
        count_ref, dense_refs = refs[-2:]
        (token, group), (matrices_ref, layer_ref) = unravel(block, blocks), dense_refs[index]
        per_block = matrices_ref.shape[1] // blocks
        width = _power_of_two_divisor(per_block, at_once)

        @pl.when(token < count_ref[0])
        def _() -> None:
            x = normalized(token, refs)[1]

            @pl.loop(0, per_block, step=width)
            def _(start: jax.Array) -> None:
                outputs = [group * per_block + start + row for row in range(width)]
                loaded = [load(matrices_ref.at[layer_ref[0], row]) for row in outputs]
                for row, weights in zip(outputs, loaded, strict=True):
                    out.dense_outputs[index][token, row] = (weights * x).sum()

    is_fused = [tokens.most * matrices.shape[1] <= _MAX_FUSED_OUTPUTS for matrices, _ in dense]
    fused = [(matrices, at[None]) for matrices, at in itertools.compress(dense, is_fused)]
    sizes = [matrices.shape[1] for matrices, _ in fused]
    least_per_block = max(at_once, sum(sizes) * tokens.most // gpu.wanted_blocks)
    counts = [_power_of_two_divisor(size, size // least_per_block) for size in sizes]
    tasks: list[BlockTask] = [(tokens.most, store)]
    tasks += [(tokens.most * n, functools.partial(multiply, i, n)) for i, n in enumerate(counts)]
    shape: Any = jax.ShapeDtypeStruct
    # XLA's products need a second x, which is not rounded.
    xs = [shape(stream.shape, one) for one in ([dtype] if all(is_fused) else [dtype, jnp.float32])]
    outputs = shape(stream.shape, jnp.float32), xs, [shape((rows, n), jnp.float32) for n in sizes]
    inputs = stream, update, norm.scales, layer[None], tokens.actual, fused
    stream, xs, done = launch(
        "add_norm", tasks, inputs, Normalized._make(outputs), gpu=gpu, **options
    )
    products = [
        done.pop(0) if is_done else dot_transposed(xs[-1], matrices[at])
        for is_done, (matrices, at) in zip(is_fused, dense, strict=True)
    ]
    return Normalized(stream, xs[0], products)


def _power_of_two_divisor(size: int, limit: int) -> int:
    """The largest that divides `size` and is at most `limit`, or else 1."""
    return math.gcd(size, 1 << max(limit, 1).bit_length() - 1)
