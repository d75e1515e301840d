"""From a request's bytes to JSON that the rest of the server can take as it stands."""

import asyncio
import codecs
import contextlib
import email.message
import json
import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from starlette.exceptions import HTTPException
from starlette.requests import Request

from callwright.serve.api.common.wire import Json, Place, field_path
from callwright.serve.errors import RequestError
from callwright.serve.limits import LIMITS, check_limit, over_limit
from callwright.serve.tokenizer import without_surrogates

_OTHER_CHARSETS = ("iso8859-1", "cp1252")  # the defaults of older Java and Windows clients
_UNDECODED = re.compile("[\udc80-\udcff]")
_MOST_DIGITS = 308  # any integer of these is a finite float too


class Body(NamedTuple):
    data: bytes
    content_type: str


async def read_body(request: Request) -> Body:
    """No more than the limit is ever held, whatever length the client declares."""
    if (encoding := request.headers.get("content-encoding", "identity")) != "identity":
        raise HTTPException(415, f"Content-Encoding is {encoding!r}; send the body uncompressed")
    too_large = HTTPException(413, str(over_limit("body_bytes", "the body's size")))
    if int(request.headers.get("content-length", 0)) > LIMITS.body_bytes:
        raise too_large
    data, pieces = bytearray(), request.stream()
    try:
        while piece := await asyncio.wait_for(anext(pieces), LIMITS.body_pause_seconds):
            data += piece
            if len(data) > LIMITS.body_bytes:
                raise too_large
    except TimeoutError as error:
        message = str(over_limit("body_pause_seconds", "the wait for the rest of the body"))
        raise HTTPException(408, message) from error
    return Body(bytes(data), request.headers.get("content-type", ""))


def read_json_object(body: Body) -> Json:
    """Its numbers are finite, and its text has no half of a surrogate pair."""
    # Counted before any is built: a small body of empty lists would take gigabytes.
    marks = sum(body.data.count(mark) for mark in b",[{")
    check_limit("json_values", marks, "the number of commas and brackets in the body")
    return _read(_decode(body), lambda text, _: without_surrogates(text))


def _decode(body: Body) -> str:
    encoding: str = json.detect_encoding(body.data)
    header = email.message.Message()
    header["content-type"] = body.content_type
    with contextlib.suppress(LookupError, ValueError):
        declared = codecs.lookup(header.get_content_charset("utf-8")).name
        encoding = declared if encoding == "utf-8" and declared in _OTHER_CHARSETS else encoding
    try:
        return body.data.decode(encoding)
    except UnicodeDecodeError as error:
        fault = f"is not valid {error.encoding.upper()}, at byte {error.start}"

    def refuse_undecoded(text: str, place: Place) -> str:
        if _UNDECODED.search(text):
            raise _refusal(place, fault)
        return text

    try:
        _read(body.data.decode("utf-8-sig", "surrogateescape"), refuse_undecoded)
    except RequestError as refusal:
        if refusal.param:
            raise
    raise _refusal((), fault)


def _read(text: str, read_text: Callable[[str, Place], str]) -> Json:
    def checked(value: Any, place: Place) -> Any:
        if isinstance(value, str):
            return read_text(value, place)
        if isinstance(value, float) and not math.isfinite(value):
            raise _refusal(place, "is not a finite number")
        if not isinstance(value, dict | list):
            return value
        if len(place) >= LIMITS.json_depth:
            raise over_limit("json_depth", f"the nesting in {place[0]}", str(place[0]))
        if isinstance(value, list):
            return [checked(item, (*place, index)) for index, item in enumerate(value)]
        return {read_text(key, place): checked(item, (*place, key)) for key, item in value.items()}

    try:
        # Other threads can run whenever the decoder calls back into Python, and only then.
        value = json.loads(text, parse_int=_integer, object_hook=lambda fields: fields)
    except RecursionError as error:
        raise over_limit("json_depth", "the nesting in the body") from error
    except ValueError as error:
        raise _refusal((), f"is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise _refusal((), "must be a JSON object")
    return dict(checked(value, ()))


def _integer(digits: str) -> float:
    return int(digits) if len(digits) <= _MOST_DIGITS else math.inf


def _refusal(place: Place, fault: str) -> RequestError:
    path = field_path("", place)
    return RequestError(f"{path or 'the body'} {fault}", param=path or None)
