"""A matrix of GGML blocks, which is read and converted a few rows at a time."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from callwright.kernels_pallas.common.weight import Weight, WeightFormat
from callwright.model.checkpoint.formats.base import RowReader
from callwright.model.checkpoint.formats.gguf.block_types import BLOCK_TYPES
from callwright.model.checkpoint.formats.safetensors import Tensor
from callwright.model.checkpoint.formats.unpacked import PerBlock, UnpackedMatrix, repack_rows
from callwright.model.errors import CheckpointError


@dataclass(frozen=True, eq=False)
class BlockMatrix:
    blocks: Tensor  # [out, bytes]
    scale: Tensor | None = None  # one more factor, for the matrix or for each row
    chosen_rows: np.ndarray | None = None
    chosen_columns: np.ndarray | None = None  # which move in whole bands
    is_optional: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        rows = self.blocks.shape[0] if self.chosen_rows is None else len(self.chosen_rows)
        return rows, BLOCK_TYPES[self.blocks.block_type].columns_in(self.blocks.shape[-1])

    def stored_format(self, asked: WeightFormat, transposed: bool, sections: int) -> WeightFormat:
        return BLOCK_TYPES[self.blocks.block_type].format

    def rows(self, expert: Any, transposed: bool, stored: WeightFormat, dtype: Any) -> RowReader:
        def read(start: int, stop: int) -> Weight:
            weight: Weight = _repacked(*self._operands(slice(start, stop)), stored, dtype)
            return weight

        return read

    def read(self) -> np.ndarray:
        return np.asarray(_unpacked(*self._operands(slice(None))).dequantized())

    def with_rows(self, rows: np.ndarray) -> "BlockMatrix":
        return replace(self, chosen_rows=self._row_numbers()[rows])

    def _row_numbers(self) -> np.ndarray:
        return np.arange(self.blocks.shape[0]) if self.chosen_rows is None else self.chosen_rows

    def _operands(self, span: slice) -> tuple[Any, ...]:
        rows, scales = self._row_numbers()[span], None
        data = self.blocks.sliced(first := int(rows.min()), int(rows.max()) + 1).read()
        if self.scale is not None:
            if (factors := self.scale.read().ravel()).size not in (1, self.blocks.shape[0]):
                raise CheckpointError(f"{self.scale.name} does not fit {self.blocks.name}")
            scales = np.broadcast_to(factors, self.blocks.shape[0])[rows]
        own = data if self.chosen_rows is None else data[rows - first]
        return own, scales, self.chosen_columns, self.blocks.block_type


@functools.partial(jax.jit, static_argnums=3)
def _unpacked(
    data: jax.Array, scales: jax.Array | None, columns: jax.Array | None, block_type: str
) -> UnpackedMatrix:
    matrix = BLOCK_TYPES[block_type].unpack(data)
    if scales is not None:
        parts = matrix.scale_parts
        for name in {"scales", "minima"} & parts.keys():
            outer = parts[key := f"super_{name}" if f"super_{name}" in parts else name]
            parts[key] = PerBlock(outer.entries * scales[:, None], outer.block)
    return matrix if columns is None else matrix.with_columns(columns)


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def _repacked(
    data: jax.Array,
    scales: jax.Array | None,
    columns: jax.Array | None,
    block_type: str,
    stored: WeightFormat,
    dtype: Any,
) -> Any:
    return repack_rows(_unpacked(data, scales, columns, block_type), 0, len(data), stored, dtype)


def dequantize_blocks(rows: np.ndarray, block_type: str) -> np.ndarray:
    """uint8 [rows, bytes] -> float32, on the host and with nothing to compile."""
    import gguf

    if block_type not in gguf.GGMLQuantizationType.__members__:
        raise CheckpointError(f"an n-gram table of the type {block_type} cannot be read")
    floats: np.ndarray = gguf.dequantize(rows, gguf.GGMLQuantizationType[block_type])
    return floats
