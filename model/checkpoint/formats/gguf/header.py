"""A GGUF file's metadata and list of tensors. Nothing that it claims is trusted."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from callwright.model.checkpoint.formats.gguf.block_types import BLOCK_TYPES
from callwright.model.checkpoint.formats.safetensors import Tensor
from callwright.model.errors import CheckpointError

LARGEST_HEADER = 1 << 27
_MOST_ENTRIES = 1 << 16  # of the metadata, and of the tensors
_LONGEST_ARRAY = 1 << 22
_PLAIN_TYPES = {0: ("F32", 4), 1: ("F16", 2), 28: ("F64", 8), 30: ("BF16", 2)}
_BLOCK_TYPE_NAMES = {kind.number: name for name, kind in BLOCK_TYPES.items()}


class ShortHeaderError(CheckpointError):
    """The header goes on past the bytes that are here."""


@dataclass(frozen=True)
class Header:
    name: str  # of the file
    metadata: dict[str, Any]
    tensors: list[Tensor]

    def value(self, key: str, kind: type, default: Any = None) -> Any:
        """With no default, the key is required. "{}" stands for the architecture."""
        key = key.replace("{}", str(self.metadata.get("general.architecture")))
        found = self.metadata.get(key, default)
        if not isinstance(found, int | float if kind is float else kind):
            fault = "lacks" if found is None else "has the wrong type of value for"
            raise CheckpointError(f"{self.name} {fault} the GGUF key {key}")
        return found


def read_header(path: Path, *, start: Path | None = None, size: int | None = None) -> Header:
    """If the file is not here yet, `start` holds its first bytes and `size` is its length."""
    try:
        with (start or path).open("rb") as file:
            if file.read(4) != b"GGUF":
                raise CheckpointError(f"{path} is not a GGUF file: it does not start with GGUF")
        reader = _Reader(start or path)
        metadata = {key: _value_of(field) for key, field in reader.fields.items()}
        tensors = [_tensor(path, int(reader.data_offset), field) for field in reader.listed]
    except EOFError as error:
        message = f"{path} is truncated, or its header claims more than it holds: {error}"
        raise ShortHeaderError(message) from error
    except CheckpointError:
        raise
    except (OSError, KeyError, ValueError) as error:
        raise CheckpointError(f"{path} is not a readable GGUF file: {error}") from error
    size = path.stat().st_size if size is None else size
    for tensor in tensors:
        if (end := tensor.offset + tensor.byte_count) > size:
            raise CheckpointError(
                f"{path} is truncated, or its header claims more than it holds: {tensor.name} ends "
                f"at byte {end:,}, and the file has {size:,}"
            )
    return Header(path.name, metadata, tensors)


class _Reader(gguf.GGUFReader):
    """Adds bounds. It also reads arrays whole, since a view for each token takes ten seconds."""

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        self._check(int(offset) + int(count) * np.dtype(dtype).itemsize)
        if self.byte_order == "S":
            raise ValueError("it is big-endian")
        return super()._get(offset, dtype, count, override_order)

    def _check(self, end: int) -> int:
        if end > min(len(self.data), LARGEST_HEADER):
            raise EOFError(f"the header reaches byte {end:,}")
        return end

    def _build_fields(self, offs: int, count: int) -> int:
        return super()._build_fields(offs, _at_most(count, _MOST_ENTRIES, "keys"))

    def _build_tensor_info(self, offs: int, count: int) -> Any:
        return super()._build_tensor_info(offs, _at_most(count, _MOST_ENTRIES, "tensors"))

    def _build_tensors(self, start_offs: int, fields: list[gguf.ReaderField]) -> None:
        self.listed = fields

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != gguf.GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        kind, end = gguf.GGUFValueType(self._get(orig_offs, np.uint32)[0]), orig_offs + 12
        count = _at_most(self._get(orig_offs + 4, np.uint64)[0], _LONGEST_ARRAY, "array items")
        items: Any = []
        if kind == gguf.GGUFValueType.STRING:
            data = self.data.data
            for _ in range(count):
                first = end + 8
                end = self._check(first + int.from_bytes(data[end:first], "little"))
                items.append(str(data[first:end], "utf-8", "replace"))
        else:
            numbers = self._get(end, self.gguf_scalar_to_np[kind], count)
            items, end = numbers.tolist(), end + numbers.nbytes
        return end - orig_offs, [items], [0], [gguf.GGUFValueType.ARRAY]


def _at_most(count: Any, limit: int, what: str) -> int:
    if count > limit:
        raise ValueError(f"its header claims {count:,} {what}")
    return int(count)


def _value_of(field: gguf.ReaderField) -> Any:
    if field.types == [gguf.GGUFValueType.ARRAY]:
        return field.parts[-1]
    if field.types == [gguf.GGUFValueType.FLOAT32]:
        return float(str(field.parts[-1][0]))  # 0.7, as it was written, and not 0.699999988
    return field.contents()


def _tensor(path: Path, data_start: int, field: gguf.ReaderField) -> Tensor:
    sides, (number,), (offset,) = (part.tolist() for part in field.parts[3:])
    if not 0 < len(sides) <= 4 or not all(sides):
        raise ValueError(f"{field.name} has {len(sides)} axes, or an empty one")
    *rows, columns = reversed(sides)
    place = path, data_start + offset
    if number in _PLAIN_TYPES:
        type_name, size = _PLAIN_TYPES[number]
        return Tensor(field.name, type_name, (*rows, columns), *place, math.prod(sides) * size)
    if (name := _BLOCK_TYPE_NAMES.get(number)) is None:
        known = [name for name, _ in _PLAIN_TYPES.values()] + list(BLOCK_TYPES)
        raise CheckpointError(
            f"{field.name} in {path} has the unknown tensor type {number}. The known types are "
            f"{', '.join(known)}"
        )
    blocks, rest = divmod(columns, BLOCK_TYPES[name].weights)
    if rest:
        raise ValueError(f"the rows of {field.name} are not whole blocks of {name}")
    shape = (*(rows or [1]), blocks * BLOCK_TYPES[name].byte_count)
    return Tensor(field.name, "U8", shape, *place, math.prod(shape), name)
