"""Finding a checkpoint, on disk or on the hub, and reading its files."""

import functools
import json
import mmap
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
import ml_dtypes
import numpy as np
import safetensors

_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_SMALL_FILES = ["*.json", "*.jinja"]
_FLOAT_TYPES: dict[str, Any] = {
    "BF16": ml_dtypes.bfloat16,
    "F16": np.float16,
    "F32": np.float32,
    "F64": np.float64,
}


class CheckpointError(ValueError):
    """The checkpoint cannot be served. The message names the file or setting at fault."""


class Checkpoint:
    """A folder as transformers writes it. From the hub, weights are fetched only when needed."""

    def __init__(self, name_or_folder: str | Path) -> None:
        self.name = str(name_or_folder)
        path = Path(name_or_folder).expanduser()
        if path.is_file():
            raise CheckpointError(f"{path} is a file; name the folder that holds config.json")
        self._is_local = path.is_dir()
        self.folder = path if self._is_local else self._download(_SMALL_FILES)

    def read_json(self, name: str, *, required: bool = True) -> dict[str, Any]:
        path = self.folder / name
        if not path.exists():
            if required:
                raise CheckpointError(f"{path} is missing")
            return {}
        try:
            content = json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise CheckpointError(f"{path} is not readable JSON: {error}") from error
        if not isinstance(content, dict):
            raise CheckpointError(f"{path} must hold a JSON object")
        return content

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """Read every shard's header, so that a bad file is found before any is loaded."""
        shapes = {}
        for path in self._shards():
            with _open(path) as shard:
                for name in shard.keys():  # noqa: SIM118
                    tensor = shard.get_slice(name)
                    is_hash_constant = tensor.get_dtype() == "I64" and ".ple_embedding." in name
                    if tensor.get_dtype() not in _FLOAT_TYPES and not is_hash_constant:
                        raise CheckpointError(
                            f"{name} in {path} is {tensor.get_dtype()}; "
                            "only unquantized checkpoints can be loaded"
                        )
                    shapes[name] = tuple(tensor.get_shape())
        return shapes

    def tensors(self, names: Collection[str]) -> Iterator[tuple[str, np.ndarray]]:
        """Shard by shard, with one tensor in memory at a time."""
        for path in self._shards():
            with _open(path) as shard:
                for name in filter(names.__contains__, shard.keys()):
                    yield name, shard.get_tensor(name)

    def mapped(self, name: str) -> np.ndarray:
        """A tensor that is read from its file only where it is used."""
        memory, start, entry = self._places[name]
        dtype, shape = (_FLOAT_TYPES | {"I64": np.int64})[entry["dtype"]], entry["shape"]
        return np.ndarray(shape, dtype, memory, start + entry["data_offsets"][0])

    @functools.cached_property
    def _places(self) -> dict[str, tuple[mmap.mmap, int, dict[str, Any]]]:
        """safetensors does not tell where a tensor lies, so this reads the headers itself."""
        places: dict[str, tuple[mmap.mmap, int, dict[str, Any]]] = {}
        for path in self._shards():
            with path.open("rb") as file:
                memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            memory.madvise(mmap.MADV_RANDOM)  # or each row would bring in its neighbours
            start = 8 + int.from_bytes(memory[:8], "little")
            places |= {
                name: (memory, start, one) for name, one in json.loads(memory[8:start]).items()
            }
        return places

    def _shards(self) -> list[Path]:
        weight_map = self.read_json(_INDEX, required=False).get("weight_map", {})
        # Saving one file over shards leaves their index behind.
        is_sharded = weight_map and not (self.folder / _SINGLE).exists()
        names = sorted(set(weight_map.values())) if is_sharded else [_SINGLE]
        paths = [self.folder / name for name in names]
        if not self._is_local and not all(path.exists() for path in paths):
            self._download(names, revision=self.folder.name)
        for path in paths:
            if not path.exists():
                raise CheckpointError(f"the weight file {path} is missing")
        return paths

    def _download(self, patterns: list[str], revision: str | None = None) -> Path:
        try:
            return Path(
                huggingface_hub.snapshot_download(
                    self.name, allow_patterns=patterns, revision=revision
                )
            )
        except Exception as error:  # the hub's own errors, and those of its HTTP client
            cause = " ".join(str(error).split())
            raise CheckpointError(
                f"{self.name} is not a folder, and could not be fetched from the hub: {cause}"
            ) from error


def _open(path: Path) -> Any:
    try:
        return safetensors.safe_open(path, framework="numpy")
    except (OSError, safetensors.SafetensorError) as error:
        raise CheckpointError(f"the weight file {path} is truncated or corrupt: {error}") from error
