"""A checkpoint's `quantization_config`, in one form for every quantization library."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NoReturn

from callwright.kernels_pallas.common.encodings import ALIGNMENT, Encoding
from callwright.kernels_pallas.common.weight import WeightFormat
from callwright.model.errors import LOADABLE, CheckpointError


@dataclass(frozen=True)
class Scheme:
    """How a matrix was quantized. A `block` shares one scale, and a side of None spans it all."""

    encoding: Encoding
    block: tuple[int | None, int | None]
    has_zero_points: bool = False
    scale_dtype: str = "float32"

    def stored_format(self, *, is_aligned: bool = True) -> WeightFormat:
        """A format that holds these numbers exactly. If its blocks are smaller, scales repeat."""
        rows, span = self.block
        # With zero points, padding rows inside a tall block would not dequantize to zero.
        has_tall_blocks = rows == ALIGNMENT and is_aligned and not self.has_zero_points
        block = ALIGNMENT if has_tall_blocks else 1, span and math.gcd(span, ALIGNMENT)
        return WeightFormat(self.encoding, block, self.has_zero_points, self.scale_dtype)


@dataclass(frozen=True, kw_only=True)
class Packing:
    """The tensors that hold a matrix [out, in]. Each name replaces the suffix `weight`."""

    values: str = "weight"
    scales: str = "weight_scale"
    zero_points: str = "weight_zero_point"
    groups: str = "weight_g_idx"
    is_transposed: bool = False
    packed_along: Literal["out", "in"] | None = None  # the axis with eight values to an int32
    order: tuple[int, ...] = tuple(range(8))  # the value in each 4 bits, from the lowest bits up
    zero_point_decrement: Literal["per_nibble", "per_int32"] | None = None
    """GPTQ v1 stores each zero point less 1. This says what the 1 was subtracted from."""
    is_symmetric: bool = False  # zero points are stored, but they are all 8


@dataclass(frozen=True)
class Method:
    layouts: Sequence[Packing]
    schemes: Sequence[Scheme]
    scheme_of: Callable[[Sequence[str]], Scheme | None]  # given the ways to spell a module


def refuse(name: str) -> NoReturn:
    raise CheckpointError(
        f"this checkpoint is quantized as {name}, which cannot be loaded. {LOADABLE}"
    )


def as_pattern(entry: str) -> str:
    """An entry that is not a valid regular expression is matched literally."""
    try:
        return re.compile(entry).pattern
    except re.error:
        return re.escape(entry)


def matches(pattern: str, names: Sequence[str]) -> bool:
    return any(re.match(as_pattern(pattern), name) for name in names)
