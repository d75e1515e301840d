"""Finds a checkpoint on disk, on the hub or in a bucket, and reads its files."""

import fnmatch
import functools
import json
import re
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from callwright.model.checkpoint.formats.gguf import choice
from callwright.model.checkpoint.formats.orbax.manifest import MANIFEST, Manifest
from callwright.model.checkpoint.formats.safetensors import Tensor, tensors_in
from callwright.model.checkpoint.hub import Repository, files_in
from callwright.model.checkpoint.storage import Store, cache_folder, is_url
from callwright.model.checkpoint.tensor_names import plain_name
from callwright.model.errors import CheckpointError

if TYPE_CHECKING:
    from callwright.model.checkpoint.formats.gguf.header import Header
    from callwright.model.checkpoint.formats.gguf.model import GgufModel

SMALL_FILES = ["*.json", "*.jinja", "additional_chat_templates/*.jinja", "LICENSE*", "NOTICE*"]
INDEX = "model.safetensors.index.json"
UNFINISHED = "callwright.unfinished"  # marks the output of `convert` while it is being written
WEIGHTS = "weights"  # the folder that holds the Orbax checkpoint
_SINGLE = "model.safetensors"
_USUAL_HEADER = 1 << 24
_HUB_HOST = re.compile(r"^(hf|huggingface)\.co/")  # as llama.cpp and Ollama name a model


class Checkpoint:
    """A folder as transformers or `convert` writes it, or GGUF files made to look like one.

    Weights are fetched only when needed. `mmproj` names the file with a GGUF model's vision tower.
    """

    def __init__(
        self,
        name_or_folder: str | Path,
        *,
        revision: str | None = None,
        mmproj: str | None = None,
        text_only: bool = False,
    ) -> None:
        self.name = str(name_or_folder)
        self._bucket = Store(self.name) if is_url(self.name) else None
        place, wanted = (self.name, None) if self._bucket else _place_and_choice(self.name)
        path = local_path(place)
        self._hub = None if self._bucket or path.is_dir() else Repository(place, revision)
        if revision is not None and not self._hub:
            raise CheckpointError(f"--revision is for a model on the hub, and {self.name} is not")
        self.folder = self._root = self._hub.folder if self._hub else path
        self._gguf = None if self._bucket else self._open_gguf(place, wanted, mmproj, text_only)
        if self._gguf:
            self.folder = self._gguf.folder
        elif mmproj is not None:
            raise CheckpointError(f"--mmproj is for a GGUF model, and {self.name} is not one")
        elif hub := self._hub:
            hub.download(sorted({n for one in SMALL_FILES for n in fnmatch.filter(hub.names, one)}))
        self.manifest = self._read_manifest()  # None unless `convert` wrote the checkpoint
        if self._bucket and self.manifest:
            self.folder = self._root = cache_folder() / "checkpoints" / self.manifest.id
            self.fetch(self.manifest.files)

    def read_json(self, name: str, *, required: bool = True) -> dict[str, Any]:
        path = self.folder / name
        values = read_json(path) if required or path.exists() else {}
        if name == "config.json" and not values.get("quantization_config"):
            # ModelOpt once kept its settings in a file of their own.
            own = self.read_json("hf_quant_config.json", required=False)
            values |= {"quantization_config": own["quantization"]} if "quantization" in own else {}
        return values

    @functools.cached_property
    def tensors(self) -> dict[str, Tensor]:
        """Read every shard's header, so that a bad file is found before any weights load."""
        if self._gguf:
            self._fetch_weights(self._gguf.files)
            return self._gguf.tensors
        index = {} if self.manifest else self._index()
        names = (
            self.manifest.tensor_files if self.manifest else sorted({*index.values()} or [_SINGLE])
        )
        tensors: dict[str, Tensor] = {}
        for file, path in zip(names, self._fetch_weights(names), strict=True):
            for tensor in tensors_in(path):
                first = tensors.setdefault(name := plain_name(tensor.name), tensor)
                if first.name != tensor.name:
                    raise CheckpointError(f"the checkpoint has both {first.name} and {tensor.name}")
                if index.get(tensor.name) == file:  # if two files have it, the index decides
                    tensors[name] = tensor
        return tensors

    def converted_weights(self) -> Store:
        """The store that holds the Orbax checkpoint. A bucket is read without a local copy."""
        if self._hub:
            self._fetch_weights(fnmatch.filter(self._hub.names, f"{WEIGHTS}/*"))
        return self._bucket or Store(self.folder)

    def fetch(self, names: list[str]) -> list[Path]:
        if self._hub:
            self._hub.download(names)
        for name in [name for name in names if not (self._root / name).exists()]:
            if self._bucket and (content := self._bucket.read(name)) is not None:
                Store(self._root).write(name, content)
            if not (self._root / name).exists():
                place = self.name.rstrip("/") if self._bucket else self._root
                raise CheckpointError(f"the file {place}/{name} is missing")
        return [self._root / name for name in names]

    def _fetch_weights(self, names: list[str]) -> list[Path]:
        paths = self.fetch(names)
        if self._hub:
            self._hub.keep_for_offline()
        return paths

    def _open_gguf(
        self, place: str, wanted: str | None, mmproj: str | None, text_only: bool
    ) -> "GgufModel | None":
        # Each quantization of a large model is usually in a folder of its own.
        names = self._hub.names if self._hub else files_in(self._root, "*", "*/*")
        has_other = MANIFEST in names or any(re.fullmatch(r"[^/]*\.safetensors", n) for n in names)
        if wanted is None and (has_other or not any(map(choice.is_gguf_name, names))):
            return None
        from callwright.model.checkpoint.formats.gguf.model import GgufModel  # it needs `gguf`

        name = wanted if wanted in names else choice.choose_model(names, wanted, place)
        if mmproj is not None and (own := Path(mmproj).expanduser()).is_file():
            mmproj = str(own.absolute())
        towers = [mmproj] if mmproj else choice.towers_for(names, name)
        return GgufModel(
            name, [] if text_only else towers, self._gguf_header, is_guess=mmproj is None
        )

    def _gguf_header(self, name: str) -> "Header":
        from callwright.model.checkpoint.formats.gguf import header

        if not self._hub or name not in self._hub.names or (self._root / name).exists():
            return header.read_header(*self.fetch([name]))
        with tempfile.TemporaryDirectory() as folder:
            start, size = Path(folder, "start"), self._hub.size_of(name)
            try:
                self._hub.copy_start(name, _USUAL_HEADER, start)
                return header.read_header(self._root / name, start=start, size=size)
            except header.ShortHeaderError:
                self._hub.copy_start(name, header.LARGEST_HEADER, start)
                return header.read_header(self._root / name, start=start, size=size)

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

    def _index(self) -> dict[str, str]:
        """Each tensor's file. Empty if there is no index, or a single file was saved over it."""
        index = self.read_json(INDEX, required=False).get("weight_map", {})
        if not isinstance(index, dict) or not all(isinstance(one, str) for one in index.values()):
            raise CheckpointError(f"{INDEX} must have a weight_map from tensors to files")
        has_single = _SINGLE in self._hub.names if self._hub else (self.folder / _SINGLE).exists()
        return {} if has_single and _SINGLE not in index.values() else index


