"""Finds a checkpoint on disk, on the hub or in a bucket, and reads its files."""

import functools
import json
from pathlib import Path
from typing import Any

import huggingface_hub

from callwright.model.checkpoint.formats.orbax.manifest import MANIFEST, Manifest
from callwright.model.checkpoint.formats.safetensors import Tensor, tensors_in
from callwright.model.checkpoint.storage import Store, cache_folder, is_url
from callwright.model.errors import LOADABLE, CheckpointError

SMALL_FILES = ["*.json", "*.jinja", "LICENSE*", "NOTICE*"]
INDEX = "model.safetensors.index.json"
UNFINISHED = "callwright.unfinished"  # marks the output of `convert` while it is being written
WEIGHTS = "weights"  # the folder that holds the Orbax checkpoint
_SINGLE = "model.safetensors"


class Checkpoint:
    """A folder as transformers or `convert` writes it. Weights are fetched only when needed."""

    def __init__(self, name_or_folder: str | Path) -> None:
        self.name = str(name_or_folder)
        path = Path(name_or_folder).expanduser()
        if not path.is_dir() and self.name.lower().endswith(("gguf", "gguf/")):
            raise CheckpointError(f"{self.name} is GGUF, which cannot be loaded. {LOADABLE}")
        if path.is_file():
            raise CheckpointError(f"{path} is a file; name the folder that holds config.json")
        self._bucket = Store(self.name) if is_url(self.name) else None
        self._is_on_hub = not (self._bucket or path.is_dir())
        self.folder = self._download(SMALL_FILES) if self._is_on_hub else path
        self.manifest = self._read_manifest()  # None unless `convert` wrote the checkpoint
        if self._bucket and self.manifest:
            self.folder = cache_folder() / "checkpoints" / self.manifest.id
            self.fetch(self.manifest.files)
        if not (self.folder / "config.json").exists() and any(self.folder.glob("*.gguf")):
            raise CheckpointError(f"{self.name} holds GGUF, which cannot be loaded. {LOADABLE}")

    def read_json(self, name: str, *, required: bool = True) -> dict[str, Any]:
        path = self.folder / name
        return read_json(path) if required or path.exists() else {}

    @functools.cached_property
    def tensors(self) -> dict[str, Tensor]:
        """Read every shard's header, so that a bad file is found before any weights load."""
        paths = self.fetch(self.manifest.tensor_files if self.manifest else self._shard_names())
        return {tensor.name: tensor for path in paths for tensor in tensors_in(path)}

    def converted_weights(self) -> Store:
        """The store that holds the Orbax checkpoint. A bucket is read without a local copy."""
        if self._is_on_hub:
            self._download([f"{WEIGHTS}/*"], revision=self.folder.name)
        return self._bucket or Store(self.folder)

    def fetch(self, names: list[str]) -> list[Path]:
        absent = [name for name in names if not (self.folder / name).exists()]
        if absent and self._is_on_hub:
            self._download(absent, revision=self.folder.name)
        for name in absent:
            if self._bucket and (content := self._bucket.read(name)) is not None:
                Store(self.folder).write(name, content)
            if not (self.folder / name).exists():
                place = self.name.rstrip("/") if self._bucket else self.folder
                raise CheckpointError(f"the file {place}/{name} is missing")
        return [self.folder / name for name in names]

    def _read_manifest(self) -> Manifest | None:
        store = self._bucket or Store(self.folder)
        if (content := store.read(MANIFEST)) is not None:
            return Manifest.decode(content, self.name)
        if store.read(UNFINISHED) is not None:
            raise CheckpointError(
                f"{self.name} is incomplete: `callwright convert` has not finished it. If that was "
                "interrupted, run it again"
            )
        if self._bucket or (self.folder / WEIGHTS / "manifest.ocdbt").exists():
            raise CheckpointError(
                f"{self.name} has no {MANIFEST}, so it is not all that `callwright convert` writes"
            )
        return None

    def _shard_names(self) -> list[str]:
        weight_map = self.read_json(INDEX, required=False).get("weight_map", {})
        # If a single file was saved over a sharded checkpoint, the stale index is ignored.
        is_sharded = weight_map and not (self.folder / _SINGLE).exists()
        return sorted(set(weight_map.values())) if is_sharded else [_SINGLE]

    def _download(self, patterns: list[str], revision: str | None = None) -> Path:
        try:
            download = huggingface_hub.snapshot_download
            return Path(download(self.name, allow_patterns=patterns, revision=revision))
        except Exception as error:  # the hub's own errors, and those of its HTTP client
            cause = " ".join(str(error).split())
            raise CheckpointError(
                f"{self.name} is not a folder, and could not be fetched from the hub: {cause}"
            ) from error


def read_text(path: Path) -> str:
    """Read a template or a tokenizer in the encodings that `json.loads` accepts, such as UTF-16."""
    data = path.read_bytes()
    return data.decode(json.detect_encoding(data))


def read_json(path: Path) -> dict[str, Any]:
    if not path.exists():
        raise CheckpointError(f"{path} is missing")
    try:
        content = json.loads(path.read_bytes())  # given bytes, it accepts UTF-16 and a BOM
    except (OSError, ValueError) as error:
        raise CheckpointError(f"{path} is not readable JSON: {error}") from error
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} must hold a JSON object")
    return content
