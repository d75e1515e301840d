"""The interface between a checkpoint format and the weight loader."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol

import jax
import numpy as np

from callwright.kernels_pallas.common.weight import Weight, WeightFormat
from callwright.model.checkpoint.quantize import compiled_quantize
from callwright.model.errors import CheckpointError

RowReader = Callable[[int, int], Weight]  # converts the rows from a start to a stop, and pads them


class SourceTensor(Protocol):
    """A tensor of a checkpoint, which is read only when the loader asks for it."""

    @property
    def shape(self) -> tuple[int, ...]: ...  # as transformers has it, without packing

    @property
    def is_optional(self) -> bool: ...  # if true, it is skipped when the model has no use for it

    def read(self) -> np.ndarray:
        """The whole tensor as floats, for a parameter that is never quantized."""

    def stored_format(self, asked: WeightFormat, transposed: bool, sections: int) -> WeightFormat:
        """The format that holds this tensor on the device. `WeightMapping` defines the rest."""

    def rows(self, expert: Any, transposed: bool, stored: WeightFormat, dtype: Any) -> RowReader:
        """Read one matrix. `expert` indexes the leading axes, and is () for a plain matrix."""

    def with_rows(self, rows: np.ndarray) -> "SourceTensor":
        """The matrix or vector that is made of these rows, in this order."""


@dataclass(frozen=True)
class FloatTensor:
    shape: tuple[int, ...]
    read: Callable[..., np.ndarray]  # takes an optional index into the leading axes
    may_quantize: bool = True
    is_optional: bool = False

    def stored_format(self, asked: WeightFormat, transposed: bool, sections: int) -> WeightFormat:
        return asked if self.may_quantize else WeightFormat()

    def rows(self, expert: Any, transposed: bool, stored: WeightFormat, dtype: Any) -> RowReader:
        matrix = self.read(expert).T if transposed else self.read(expert)
        quantize = compiled_quantize(jax.default_backend())
        return lambda start, stop: quantize(matrix[start:stop], stored, dtype)

    def with_rows(self, rows: np.ndarray) -> "FloatTensor":
        return replace(self, shape=(len(rows), *self.shape[1:]), read=lambda *_: self.read()[rows])


def check_rows(name: str, tensor: SourceTensor, count: int) -> None:
    if tensor.shape[:1] != (count,):
        raise CheckpointError(
            f"{name} has the shape {tensor.shape}, but the model's settings imply {count} rows"
        )