def is_gguf_file(path: Path) -> bool:
    """Ollama keeps its GGUF files with no suffix."""
    try:
        with path.open("rb") as file:
            return choice.is_gguf_name(path.name) or file.read(4) == b"GGUF"
    except OSError as error:
        raise CheckpointError(f"{path} cannot be read: {error}") from error


def local_path(name: str | Path) -> Path:
    try:
        (path := Path(name).expanduser()).exists()
    except (OSError, RuntimeError) as error:  # an overlong name, or an unknown user's home
        raise CheckpointError(f"{str(name)[:200]!r} is not a usable path") from error
    return path


def _place_and_choice(name: str) -> tuple[str, str | None]:
    """The folder or repository, and any choice among the GGUF files that it holds."""
    path = local_path(name)
    if path.is_file():
        if is_gguf_file(path):
            # The parts of a large model are in a folder of their own, with the mmproj file above.
            path = path.absolute()
            has_tower = choice.towers_for(files_in(path.parent, "*"), path.name)
            folder = path.parents[
                choice.is_own_folder(path.parent.name, path.name) and not has_tower
            ]
            return str(folder), path.relative_to(folder).as_posix()
        raise CheckpointError(f"{path} is a file; name the folder that holds config.json")
    if path.is_dir():
        return name, None
    place, colon, wanted = (name := _HUB_HOST.sub("", name)).rpartition(":")
    if colon:
        return place, wanted
    if choice.is_gguf_name(name):
        raise CheckpointError(f"the file {path} is missing. On the hub, name it as OWNER/REPO:FILE")
    return name, None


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
