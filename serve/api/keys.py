"""The API keys that a server accepts, and the client that each stands for."""

import hashlib
import logging
import re
from pathlib import Path

from callwright.serve.options import is_variable
from callwright.serve.startup_errors import StartupError

OWNER = "default"
"""The client who has --api-key, or every client of a server that has no keys."""

# A key does not look like padding, a comment or YAML's null.
_LINE = re.compile(
    r"""(?P<name>[\w.@-]{1,64}) \s*[=:]\s* (?P<quote>["']?)
    (?![="'\#~] | null\b) (?P<key>[!-~]+?) (?P=quote) (\s+\#.*)?""",
    re.VERBOSE,
)

logger = logging.getLogger(__name__)


class ApiKeys:
    """Only digests are kept and compared, so the time of a lookup says nothing about a key."""

    def __init__(self, own_key: str | None, file: Path | None) -> None:
        self._own = {} if own_key is None else {_digest(own_key): OWNER}
        self._file = file = file and file.expanduser()
        self._version = _version_of(file)
        self._named = _read(file) if file else {}
        if file and not self._named:
            raise StartupError(f"--api-key-file: {file} has no keys. Each line is NAME=KEY")

    def client_of(self, key: str) -> str | None:
        """The file is read again whenever it has changed."""
        if self._file and (version := _version_of(self._file)) != self._version:
            self._version = version
            try:
                self._named = _read(self._file)
                logger.info("Read %d API keys from %s", len(self._named), self._file)
            except StartupError as error:
                logger.error("The API keys stay as they were. %s", str(error))
        return self._own.get(digest := _digest(key)) or self._named.get(digest)


def _read(file: Path) -> dict[bytes, str]:
    """No message quotes the file, since any part of it may be a secret."""
    try:
        lines = file.read_text(encoding="utf-8-sig").splitlines()
    except OSError as error:
        raise StartupError(f"--api-key-file: cannot read {file}: {error.strerror}") from error
    except UnicodeError:
        raise StartupError(f"--api-key-file: {file} is not UTF-8") from None
    if not any(map(str.strip, lines)):  # as it is for a moment, while a program rewrites it
        raise StartupError(f"--api-key-file: {file} is empty")
    names: dict[bytes, str] = {}
    for number, line in enumerate(map(str.strip, lines), 1):
        if not line or line.startswith("#"):
            continue
        if not (found := _LINE.fullmatch(line)):
            fault = "is not NAME=KEY, with a key of printable ASCII, and no spaces in either"
        elif is_variable(found["key"]):
            fault = "has a variable in place of its key, and variables are not expanded"
        elif found["name"] == OWNER:
            fault = f"has the name {OWNER}, which is that of --api-key"
        elif names.setdefault(_digest(found["key"]), found["name"]) != found["name"]:
            fault = "repeats a key under another name"
        else:
            continue
        raise StartupError(f"--api-key-file: line {number} of {file} {fault}")
    return names


def _version_of(file: Path | None) -> tuple[int, ...] | None:
    try:
        status = file.stat() if file else None
    except OSError:
        return None
    return (status.st_ino, status.st_ctime_ns, status.st_size) if status else None


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()
