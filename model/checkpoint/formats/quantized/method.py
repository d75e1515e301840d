"""What a quantization library says of its checkpoints, in one form for all."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NoReturn

from callwright.kernels_pallas.common.weight import ALIGNMENT, Encoding, WeightFormat
from callwright.model.checkpoint.files import LOADABLE
from callwright.model.errors import CheckpointError


@dataclass(frozen=True)
class Scheme:
    """How a matrix was rounded. A `block` side of None spans the matrix."""

    encoding: Encoding
    block: tuple[int | None, int | None]
    has_zero_points: bool = False
    scale_dtype: str = "float32"

    def stored_format(self, *, is_aligned: bool = True) -> WeightFormat:
        """One that holds these numbers exactly, repeating scales where its blocks are smaller."""
        rows, span = self.block
        # With zero points, the padding in a block of rows would not come to zero.
        has_tall_blocks = rows == ALIGNMENT and is_aligned and not self.has_zero_points
        block = ALIGNMENT if has_tall_blocks else 1, span and math.gcd(span, ALIGNMENT)
        return WeightFormat(self.encoding, block, self.has_zero_points, self.scale_dtype)


@dataclass(frozen=True, kw_only=True)
class Layout:
    """How a matrix [out, in] lies in tensors. Their names replace the end of its own, `weight`."""

    values: str = "weight"
    scales: str = "weight_scale"
    zero_points: str = "weight_zero_point"
    groups: str = "weight_g_idx"
    is_transposed: bool = False
    packed_along: Literal["out", "in"] | None = None
    """An int32 holds eight values of 0 to 15. Zero points are then packed too, along `out`."""
    order: tuple[int, ...] = tuple(range(8))
    """Which of the eight each 4 bits hold, from the lowest bits up."""
    zeros_lowered: Literal["each", "as words"] | None = None
    """Whether zero points were stored less one, and how the subtraction was done."""
    is_symmetric: bool = False
    """Zero points are stored, and are all 8."""


@dataclass(frozen=True)
class Method:
    layouts: Sequence[Layout]
    schemes: Sequence[Scheme]
    scheme_of: Callable[[Sequence[str]], Scheme | None]
    """For a module, by the ways to spell its name: what the config's lists lead one to expect."""


def refuse(name: str) -> NoReturn:
    raise CheckpointError(
        f"this checkpoint is quantized as {name}, which cannot be loaded. {LOADABLE}"
    )


def as_pattern(entry: str) -> str:
    """An entry that is no regular expression stands for itself. Lists only guide an estimate."""
    try:
        return re.compile(entry).pattern
    except re.error:
        return re.escape(entry)


def matches(pattern: str, names: Sequence[str]) -> bool:
    return any(re.match(as_pattern(pattern), name) for name in names)
