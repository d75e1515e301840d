"""The tensors in safetensors files, read only when and as far as they are needed."""

import json
import math
import mmap
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import safetensors

from callwright.model.errors import CheckpointError

FLOAT_TYPES: dict[str, Any] = {
    "BF16": ml_dtypes.bfloat16,
    "F16": np.float16,
    "F32": np.float32,
    "F64": np.float64,
}
_TYPES = FLOAT_TYPES | {
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "I8": np.int8,
    "I32": np.int32,
    "I64": np.int64,
}
_COPIED_AT_ONCE = 1 << 24


@dataclass(frozen=True)
class Tensor:
    name: str
    type_name: str
    shape: tuple[int, ...]
    path: Path
    offset: int
    byte_count: int

    @property
    def dtype(self) -> np.dtype[Any]:
        self.require(*_TYPES)
        return np.dtype(_TYPES[self.type_name])

    def require(self, *type_names: str) -> None:
        if self.type_name not in type_names:
            raise CheckpointError(
                f"{self.name} in {self.path} is {self.type_name}, and config.json implies "
                f"{' or '.join(type_names)}"
            )

    def read(self, index: tuple[int, ...] = ()) -> np.ndarray:
        """The entry at an index of the first axes. Unlike a mapping, it leaves no pages behind."""
        shape = self.shape[len(index) :]
        place = int(np.ravel_multi_index(index, self.shape[: len(index)])) if index else 0
        size = math.prod(shape) * self.dtype.itemsize
        data = np.fromfile(self.path, np.uint8, size, offset=self.offset + place * size)
        return data.view(self.dtype).reshape(shape)

    def mapped(self) -> np.ndarray:
        """For a table, of which a few scattered rows are wanted at a time."""
        with self.path.open("rb") as file:
            memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        memory.madvise(mmap.MADV_RANDOM)  # or each row would bring in its neighbours
        return np.ndarray(self.shape, self.dtype, memory, self.offset)


def tensors_in(path: Path) -> dict[str, Tensor]:
    """safetensors checks the file, but does not tell where a tensor lies, nor read fp8 to NumPy."""
    try:
        with safetensors.safe_open(path, framework="numpy"), path.open("rb") as file:
            entries = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            start = file.tell()
    except (OSError, safetensors.SafetensorError) as error:
        raise CheckpointError(f"the weight file {path} is truncated or corrupt: {error}") from error
    entries.pop("__metadata__", None)
    return {
        name: Tensor(name, entry["dtype"], tuple(entry["shape"]), path, start + first, end - first)
        for name, entry in entries.items()
        for first, end in [entry["data_offsets"]]
    }


def copy_tensors(tensors: Sequence[Tensor], path: Path) -> None:
    """Write a safetensors file, never holding a whole tensor in memory."""
    entries, end = {}, 0
    for tensor in tensors:
        span = [end, end := end + tensor.byte_count]
        entries[tensor.name] = {
            "dtype": tensor.type_name,
            "shape": tensor.shape,
            "data_offsets": span,
        }
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as target:
        target.write(len(header).to_bytes(8, "little") + header)
        for tensor in tensors:
            with tensor.path.open("rb") as source:
                source.seek(tensor.offset)
                for left in range(tensor.byte_count, 0, -_COPIED_AT_ONCE):
                    target.write(source.read(min(left, _COPIED_AT_ONCE)))
