"""GGML's quantized types, and the weight format that holds each one exactly."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp

from callwright.kernels_pallas.common.encodings import FP4_LEVELS, Codebook, Encoding
from callwright.kernels_pallas.common.weight import WeightFormat
from callwright.model.checkpoint.formats.gguf import grid_blocks as grid
from callwright.model.checkpoint.formats.gguf import scalar_blocks as scalar
from callwright.model.checkpoint.formats.gguf.bits import Unpacked
from callwright.model.checkpoint.formats.quantized.method import NVFP4
from callwright.model.checkpoint.formats.unpacked import PerBlock, UnpackedMatrix


class BlockType(NamedTuple):
    number: int  # in a file's header
    weights: int
    byte_count: int
    unpack_blocks: Callable[[jax.Array], Unpacked]
    format: WeightFormat

    def columns_in(self, row_bytes: int) -> int:
        return row_bytes // self.byte_count * self.weights

    def unpack(self, rows: jax.Array) -> UnpackedMatrix:  # of uint8 [rows, bytes]
        levels, parts = self.unpack_blocks(rows.reshape(len(rows), -1, self.byte_count))
        levels = levels.astype(jnp.int8).reshape(len(rows), -1)

        def per_block(part: jax.Array) -> PerBlock:
            entries = part.astype(jnp.float32).reshape(len(rows), -1)
            return PerBlock(entries, (1, levels.shape[1] // entries.shape[1]))

        own = {name: per_block(part) for name, part in parts.items()}
        return UnpackedMatrix(levels, own, self.format.encoding == "fp8")


def _plain(encoding: Encoding, span: int = 32, *, minima: bool = False) -> WeightFormat:
    return WeightFormat(encoding, (1, span), has_minima=minima)


def _nested(encoding: Encoding, span: int, *, minima: bool = False) -> WeightFormat:
    return replace(_plain(encoding, span, minima=minima), scale_dtype="int8", has_super_scales=True)


def _coded(codebook: Codebook, span: int) -> WeightFormat:
    return replace(_nested("uint4", span), codebook=codebook)


_IQ4_NL = WeightFormat("uint4", (1, 32), codebook=scalar.IQ4_LEVELS)
_MXFP4 = WeightFormat("uint4", (1, 32), scale_dtype="bfloat16", codebook=FP4_LEVELS)

BLOCK_TYPES = {
    "Q4_0": BlockType(2, 32, 18, scalar.q4_0, _plain("int4")),
    "Q4_1": BlockType(3, 32, 20, scalar.q4_1, _plain("uint4", minima=True)),
    "Q5_0": BlockType(6, 32, 22, scalar.q5_0, _plain("int5")),
    "Q5_1": BlockType(7, 32, 24, scalar.q5_1, _plain("uint5", minima=True)),
    "Q8_0": BlockType(8, 32, 34, scalar.q8_0, _plain("int8")),
    "Q2_K": BlockType(10, 256, 84, scalar.q2_k, _nested("uint4", 16, minima=True)),
    "Q3_K": BlockType(11, 256, 110, scalar.q3_k, _nested("int4", 16)),
    "Q4_K": BlockType(12, 256, 144, scalar.q4_k, _nested("uint4", 32, minima=True)),
    "Q5_K": BlockType(13, 256, 176, scalar.q5_k, _nested("uint5", 32, minima=True)),
    "Q6_K": BlockType(14, 256, 210, scalar.q6_k, _nested("int6", 16)),
    "IQ2_XXS": BlockType(16, 256, 66, grid.iq2_xxs, _coded(grid.IQ2_LEVELS, 32)),
    "IQ2_XS": BlockType(17, 256, 74, grid.iq2_xs, _coded(grid.IQ2_LEVELS, 16)),
    "IQ3_XXS": BlockType(18, 256, 98, grid.iq3_xxs, _coded(grid.IQ3_XXS_LEVELS, 32)),
    "IQ1_S": BlockType(19, 256, 50, grid.iq1_s, _coded(grid.IQ1_LEVELS, 32)),
    "IQ4_NL": BlockType(20, 32, 18, scalar.iq4_nl, _IQ4_NL),
    "IQ3_S": BlockType(21, 256, 110, grid.iq3_s, _coded(grid.IQ3_S_LEVELS, 32)),
    "IQ2_S": BlockType(22, 256, 82, grid.iq2_s, _coded(grid.IQ2_LEVELS, 16)),
    "IQ4_XS": BlockType(23, 256, 136, scalar.iq4_xs, _coded(scalar.IQ4_LEVELS, 32)),
    "IQ1_M": BlockType(29, 256, 56, grid.iq1_m, _coded(grid.IQ1_LEVELS, 16)),
    "TQ1_0": BlockType(34, 256, 54, scalar.tq1_0, _plain("int4", 128)),
    "TQ2_0": BlockType(35, 256, 66, scalar.tq2_0, _plain("int4", 128)),
    "MXFP4": BlockType(39, 32, 17, scalar.mxfp4, _MXFP4),
    "NVFP4": BlockType(40, 64, 36, scalar.nvfp4, NVFP4.stored_format()),
    "Q1_0": BlockType(41, 128, 18, scalar.q1_0, _plain("int4", 128)),
    "Q2_0": BlockType(42, 64, 18, scalar.q2_0, _plain("int4", 64)),
    "F8_E4M3": BlockType(43, 1, 1, scalar.fp8, WeightFormat("fp8")),
}
