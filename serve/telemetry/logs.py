"""Keeps users' text out of the log, and escapes control characters so no line can be forged."""

import copy
import datetime
import json
import logging
import traceback
from collections.abc import Iterator
from typing import Any

LOG_FORMAT, DATE_FORMAT = "%(asctime)s %(levelname)s %(message)s", "%H:%M:%S"
# These never quote a user's text. They are listed by name to avoid importing JAX.
_SAFE_ERRORS = ("GenerationError", "JaxRuntimeError", "MemoryError")


def configure_logs(log_format: str, *, log_prompts: bool, is_serving: bool = True) -> None:
    """Users' text is only ever logged at the debug level. Until it serves, there is none."""
    logging.getLogger("callwright").setLevel(logging.DEBUG if log_prompts else logging.INFO)
    formatter = JsonFormatter if log_format == "json" else GuardedFormatter
    logging.captureWarnings(log_format == "json")
    for handler in logging.getLogger().handlers:
        handler.setFormatter(formatter(log_prompts=log_prompts or not is_serving))


class GuardedFormatter(logging.Formatter):
    """An exception's message often quotes its input, so only its type and frames are shown."""

    def __init__(self, *, log_prompts: bool) -> None:
        super().__init__(LOG_FORMAT, DATE_FORMAT)
        self._log_prompts = log_prompts

    def format(self, record: logging.LogRecord) -> str:
        error = record.exc_info[1] if record.exc_info else None
        record = copy.copy(record)
        record.exc_info = record.exc_text = None
        if isinstance(record.args, tuple):
            record.args = tuple(map(self._redacted, record.args))
        return self._write(record, list(self._traceback(error)))

    def _write(self, record: logging.LogRecord, frames: list[str]) -> str:
        return "\n    ".join(map(_printable, [super().format(record), *frames]))

    def _redacted(self, value: Any) -> Any:
        if not isinstance(value, BaseException):
            return value
        if self._log_prompts or type(value).__name__ in _SAFE_ERRORS:
            return f"{type(value).__name__}: {value}"
        return f"{type(value).__name__} (--log-prompts shows its message)"

    def _traceback(self, error: BaseException | None) -> Iterator[str]:
        seen: set[int] = set()
        while error is not None and id(error) not in seen:
            yield "Caused by:" if seen else "Traceback (most recent call last):"
            yield from "".join(traceback.format_tb(error.__traceback__)).splitlines()
            yield self._redacted(error)
            seen.add(id(error))
            error = error.__cause__ if error.__suppress_context__ else error.__context__


class JsonFormatter(GuardedFormatter):
    def _write(self, record: logging.LogRecord, frames: list[str]) -> str:
        moment = datetime.datetime.fromtimestamp(record.created, datetime.UTC)
        entry = {
            "time": moment.isoformat(timespec="milliseconds"),
            "severity": record.levelname,
            "logger": record.name,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        return json.dumps(entry | ({"exception": "\n".join(frames)} if frames else {}))


def _printable(line: str) -> str:
    if line.isprintable():
        return line
    return "".join(one if one.isprintable() else ascii(one)[1:-1] for one in line)
