"""Finds the tensors that together hold a quantized matrix, and checks that they agree."""

import logging
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from callwright.kernels_pallas.common.encodings import ALIGNMENT, Encoding
from callwright.kernels_pallas.common.weight import WeightFormat
from callwright.model.checkpoint.formats.base import FloatTensor, RowReader, SourceTensor
from callwright.model.checkpoint.formats.quantized.method import NVFP4, Method, Packing, Scheme
from callwright.model.checkpoint.formats.quantized.unpack import unpack
from callwright.model.checkpoint.formats.safetensors import FLOAT_TYPES, Tensor
from callwright.model.checkpoint.formats.unpacked import UnpackedMatrix, repack_rows
from callwright.model.errors import CheckpointError

logger = logging.getLogger(__name__)

# A checkpoint's scales for activations and for the KV cache are not used.
_OF_ACTIVATIONS = re.compile(r".*[._](input|output|activation|[qkv])_(global_)?(scale|zero_point)")
_ONES = {4: 0x11111111, 8: 0x01010101}  # a word with 1 in each field, by the bits in a field


@dataclass(frozen=True, eq=False)
class QuantizedTensor:
    whole_shape: tuple[int, ...]  # of the unquantized tensor
    layout: Packing
    scheme: Scheme
    values: Tensor
    scales: Tensor
    zero_points: Tensor | None
    global_scale: Tensor | None
    groups: np.ndarray | None  # each column's group, if they are out of order
    chosen_rows: np.ndarray | None = None
    is_optional: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        rows = self.chosen_rows
        return self.whole_shape if rows is None else (len(rows), *self.whole_shape[1:])

    def stored_format(self, asked: WeightFormat, transposed: bool, sections: int) -> WeightFormat:
        if transposed and self.scheme.is_fp4:
            return WeightFormat()  # its scales would run along the wrong axis
        rows, span = self.scheme.block
        scheme = replace(self.scheme, block=(span, rows)) if transposed else self.scheme
        height = self.shape[-1 if transposed else -2] // sections
        is_aligned = self.chosen_rows is None and (sections == 1 or height % ALIGNMENT == 0)
        return scheme.stored_format(is_aligned=is_aligned)

    def rows(self, expert: Any, transposed: bool, stored: WeightFormat, dtype: Any) -> RowReader:
        matrix = self._unpacked(expert, transposed)
        return lambda start, stop: repack_rows(matrix, start, stop - start, stored, dtype)

    def read(self, expert: tuple[int, ...] = ()) -> np.ndarray:
        return np.asarray(self._unpacked(expert, False).dequantized(self.groups))

    def with_rows(self, rows: np.ndarray) -> "QuantizedTensor":
        return replace(self, chosen_rows=rows)

    def _unpacked(self, expert: tuple[int, ...], transposed: bool) -> UnpackedMatrix:
        parts = self.values.read(expert), self.scales.read(expert), self._zero_points(expert)
        whole = self.global_scale
        global_scale = whole and whole.read(expert if whole.shape[:1] == self.shape[:1] else ())
        how = self.layout, self.whole_shape[-2:], self.scheme, transposed
        matrix: UnpackedMatrix = unpack(*parts, global_scale, *how)
        return matrix if self.chosen_rows is None else matrix.with_rows(self.chosen_rows)

    def _zero_points(self, expert: tuple[int, ...]) -> np.ndarray | None:
        if self.zero_points is None:
            return None
        words, ones = self.zero_points.read(expert), _ONES[self.scheme.bits]
        if self.layout.is_symmetric:
            # Either is right whatever the checkpoint_format, which Qwen's files leave out.
            middle = self.scheme.middle
            if not any((words.view(np.uint32) == n * ones).all() for n in (middle - 1, middle)):
                raise CheckpointError(
                    f"config.json says sym, but the zero points of {self.values.name} are not all "
                    f"{middle}"
                )
            return None
        if self.layout.zero_point_decrement is None:
            return words
        words = words.view(np.uint32)
        if self.layout.zero_point_decrement == "per_word":
            return np.asarray(words + ones)
        tops = np.uint32(ones * self.scheme.middle)  # masked, so that no field carries to the next
        return np.asarray(((words & ~tops) + ones) ^ (words & tops))


def gather_quantized(
    tensors: Mapping[str, Tensor], method: Method
) -> Iterator[tuple[str, SourceTensor]]:
    """Yield each matrix under its unquantized name, and then the tensors that are plain floats."""
    rest = {name: one for name, one in tensors.items() if not _OF_ACTIVATIONS.fullmatch(name)}
    biases, widened = set(), 0
    for layout in method.layouts:
        for name in list(rest):
            own = _owner(name, layout.global_scale or layout.scales)
            if own and _name(own, layout.values) in rest:
                matrix = _take(rest, own, layout, method)
                is_widened = method.is_act_order or matrix.groups is not None
                floats = FloatTensor(matrix.shape, matrix.read, may_quantize=method.is_act_order)
                yield own, floats if is_widened else matrix
                biases.add(_name(own, "bias"))
                widened += is_widened
    if widened:
        logger.warning(
            "%d matrices are act-order GPTQ, and load as floats, at up to 4 times their size in "
            "the file. --quantize rounds them again, to save memory",
            widened,
        )
    for name, tensor in rest.items():
        is_zero_bias = name in biases and not tensor.read().any()  # AutoGPTQ always writes a bias
        yield name, tensor.as_floats(may_quantize=method.is_act_order, is_optional=is_zero_bias)


