"""A repository on the Hugging Face hub, at one commit. Offline, it is what the cache holds."""

import glob
import logging
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants, hf_api
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]
from tqdm import tqdm

from callwright.model.errors import CheckpointError, HubError

logger = logging.getLogger(__name__)


class Repository:
    def __init__(self, name: str, revision: str | None) -> None:
        self._name, self._revision = name, revision or constants.DEFAULT_REVISION
        with self._reporting():
            own = repo_folder_name(repo_id=name, repo_type="model")
            self._cache = Path(constants.HF_HUB_CACHE).expanduser().resolve() / own
            self._ref = self._cache / "refs" / self._revision
            self._commit, self._listing = self._look_up()
        self.folder = self._cache / "snapshots" / self._commit
        self.names = sorted(self._listing) or files_in(self.folder, "**/*")
        if not self._listing:
            logger.info("The hub is unavailable, so only the cached files of %s are used", name)

    def size_of(self, name: str) -> int:
        return int(self._listing[name].size)

    def download(self, names: Sequence[str]) -> None:
        """A name that the repository lacks is left out."""
        absent = [one for one in names if one in self._listing and not (self.folder / one).exists()]
        if not absent:
            return
        with self._reporting():
            self._cache.mkdir(parents=True, exist_ok=True)
            size, free = sum(map(self._bytes_to_fetch, absent)), shutil.disk_usage(self._cache).free
            if size > free:
                raise CheckpointError(
                    f"{self._name} needs a download of {_in_bytes(size)}, and the disk of "
                    f"{self._cache.parent} has {_in_bytes(free)} free. Make room, or set HF_HOME"
                )
            logger.info("Downloading %s of %s", _in_bytes(size), self._name)
            patterns = list(map(glob.escape, absent))
            huggingface_hub.snapshot_download(
                self._name, allow_patterns=patterns, revision=self._commit
            )
        if not self._ref.exists():
            self.keep_for_offline()

    def keep_for_offline(self) -> None:
        """Point the revision at this commit. Until it has the weights, an older one is better."""
        if self._listing and self._revision != self._commit:
            with suppress(OSError):  # the cache may be read-only
                self._ref.parent.mkdir(parents=True, exist_ok=True)
                if not self._ref.exists() or self._ref.read_text() != self._commit:
                    self._ref.write_text(self._commit)

    def copy_start(self, name: str, size: int, target: Path) -> None:
        """Write a file's first bytes, which is enough to plan with."""
        url = huggingface_hub.hf_hub_url(self._name, name, revision=self._commit)
        last = min(size, self.size_of(name)) - 1
        headers = build_hf_headers() | {"Range": f"bytes=0-{last}"}
        with self._reporting(), target.open("wb") as file:
            session = huggingface_hub.get_session()
            with session.stream("GET", url, headers=headers, timeout=60) as reply:
                reply.raise_for_status()
                for chunk in reply.iter_bytes():
                    file.write(chunk)
                    if file.tell() >= size:  # a mirror may ignore the range
                        break

    def _look_up(self) -> tuple[str, dict[str, hf_api.RepoFile]]:
        """The commit and its files. A cached model starts even if the hub refuses or is silent."""
        name, revision, timeout = self._name, self._revision, constants.HF_HUB_ETAG_TIMEOUT
        try:
            commit = str(huggingface_hub.model_info(name, revision=revision, timeout=timeout).sha)
            tree = huggingface_hub.list_repo_tree(name, recursive=True, revision=commit)
            return commit, {one.path: one for one in tree if isinstance(one, hf_api.RepoFile)}
        except Exception:
            commit = self._ref.read_text().strip() if self._ref.is_file() else revision
            if (self._cache / "snapshots" / commit).is_dir():
                return commit, {}
            raise

    def _bytes_to_fetch(self, name: str) -> int:
        """Another commit may have brought the same content already."""
        file = self._listing[name]
        blob = self._cache / "blobs" / (file.lfs.sha256 if file.lfs else file.blob_id)
        return 0 if blob.exists() else self.size_of(name)

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except CheckpointError:
            raise
        except Exception as error:  # the hub's own errors, and those of its HTTP client
            cause = " ".join(str(error).split())
            raise HubError(
                f"{self._name} is not a folder, and could not be fetched from the hub: {cause}"
            ) from error


def files_in(folder: Path, *patterns: str) -> list[str]:
    paths = (path for pattern in patterns for path in folder.glob(pattern))
    return sorted(path.relative_to(folder).as_posix() for path in paths if path.is_file())


def _in_bytes(size: int) -> str:
    return str(tqdm.format_sizeof(size, "B"))
