"""Reads a batch's requests, and appends its results so that any interruption can be resumed."""

import contextlib
import fcntl
import hashlib
import json
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from callwright.serve.api.common.wire import Json, dump
from callwright.serve.startup_errors import StartupError

_OPENING = b'{"id":"batch_req_'


class BatchRequest(NamedTuple):
    id: str
    """From its content and the model, so that no other request's result is taken for its own."""
    custom_id: str
    url: str
    body: str


def read_requests(path: Path, urls: Collection[str], setup: str = "") -> dict[str, BatchRequest]:
    """By `custom_id`. A fault in any line's envelope stops the batch before it begins."""
    requests: dict[str, BatchRequest] = {}
    try:
        with path.open(encoding="utf-8-sig") as file:
            for number, line in enumerate(file, 1):
                try:
                    if line.strip():
                        request = _request_of(json.loads(line), urls, setup)
                        if requests.setdefault(request.custom_id, request) is not request:
                            raise ValueError(f"the custom_id {request.custom_id!r} is used twice")
                except (ValueError, RecursionError) as error:
                    is_syntax = isinstance(error, json.JSONDecodeError)
                    cause = "it is not one whole JSON object: " * is_syntax + str(error)
                    raise StartupError(f"line {number} of {path}: {cause}") from error
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeError as error:
        raise StartupError(f"{path} is not UTF-8; save it as that") from error
    if not requests:
        raise StartupError(f"{path} has no requests")
    return requests


def _request_of(fields: Any, urls: Collection[str], setup: str) -> BatchRequest:
    if not isinstance(fields, dict) or not isinstance(body := fields.get("body"), dict):
        raise ValueError("it must be an object with a custom_id, a url and a body")
    if not isinstance(custom_id := fields.get("custom_id"), str):
        raise ValueError("its custom_id must be a string")
    if not isinstance(url := fields.get("url"), str) or url not in urls:
        raise ValueError(f"its url must be one of {', '.join(urls)}")
    if str(fields.get("method") or "POST").upper() != "POST":
        raise ValueError("its method must be POST")
    content = json.dumps([setup, custom_id, url, body], sort_keys=True).encode()
    digest = hashlib.sha256(content).hexdigest()[:32]
    return BatchRequest(f"batch_req_{digest}", custom_id, url, json.dumps(body))


class Results:
    """A result is one line, written at once. A line that was cut off is written again."""

    def __init__(self, file: BinaryIO, requests: Mapping[str, BatchRequest]) -> None:
        self.statuses: dict[str, int] = {}  # by `custom_id`
        self._file, kept, line = file, 0, b"\n"
        file.seek(0)
        for number, line in enumerate(file, 1):
            try:
                self._note(line, requests)
            except (ValueError, LookupError, TypeError) as error:
                is_ours = line[: len(_OPENING)] == _OPENING[: len(line)]
                if is_ours and isinstance(error, ValueError) and not line.endswith(b"\n"):
                    file.truncate(kept)
                    return
                raise StartupError(
                    f"line {number} of {file.name} is not the result of a request as the input "
                    "now has it, by this model with these defaults. Choose another --output, or "
                    "remove that line"
                ) from error
            kept += len(line)
        file.write(b"" if line.endswith(b"\n") else b"\n")

    def add(self, request: BatchRequest, status: int, request_id: str, body: Json) -> None:
        response = {"status_code": status, "request_id": request_id, "body": body}
        result = {"id": request.id, "custom_id": request.custom_id, "response": response}
        with _writing(self._file.name):
            self._file.write(dump(result | {"error": None}).encode() + b"\n")
            self._file.flush()
        self.statuses[request.custom_id] = status

    def _note(self, line: bytes, requests: Mapping[str, BatchRequest]) -> None:
        if line.strip():
            result = json.loads(line)
            if requests[result["custom_id"]].id != result["id"]:
                raise LookupError
            self.statuses[result["custom_id"]] = result["response"]["status_code"]


@contextlib.contextmanager
def open_results(path: Path, requests: Mapping[str, BatchRequest]) -> Iterator[Results]:
    with _writing(path):
        file = path.open("a+b")
    try:
        with _writing(path):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            results = Results(file, requests)
        yield results
    finally:
        with _writing(path):
            file.close()


@contextlib.contextmanager
def _writing(path: Path | str) -> Iterator[None]:
    try:
        yield
    except BlockingIOError as error:
        raise StartupError(f"another batch is writing {path}") from error
    except OSError as error:
        raise StartupError(f"cannot write {path}: {error.strerror or error}") from error
