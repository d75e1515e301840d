"""Finds the tensors that together hold a quantized matrix, and checks that they agree."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from callwright.kernels_pallas.common.encodings import ALIGNMENT
from callwright.kernels_pallas.common.weight import WeightFormat
from callwright.model.checkpoint.formats.base import RowReader, SourceTensor
from callwright.model.checkpoint.formats.quantized import unpack
from callwright.model.checkpoint.formats.quantized.method import Method, Packing, Scheme, refuse
from callwright.model.checkpoint.formats.quantized.unpack import PER_WORD, UnpackedMatrix
from callwright.model.checkpoint.formats.safetensors import FLOAT_TYPES, Tensor
from callwright.model.errors import CheckpointError

# A checkpoint's scales for activations and for the KV cache are not used.
_OF_ACTIVATIONS = re.compile(r".*[._](input|output|activation|[qkv])_(scale|zero_point)")
_SYMMETRIC_ZERO = 0x88888888


@dataclass(frozen=True)
class QuantizedTensor:
    shape: tuple[int, ...]  # of the unquantized tensor
    layout: Packing
    scheme: Scheme
    values: Tensor
    scales: Tensor
    zero_points: Tensor | None
    is_optional: bool = False

    def stored_format(self, asked: WeightFormat, transposed: bool, sections: int) -> WeightFormat:
        rows, span = self.scheme.block
        scheme = replace(self.scheme, block=(span, rows)) if transposed else self.scheme
        height = self.shape[-1 if transposed else -2] // sections
        return scheme.stored_format(is_aligned=sections == 1 or height % ALIGNMENT == 0)

    def rows(self, expert: Any, transposed: bool, stored: WeightFormat, dtype: Any) -> RowReader:
        matrix = self._unpacked(expert, transposed)
        return lambda start, stop: unpack.repack_rows(matrix, start, stop - start, stored)

    def read(self) -> np.ndarray:
        return np.asarray(self._unpacked((), False).dequantized())

    def _unpacked(self, expert: tuple[int, ...], transposed: bool) -> UnpackedMatrix:
        values, scales = self.values.read(expert), self.scales.read(expert)
        zero_points = self.zero_points.read(expert) if self.zero_points else None
        if zero_points is not None and self.layout.zero_point_decrement:
            zero_points = _raised(zero_points.view(np.uint32), self.layout)
        if self.layout.is_symmetric and zero_points is not None:
            if (zero_points.view(np.uint32) != _SYMMETRIC_ZERO).any():
                raise CheckpointError(
                    f"config.json says sym, but the zero points of {self.values.name} are not all "
                    "8. Its sym or its checkpoint_format is wrong"
                )
            zero_points = None
        sides = self.shape[-2:]
        block = tuple(side or size for side, size in zip(self.scheme.block, sides, strict=True))
        how = self.layout, sides, block, self.scheme.encoding, transposed
        matrix: UnpackedMatrix = unpack.unpack(values, scales, zero_points, *how)
        return matrix


def gather_quantized(
    tensors: Mapping[str, Tensor], method: Method
) -> Iterator[tuple[str, SourceTensor]]:
    """Yield each matrix under its unquantized name, and then the tensors that are plain floats."""
    rest = {name: one for name, one in tensors.items() if not _OF_ACTIVATIONS.fullmatch(name)}
    biases = set()
    for layout in method.layouts:
        for name in list(rest):
            if (own := _owner(name, layout.scales)) and _name(own, layout.values) in rest:
                yield own, _take(rest, own, layout, method)
                biases.add(_name(own, "bias"))
    for name, tensor in rest.items():
        is_zero_bias = name in biases and not tensor.read().any()  # AutoGPTQ always writes a bias
        yield name, tensor.as_floats(may_quantize=False, is_optional=is_zero_bias)


def _name(own: str, part: str) -> str:
    """Fused experts have no `weight` in their names: `gate_up_proj`, `gate_up_proj_scale`."""
    stem = own.removesuffix("weight")
    return own + part.removeprefix("weight") if stem == own else stem + part


def _owner(name: str, part: str) -> str | None:
    owners = name.removesuffix(part) + "weight", name.removesuffix(part.removeprefix("weight"))
    return next((own for own in owners if _name(own, part) == name), None)


def _take(rest: dict[str, Tensor], own: str, layout: Packing, method: Method) -> QuantizedTensor:
    values, scales = (rest.pop(_name(own, part)) for part in (layout.values, layout.scales))
    zero_points, groups, exact = (
        rest.pop(_name(own, part), None)
        for part in (layout.zero_points, layout.groups, "weight_shape")
    )
    is_packed = layout.packed_along is not None
    values.require(*(["I32"] if is_packed else ["I8", "F8_E4M3"]))
    scales.require(*FLOAT_TYPES)
    if len(values.shape) < 2:
        raise CheckpointError(f"{values.name} has the shape {values.shape}, and is no matrix")

    def oriented(sides: tuple[int, ...]) -> tuple[int, int]:
        first, second = (*sides, 1, 1)[:2]
        return (second, first) if layout.is_transposed else (first, second)

    stack, (rows, columns) = values.shape[:-2], oriented(values.shape[-2:])
    rows *= PER_WORD if layout.packed_along == "out" else 1
    columns *= PER_WORD if layout.packed_along == "in" else 1
    if exact and 0 <= columns - (inputs := int(exact.read().ravel()[-1])) < PER_WORD:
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
        wanted = -(-grid[0] // PER_WORD) if is_packed else grid[0], grid[1]
        if oriented(zero_points.shape[len(stack) :]) != wanted:
            raise CheckpointError(f"{zero_points.name} does not fit {scales.name}")
    elif layout.is_transposed or all(one.has_zero_points for one in method.schemes):
        raise CheckpointError(f"the checkpoint lacks tensors: {_name(own, layout.zero_points)}")
    if groups and not np.array_equal(groups.read(), np.arange(columns) // (block[1] or columns)):
        refuse(f"act-order GPTQ (see {groups.name})")

    scheme = Scheme(
        "int4" if is_packed else "int8" if values.type_name == "I8" else "fp8",
        block,
        zero_points is not None and not layout.is_symmetric,
        "bfloat16" if scales.type_name == "BF16" else "float32",
    )
    return QuantizedTensor((*stack, rows, columns), layout, scheme, values, scales, zero_points)


def _block_of(
    sides: tuple[int, int], grid: tuple[int, int], method: Method
) -> tuple[int | None, int | None] | None:
    """Find which of the config's block shapes gives the matrix this grid of scales."""
    for block in (*(scheme.block for scheme in method.schemes), (None, None), (1, None)):
        counts = (-(-size // (side or size)) for size, side in zip(sides, block, strict=True))
        if grid == tuple(counts):
            return block[0], block[1] if grid[1] > 1 else None
    return None


def _raised(words: np.ndarray, layout: Packing) -> np.ndarray:
    """Add one to each of a word's eight zero points."""
    if layout.zero_point_decrement == "per_int32":
        return np.asarray(words + 0x11111111)
    low, high = np.uint32(0x0F0F0F0F), np.uint32(0xF0F0F0F0)
    raised: np.ndarray = ((words & low) + 0x01010101) & low | ((words & high) + 0x10101010) & high
    return raised
