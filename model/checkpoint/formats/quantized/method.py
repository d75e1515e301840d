"""A checkpoint's `quantization_config`, in one form for every quantization library."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NoReturn

from callwright.kernels_pallas.common.encodings import ALIGNMENT, FP4_LEVELS, Encoding
from callwright.kernels_pallas.common.weight import WeightFormat
from callwright.model.errors import LOADABLE, CheckpointError


@dataclass(frozen=True)
class Scheme:
    """How a matrix was quantized. A `block` shares one scale, and a side of None spans it all."""

    encoding: Encoding
    block: tuple[int | None, int | None]
    has_zero_points: bool = False
    scale_dtype: str = "float32"
    is_fp4: bool = False

    @property
    def bits(self) -> int:
        return 4 if self.encoding.endswith("4") else 8

    @property
    def middle(self) -> int:
        """The packed code of the level zero."""
        return 1 << self.bits - 1

    def stored_format(self, *, is_aligned: bool = True) -> WeightFormat:
        """A format that holds these numbers exactly. If its blocks are smaller, scales repeat."""
        rows, span = self.block
        # With zero points, padding rows inside a tall block would not dequantize to zero.
        has_tall_blocks = rows == ALIGNMENT and is_aligned and not self.has_zero_points
        block = ALIGNMENT if has_tall_blocks else 1, span and math.gcd(span, ALIGNMENT)
        own = WeightFormat(self.encoding, block, self.has_zero_points, self.scale_dtype)
        return replace(own, has_super_scales=True, codebook=FP4_LEVELS) if self.is_fp4 else own


NVFP4 = Scheme("uint4", (1, 16), scale_dtype="bfloat16", is_fp4=True)  # bfloat16 holds any fp8


@dataclass(frozen=True, kw_only=True)
class Packing:
    """The tensors that hold a matrix [out, in]. Each name replaces the suffix `weight`."""

    values: str = "weight"
    scales: str = "weight_scale"
    zero_points: str = "weight_zero_point"
    groups: str = "weight_g_idx"
    global_scale: str | None = None  # NVFP4's one scale for all of a matrix's scales
    divides_by_global_scale: bool = False
    is_transposed: bool = False
    packed_along: Literal["out", "in"] | None = None  # the axis with several values to a word
    order: tuple[int, ...] = ()  # the value in each field from the lowest bits up, if not in order
    zero_point_decrement: Literal["per_field", "per_word"] | None = None
    """GPTQ v1 stores each zero point less 1. This says what the 1 was subtracted from."""
    is_symmetric: bool = False  # zero points are stored, but they are all the middle level


@dataclass(frozen=True)
class Method:
    layouts: Sequence[Packing]
    schemes: Sequence[Scheme]
    scheme_of: Callable[[Sequence[str]], Scheme | None]  # given the ways to spell a module
    is_act_order: bool = False  # a group's columns are scattered, which no kernel can read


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
