"""The safetensors format. A tensor is read from its file only when it is needed."""

import functools
import json
import mmap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ml_dtypes
import numpy as np
import safetensors

from callwright.model.checkpoint.formats.base import FloatTensor
from callwright.model.errors import CheckpointError

if TYPE_CHECKING:
    from callwright.model.checkpoint.files import Checkpoint

FLOAT_TYPES = {"BF16": ml_dtypes.bfloat16, "F16": "float16", "F32": "float32", "F64": "float64"}
_INTEGER_TYPES = {"U8": "uint8", "I8": "int8", "I32": "int32", "I64": "int64"}
_TYPES: dict[str, Any] = {**FLOAT_TYPES, "F8_E4M3": ml_dtypes.float8_e4m3fn, **_INTEGER_TYPES}
_COPIED_AT_ONCE = 1 << 24
_BLOCK_NOTE = "ggml_type:"  # with a tensor's name, this is a key in the file's metadata


@dataclass(frozen=True)
class Tensor:
    name: str
    type_name: str
    shape: tuple[int, ...]
    path: Path
    offset: int
    byte_count: int
    block_type: str = ""  # if the bytes of each row are GGML blocks, their type

    @property
    def dtype(self) -> np.dtype[Any]:
        self.require(*_TYPES)
        dtype: np.dtype[Any] = np.dtype(_TYPES[self.type_name])
        return dtype

    def require(self, *type_names: str) -> None:
        if self.type_name not in type_names:
            raise CheckpointError(
                f"{self.name} in {self.path} is {self.type_name}, and config.json implies "
                f"{' or '.join(type_names)}"
            )

    def as_floats(self, **options: bool) -> FloatTensor:
        self.require(*FLOAT_TYPES)
        return FloatTensor(self.shape, self.read, **options)

    def sliced(self, start: int, stop: int) -> "Tensor":
        size, shape = self.byte_count // self.shape[0], (stop - start, *self.shape[1:])
        offset = self.offset + start * size
        return replace(self, shape=shape, offset=offset, byte_count=shape[0] * size)

    def at(self, index: int) -> "Tensor":
        return replace(self.sliced(index, index + 1), shape=self.shape[1:])

    def read(self, index: tuple[int, ...] = ()) -> np.ndarray:
        """Read `tensor[index]`. Unlike mmap, this leaves no pages resident in the process."""
        own = functools.reduce(Tensor.at, index, self)
        data = np.fromfile(self.path, np.uint8, own.byte_count, offset=own.offset)
        return data.view(self.dtype).reshape(own.shape)

    def mapped(self) -> np.ndarray:
        """Memory-map the tensor. This suits a table of which only a few rows are read."""
        with self.path.open("rb") as file:
            memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        memory.madvise(mmap.MADV_RANDOM)  # readahead would load rows that are not needed
        return np.ndarray(self.shape, self.dtype, memory, self.offset)


def recognizes(checkpoint: "Checkpoint") -> bool:
    return True  # this is the default format, and `Checkpoint` names any file that is missing


def named_tensors(
    checkpoint: "Checkpoint", is_wanted: Callable[[str], bool]
) -> Iterator[tuple[str, FloatTensor]]:
    return ((name, one.as_floats()) for name, one in checkpoint.tensors.items() if is_wanted(name))


def tensors_in(path: Path) -> Iterator[Tensor]:
    """In file order. The library validates the file, but gives no offsets and no fp8 in NumPy."""
    try:
        with safetensors.safe_open(path, framework="numpy"), path.open("rb") as file:
            entries = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            start = file.tell()
    except (OSError, safetensors.SafetensorError) as error:
        raise CheckpointError(f"the weight file {path} is truncated or corrupt: {error}") from error
    notes = entries.pop("__metadata__", None) or {}
    for name, entry in sorted(entries.items(), key=lambda item: item[1]["data_offsets"]):
        first, end = entry["data_offsets"]
        place, block_type = (path, start + first, end - first), notes.get(_BLOCK_NOTE + name, "")
        yield Tensor(name, entry["dtype"], tuple(entry["shape"]), *place, block_type)


def copy_tensors(tensors: Sequence[Tensor], path: Path) -> None:
    """Write a safetensors file, never holding a whole tensor in memory."""
    notes = {_BLOCK_NOTE + one.name: one.block_type for one in tensors if one.block_type}
    entries: dict[str, Any] = {"__metadata__": notes} if notes else {}
    end = 0
    for one in tensors:
        span = [end, end := end + one.byte_count]
        entries[one.name] = {"dtype": one.type_name, "shape": one.shape, "data_offsets": span}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as target:
        target.write(len(header).to_bytes(8, "little") + header)
        for tensor in tensors:
            with tensor.path.open("rb") as source:
                source.seek(tensor.offset)
                for left in range(tensor.byte_count, 0, -_COPIED_AT_ONCE):
                    target.write(source.read(min(left, _COPIED_AT_ONCE)))