def _name(own: str, part: str) -> str:
    """Fused experts have no `weight` in their names: `gate_up_proj`, `gate_up_proj_scale`."""
    stem = own.removesuffix("weight")
    return own + part.removeprefix("weight") if stem == own else stem + part


def _owner(name: str, part: str) -> str | None:
    owners = name.removesuffix(part) + "weight", name.removesuffix(part.removeprefix("weight"))
    return next((own for own in owners if _name(own, part) == name), None)


def _take(rest: dict[str, Tensor], own: str, layout: Packing, method: Method) -> QuantizedTensor:
    if _name(own, layout.scales) not in rest:
        raise CheckpointError(f"the checkpoint lacks tensors: {_name(own, layout.scales)}")
    values, scales = (rest.pop(_name(own, part)) for part in (layout.values, layout.scales))
    zero_points, groups, exact, global_scale = (
        rest.pop(_name(own, part), None) if part else None
        for part in (layout.zero_points, layout.groups, "weight_shape", layout.global_scale)
    )
    is_packed = layout.packed_along is not None
    values.require(*(["U8"] if global_scale else ["I32"] if is_packed else ["I8", "F8_E4M3"]))
    scales.require(*(["F8_E4M3"] if global_scale else FLOAT_TYPES))
    encoding = NVFP4.encoding if global_scale else _encoding_of(own, values, method)
    per_word = 8 * values.dtype.itemsize // (8 if encoding.endswith("8") else 4)
    if len(values.shape) < 2:
        raise CheckpointError(f"{values.name} has the shape {values.shape}, and is no matrix")

    def oriented(sides: tuple[int, ...]) -> tuple[int, int]:
        first, second = (*sides, 1, 1)[:2]
        return (second, first) if layout.is_transposed else (first, second)

    stack, (rows, columns) = values.shape[:-2], oriented(values.shape[-2:])
    rows *= per_word if layout.packed_along == "out" else 1
    columns *= per_word if layout.packed_along == "in" else 1
    if exact and 0 <= columns - (inputs := int(exact.read().ravel()[-1])) < per_word:
        columns = inputs
    grid = oriented(scales.shape[len(stack) :])
    block = _block_of((rows, columns), grid, method)
    is_stacked_alike = scales.shape[: len(stack)] == stack
    if block is None or not is_stacked_alike or len(scales.shape) > len(values.shape):
        raise CheckpointError(
            f"{scales.name} has the shape {scales.shape}, which does not fit {values.name} "
            f"{values.shape} and the quantization_config"
        )
    is_symmetric = not any(one.has_zero_points for one in method.schemes)
    if zero_points and is_symmetric and zero_points.type_name != "I32":
        # Early versions of compressed-tensors saved unpacked zero points, even if all were zero.
        zero_points = zero_points if zero_points.read().astype(np.float32).any() else None
    if zero_points:
        zero_points.require("I32" if is_packed else values.type_name)
        wanted = -(-grid[0] // per_word) if is_packed else grid[0], grid[1]
        if oriented(zero_points.shape[len(stack) :]) != wanted:
            raise CheckpointError(f"{zero_points.name} does not fit {scales.name}")
    elif layout.is_transposed or all(one.has_zero_points for one in method.schemes):
        raise CheckpointError(f"the checkpoint lacks tensors: {_name(own, layout.zero_points)}")
    if global_scale and (block[1] or columns) != NVFP4.block[1]:
        raise CheckpointError(f"{scales.name} does not have a scale for each 16 inputs")

    has_zero_points = zero_points is not None and not layout.is_symmetric
    scale_dtype = "bfloat16" if scales.type_name == "BF16" else "float32"
    scheme = NVFP4 if global_scale else Scheme(encoding, block, has_zero_points, scale_dtype)
    order = _scattered(groups, columns, block[1] or columns) if groups else None
    parts = values, scales, zero_points, global_scale, order
    return QuantizedTensor((*stack, rows, columns), layout, scheme, *parts)


def _encoding_of(own: str, values: Tensor, method: Method) -> Encoding:
    if values.type_name != "I32":
        return "int8" if values.type_name == "I8" else "fp8"
    # Packed words do not show how wide their fields are.
    schemes = method.scheme_of([own.removesuffix(".weight")]), *method.schemes
    integers = (one.encoding for one in schemes if one and one.encoding.startswith("int"))
    return next(integers, "int4")


def _scattered(groups: Tensor, columns: int, span: int) -> np.ndarray | None:
    """Each column's group, or None if the groups are in order."""
    own, in_order = groups.read(), np.arange(columns) // span
    if own.shape != in_order.shape or own.min() < 0 or own.max() > in_order[-1]:
        raise CheckpointError(f"{groups.name} does not name a group for each of {columns} inputs")
    return None if np.array_equal(own, in_order) else own


def _block_of(
    sides: tuple[int, int], grid: tuple[int, int], method: Method
) -> tuple[int | None, int | None] | None:
    """Find which of the config's block shapes gives the matrix this grid of scales."""
    for block in (*(scheme.block for scheme in method.schemes), (None, None), (1, None)):
        counts = (-(-size // (side or size)) for size, side in zip(sides, block, strict=True))
        if grid == tuple(counts):
            return block[0], block[1] if grid[1] > 1 else None
    return None
