"""Writes a converted checkpoint, such that an interrupted write never looks complete."""

import contextlib
import json
import math
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp

from callwright.model.checkpoint.files import INDEX, SMALL_FILES, UNFINISHED, WEIGHTS, Checkpoint
from callwright.model.checkpoint.formats import gguf
from callwright.model.checkpoint.formats.orbax.keys import format_1_key
from callwright.model.checkpoint.formats.orbax.manifest import MANIFEST, Manifest
from callwright.model.checkpoint.formats.safetensors import Tensor, copy_tensors
from callwright.model.checkpoint.load import load_model
from callwright.model.checkpoint.matching import stays_on_host
from callwright.model.checkpoint.ngram_table import ngram_tables
from callwright.model.checkpoint.storage import Store
from callwright.model.errors import CheckpointError
from callwright.model.layers.linear import linears_of
from callwright.model.sharding.parameters import parameters_of
from callwright.model.transformer import Transformer

_CHUNK_BYTES = 1 << 22  # the smallest unit that a host can read
_PIECE_BYTES = 1 << 26
_FILE_BYTES = 1 << 28
_TENSOR_FILES = "host-tensors-"


def convert(source: Checkpoint, model: Transformer, store: Store) -> None:
    """Load a model from `describe_model` onto one device, and save it. Nothing is overwritten."""
    files = _small_files(source, keeps_tower=model.vision is not None)
    with _Claim(store, list(files)) as claim:
        model = load_model(source, model, model.partition.mesh(jax.devices()))
        ngram_tables(source, model.config.ngrams)  # report a faulty table now, not at serving
        groups = _file_sized([one for name, one in source.tensors.items() if stays_on_host(name)])
        tensor_files = [f"{_TENSOR_FILES}{number:05}.safetensors" for number in range(len(groups))]
        claim.check()
        with store.reporting("write to"), _staged(store) as folder:
            _save_arrays(model, folder / WEIGHTS)
            for name, tensors in zip(tensor_files, groups, strict=True):
                copy_tensors(tensors, folder / name)
        claim.check()
        for name, content in files.items():
            store.write(name, content)
        formats = {format_1_key(path): one.formats for path, one in linears_of(model).items()}
        version = 2 if groups and gguf.recognizes(source) else 1
        manifest = Manifest(claim.id, formats, list(files), tensor_files, version)
        store.write(MANIFEST, manifest.encode())


class _Claim:
    """Marks the output as unfinished, and clears what an earlier attempt left there."""

    def __init__(self, store: Store, files: list[str]) -> None:
        self.id, self._store = secrets.token_hex(8), store
        self._mark = json.dumps({"id": self.id, "files": files}).encode()

    def __enter__(self) -> "_Claim":
        store = self._store
        if store.folder and store.folder.is_file():
            raise CheckpointError(f"{store.name} is a file; name a new folder")
        if store.read(MANIFEST) is not None:
            raise CheckpointError(
                f"{store.name} holds a converted checkpoint already. Name another place, or "
                "remove that one first"
            )
        self._clear()
        if others := [name for name in store.names() if not name.startswith((".", UNFINISHED))]:
            raise CheckpointError(f"{store.name} is not empty: it holds {others[0]}")
        store.write(UNFINISHED, self._mark)
        return self

    def __exit__(self, *_: object) -> None:
        if self._store.read(UNFINISHED) == self._mark:
            if self._store.read(MANIFEST) is None:
                self._clear()
            self._store.write(UNFINISHED, None)

    def check(self) -> None:
        if self._store.read(UNFINISHED) != self._mark:
            raise CheckpointError(f"another convert has taken over {self._store.name}")

    def _clear(self) -> None:
        store = self._store
        # Orbax's threads may write temporary files even after an interrupted run has cleaned up.
        ours: tuple[str, ...] = (f"{WEIGHTS}.orbax-checkpoint-tmp",)
        if (mark := store.read(UNFINISHED)) is not None:
            # These are prefixes, since a half-written file has a temporary suffix.
            ours += (f"{WEIGHTS}/", _TENSOR_FILES, MANIFEST, *json.loads(mark)["files"])
        for name in store.names():
            if name.startswith(ours):
                store.write(name, None)
        for folder in store.folder.glob(f"{WEIGHTS}*") if store.folder else ():
            if f"{folder.name}/".startswith(ours):
                shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def _staged(store: Store) -> Iterator[Path]:
    """A folder to write to. For a bucket it is temporary, and is uploaded afterwards."""
    if store.folder:
        yield store.folder
        return
    with tempfile.TemporaryDirectory() as name:
        yield (folder := Path(name))
        for path in filter(Path.is_file, folder.rglob("*")):
            store.write(path.relative_to(folder).as_posix(), path.read_bytes())


def _save_arrays(model: Transformer, folder: Path) -> None:
    parameters = parameters_of(model).items()
    arrays = {format_1_key(path): _in_pieces(one.get_value()) for path, one in parameters}
    # Orbax copies what it writes. Without a limit, that is the whole model at once.
    in_flight = max(_FILE_BYTES, *(2 * piece.nbytes for piece in jax.tree.leaves(arrays)))
    handler = ocp.PyTreeCheckpointHandler(
        use_ocdbt=True,
        use_zarr3=True,
        use_compression=False,  # weights hardly compress
        save_concurrent_gb=in_flight / 1e9,
    )
    chunks = jax.tree.map(_chunking, arrays)
    with ocp.Checkpointer(handler) as checkpointer:
        checkpointer.save(
            folder, ocp.args.PyTreeSave(arrays, chunks, ocdbt_target_data_file_size=_FILE_BYTES)
        )


def _in_pieces(array: jax.Array) -> list[jax.Array]:
    """Split by layer without copying. Pieces are equally long, so restoring compiles once."""
    layers = len(array)
    lengths = (n for n in range(2, layers + 1) if layers % n == 0)
    length = max((n for n in lengths if n * array.nbytes <= layers * _PIECE_BYTES), default=1)
    runs = np.split(np.asarray(array), layers // length)
    return [jax.device_put(run, may_alias=True) for run in runs]


def _chunking(array: jax.Array) -> ocp.SaveArgs:
    """A large array is cut first by layer and then by expert, which is how it is read."""
    stack_axes = range(array.ndim - 2)
    cut = (n for n in stack_axes if math.prod(array.shape[n:]) * array.itemsize > _CHUNK_BYTES)
    return ocp.SaveArgs(chunk_byte_size=_CHUNK_BYTES, shard_axes=tuple(cut))


def _small_files(source: Checkpoint, *, keeps_tower: bool) -> dict[str, bytes]:
    paths = sorted(path for pattern in SMALL_FILES for path in source.folder.glob(pattern))
    files = {
        path.relative_to(source.folder).as_posix(): path.read_bytes()
        for path in paths
        if path.is_file() and path.name not in (INDEX, MANIFEST)
    }
    config = source.read_json("config.json")
    if not keeps_tower and config.pop("vision_config", None):
        files["config.json"] = json.dumps(config, indent=2).encode()
    return files


def _file_sized(tensors: list[Tensor]) -> list[list[Tensor]]:
    groups: list[list[Tensor]] = []
    room = 0
    for tensor in tensors:
        if not groups or tensor.byte_count > room:
            groups.append([])
            room = _FILE_BYTES
        groups[-1].append(tensor)
        room -= tensor.byte_count
    return groups
