"""Reads and writes files in a folder or a bucket, through TensorStore."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tensorstore

from callwright.model.errors import CheckpointError

_DRIVERS = {"gs": "gcs", "s3": "s3"}


def is_url(place: str) -> bool:
    return "://" in place


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "callwright"


class Store:
    """Every write is atomic. `folder` is None for a bucket."""

    def __init__(self, place: str | Path) -> None:
        self.name = str(place)
        self.folder = None if is_url(self.name) else Path(place).expanduser().resolve()
        if self.folder is None and self.name.partition("://")[0] not in _DRIVERS:
            raise CheckpointError(f"{place}: a bucket path starts with gs:// or s3://")
        with self.reporting("open"):
            self._files = tensorstore.KvStore.open(self.address()).result()

    def address(self, subfolder: str = "") -> Any:
        """The location, as a TensorStore spec."""
        if self.folder:
            return {"driver": "file", "path": f"{self.folder / subfolder}/"}
        scheme, _, rest = self.name.partition("://")
        bucket, _, path = rest.partition("/")
        spec = {"driver": _DRIVERS[scheme], "bucket": bucket}
        if scheme == "s3" and (endpoint := os.environ.get("AWS_ENDPOINT_URL")):
            spec["endpoint"] = endpoint
        return spec | {"path": "".join(f"{one}/" for one in (*path.split("/"), subfolder) if one)}

    def names(self) -> list[str]:
        with self.reporting("list"):
            return [name.decode(errors="replace") for name in self._files.list().result()]

    def read(self, name: str) -> bytes | None:
        with self.reporting(f"read {name} from"):
            found = self._files.read(name).result()
        return found.value if found.state == "value" else None

    def write(self, name: str, content: bytes | None) -> None:
        """A `content` of None deletes the file."""
        with self.reporting(f"write {name} to"):
            self._files.write(name, content).result()

    @contextlib.contextmanager
    def reporting(self, action: str) -> Iterator[None]:
        try:
            yield
        except CheckpointError:
            raise
        except (OSError, ValueError) as error:
            cause = str(error).split(" [", 1)[0]  # the rest is C++ source locations
            raise CheckpointError(f"cannot {action} {self.name}: {cause}") from error
