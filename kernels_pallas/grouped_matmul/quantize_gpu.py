"""Quantizes the activations of several matmuls to 8 bits in one GPU kernel, a row a block.

It also gathers the rows and applies SwiGLU, so that no bfloat16 copy is ever written.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from callwright.kernels_pallas.common.mosaic import launch, load, sigmoid, unravel
from callwright.kernels_pallas.grouped_matmul import TiledMatmul
from callwright.kernels_pallas.grouped_matmul.activations import DTYPES, SPAN, to_levels

_SPANS_IN_FLIGHT = 8


def quantize_rows(matmuls: Sequence[TiledMatmul], **options: Any) -> list[list[jax.Array]]:
    """For each matmul, 8-bit values [tiles, rows, in] and scales [tiles, in / SPAN, rows]."""

    def work(index: int, block: jax.Array, refs: Any, out_refs: Any) -> None:
        (x_ref, sources_ref, count_ref), (levels_ref, scales_ref) = refs[index], out_refs[index]
        matmul, (rows, width) = matmuls[index], levels_ref.shape[1:]
        tile, row = unravel(block, rows)

        @pl.when(tile < matmul.tiles_in_use(count_ref[0]))
        def _() -> None:
            source = (
                x_ref.at[tile, row] if sources_ref is None else x_ref.at[sources_ref[tile, row]]
            )
            at_once = max(n for n in range(1, _SPANS_IN_FLIGHT + 1) if width // SPAN % n == 0)

            def read(number: jax.Array) -> jax.Array:
                x = load(source.at[pl.ds(number * SPAN, SPAN)])
                if matmul.swiglu:
                    x *= sigmoid(x) * load(source.at[pl.ds(width + number * SPAN, SPAN)])
                return x.astype(matmul.dtype).astype(jnp.float32)

            @pl.loop(0, width // SPAN, step=at_once)
            def _(first: jax.Array) -> None:
                numbers = [first + offset for offset in range(at_once)]
                for number, span in zip(numbers, list(map(read, numbers)), strict=True):
                    levels, scale = to_levels(span, jnp.abs(span).max(), matmul.weight.encoding)
                    levels_ref[tile, row, pl.ds(number * SPAN, SPAN)] = levels
                    scales_ref[tile, number, row] = scale

    tasks, outputs = [], []
    for index, matmul in enumerate(matmuls):
        tiles, rows, width = matmul.tiled_shape
        tasks.append((tiles * rows, functools.partial(work, index)))
        levels = jax.ShapeDtypeStruct((tiles, rows, width), DTYPES[matmul.weight.encoding])
        outputs.append([levels, jax.ShapeDtypeStruct((tiles, width // SPAN, rows), jnp.float32)])
    inputs = [(one.x, one.sources, one.count[None]) for one in matmuls]
    quantized: list[list[jax.Array]] = launch("quantize_rows", tasks, inputs, outputs, **options)
    return quantized
