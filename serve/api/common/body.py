"""Reads a request's body and parses it as JSON, within the request limits."""

import asyncio
import codecs
import contextlib
import email.message
import json
import logging
import math
import time
from collections.abc import AsyncIterator, Iterator
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request

from callwright.serve.api.common.json_pieces import PIECE, read_pieces, slices
from callwright.serve.api.common.wire import Json, Location, field_path
from callwright.serve.errors import RequestError
from callwright.serve.limits import LIMITS, check_limit, over_limit
from callwright.serve.offload import SMALL_BYTES, yield_point, yielding
from callwright.serve.tokenizer import without_surrogates

_LEGACY_CHARSETS = ("iso8859-1", "cp1252")  # older Java and Windows clients declare these
_BUFFERED_BYTES = 128 << 20
_BUFFER_WAIT_SECONDS = 60

logger = logging.getLogger(__name__)


class BodyBuffers:
    """Bounds the memory of the bodies that are arriving or being prepared.

    Bytes count once they have arrived, so declaring a length reserves nothing. When the buffers
    are full, large bodies are read one at a time, which lets one of them finish.
    """

    def __init__(self) -> None:
        self.used, self._overflow = 0, asyncio.Lock()

    @contextlib.asynccontextmanager
    async def read(self, request: Request) -> AsyncIterator[bytearray]:
        data, size, is_overflow = bytearray(), 0, False
        try:
            async for piece in _arriving(request):
                data += piece
                size, self.used = len(data), self.used + len(piece)
                if size > SMALL_BYTES and self.used > _BUFFERED_BYTES and not is_overflow:
                    is_overflow = await self._take_overflow()
            yield data
        finally:
            data.clear()
            self.used -= size
            if is_overflow:
                self._overflow.release()

    async def _take_overflow(self) -> bool:
        """Returns False if, meanwhile, the buffers have come to have room."""
        for _ in range(_BUFFER_WAIT_SECONDS):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(1):
                    return await self._overflow.acquire()
            if self.used <= _BUFFERED_BYTES:
                return False
        raise HTTPException(429, "too many large requests are being read", {"Retry-After": "5"})


async def _arriving(request: Request) -> AsyncIterator[bytes]:
    """Stops at the size limit, whatever length the client declared."""
    if (encoding := request.headers.get("content-encoding", "identity")) != "identity":
        raise HTTPException(415, f"Content-Encoding is {encoding!r}; send the body uncompressed")
    too_large = str(over_limit("body_bytes", "the body's size"))
    if int(request.headers.get("content-length", 0)) > LIMITS.body_bytes:
        raise HTTPException(413, too_large)
    # Waiting uses up our patience and each byte restores some, so a trickle cannot last for ever.
    size, pieces, patience = 0, request.stream(), float(LIMITS.body_pause_seconds)
    while True:
        deadline = time.monotonic() + patience
        try:
            async with asyncio.timeout(patience):
                piece = await anext(pieces)
        except TimeoutError as error:
            raise _too_slow(is_silent=patience == LIMITS.body_pause_seconds) from error
        if not piece:
            return
        if (size := size + len(piece)) > LIMITS.body_bytes:
            raise HTTPException(413, too_large)
        earned = len(piece) / LIMITS.body_bytes_per_second
        patience = min(deadline - time.monotonic() + earned, LIMITS.body_pause_seconds)
        yield piece


def _too_slow(*, is_silent: bool) -> HTTPException:
    least = LIMITS.body_bytes_per_second
    trickle = f"the body's speed is under the limit of {least} (body_bytes_per_second)"
    silence = str(over_limit("body_pause_seconds", "the wait for the rest of the body"))
    return HTTPException(408, silence if is_silent else trickle, {"Connection": "close"})


def parse_body(request: Request, data: bytearray) -> Json:
    """Returns a JSON object whose numbers are finite and whose strings have no lone surrogate.

    It empties `data`, so that a large body is not in memory twice.
    """
    if logger.isEnabledFor(logging.DEBUG):
        logger.debug("%s %r", request.state.stats.id, bytes(data))
    return parse_json(data, request.headers.get("content-type", ""))


def parse_json(data: bytearray, content_type: str = "") -> Json:
    # Count the values before building them, since a body of empty lists could take gigabytes.
    marks = sum(piece.count(mark) for piece in _pieces(data) for mark in b",[{")
    check_limit("json_values", marks, "the number of commas and brackets in the body")
    texts, fault = _decoded(data, _encoding(content_type, data))
    data.clear()
    texts.reverse()
    try:
        value = read_pieces(texts.pop() for _ in range(len(texts)))
    except RecursionError as error:
        raise over_limit("json_depth", "the nesting in the body") from error
    except ValueError as error:
        raise _refusal((), fault or f"is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise _refusal((), "must be a JSON object")
    fields: Json = _checked(value, (), fault)
    return fields


def _pieces(data: bytearray) -> Iterator[bytearray]:
    return yielding(data[start : start + PIECE] for start in range(0, len(data), PIECE))


def _encoding(content_type: str, data: bytearray) -> str:
    """A byte-order mark overrides the declared charset, as it does in browsers."""
    header, encoding = email.message.Message(), json.detect_encoding(data)
    header["content-type"] = content_type
    with contextlib.suppress(LookupError, ValueError):
        declared = codecs.lookup(header.get_content_charset("utf-8")).name
        if encoding == "utf-8" and declared in _LEGACY_CHARSETS:
            return declared
    return encoding


def _decoded(data: bytearray, encoding: str) -> tuple[list[str], str | None]:
    """The text in pieces, and its first fault. It is parsed even so, to name the faulty field."""
    decoder, texts, fault, end = codecs.getincrementaldecoder(encoding)(), [], None, 0
    for piece in _pieces(data):
        end, state = end + len(piece), decoder.getstate()
        try:
            texts.append(decoder.decode(piece, final=end == len(data)))
        except UnicodeDecodeError as error:
            place = end - len(error.object) + error.start
            fault = f"is not valid {error.encoding.upper()}, at byte {place}"
            decoder.errors = "replace"
            decoder.setstate(state)
            texts.append(decoder.decode(piece, final=end == len(data)))
    return texts, fault


def _checked(value: Any, at: Location, decoding_fault: str | None) -> Any:
    """Changes arrays and objects in place."""
    yield_point()
    if isinstance(value, str):
        if decoding_fault and "\ufffd" in value:
            raise _refusal(at, decoding_fault)
        return value if value.isascii() else "".join(map(without_surrogates, slices(value)))
    if isinstance(value, float) and not math.isfinite(value):
        raise _refusal(at, "is not a finite number")
    if not isinstance(value, dict | list):
        return value
    if len(at) >= LIMITS.json_depth:
        raise over_limit("json_depth", f"the nesting in {at[0]}", str(at[0]))
    if isinstance(value, dict) and not all(key.isascii() for key in value):
        value = {_checked(key, at, decoding_fault): item for key, item in value.items()}
    for key in value if isinstance(value, dict) else range(len(value)):
        value[key] = _checked(value[key], (*at, key), decoding_fault)
    return value


def _refusal(at: Location, fault: str) -> RequestError:
    path = field_path("", at)
    return RequestError(f"{path or 'the body'} {fault}", param=path or None)
