"""Reads a request's body and parses it as JSON, within the request limits."""

import asyncio
import codecs
import contextlib
import email.message
import json
import logging
import math
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request

from callwright.serve.api.common.wire import Json, Location, field_path
from callwright.serve.errors import RequestError
from callwright.serve.limits import LIMITS, check_limit, over_limit
from callwright.serve.tokenizer import without_surrogates

_LEGACY_CHARSETS = ("iso8859-1", "cp1252")  # older Java and Windows clients declare these
_MAX_DIGITS = 308  # any integer of this length is also a finite float

logger = logging.getLogger(__name__)


async def read_body(request: Request) -> bytes:
    """Stops at the size limit, whatever length the client declared."""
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
    body = bytes(data)
    logger.debug("%s %r", request.state.stats.id, body)
    return body


def parse_body(request: Request, data: bytes) -> Json:
    """Returns a JSON object whose numbers are finite and whose strings have no lone surrogate."""
    # Count the values before building them, since a body of empty lists could take gigabytes.
    marks = sum(data.count(mark) for mark in b",[{")
    check_limit("json_values", marks, "the number of commas and brackets in the body")
    encoding, fault = _encoding(request.headers.get("content-type", ""), data), None
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        # Parse the body all the same, to name the field that holds the bad byte.
        text = data.decode(encoding, "replace")
        fault = f"is not valid {error.encoding.upper()}, at byte {error.start}"
    try:
        value = json.loads(
            text,
            parse_int=lambda digits: int(digits) if len(digits) <= _MAX_DIGITS else math.inf,
            object_hook=lambda fields: fields,  # a Python callback lets other threads take the GIL
        )
    except RecursionError as error:
        raise over_limit("json_depth", "the nesting in the body") from error
    except ValueError as error:
        raise _refusal((), fault or f"is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise _refusal((), "must be a JSON object")
    return dict(_checked(value, (), fault))


def _encoding(content_type: str, data: bytes) -> str:
    """A byte-order mark overrides the declared charset, as it does in browsers."""
    header, encoding = email.message.Message(), json.detect_encoding(data)
    header["content-type"] = content_type
    with contextlib.suppress(LookupError, ValueError):
        declared = codecs.lookup(header.get_content_charset("utf-8")).name
        if encoding == "utf-8" and declared in _LEGACY_CHARSETS:
            return declared
    return encoding


def _checked(value: Any, at: Location, decoding_fault: str | None) -> Any:
    if isinstance(value, str):
        if decoding_fault and "\ufffd" in value:
            raise _refusal(at, decoding_fault)
        return without_surrogates(value)
    if isinstance(value, float) and not math.isfinite(value):
        raise _refusal(at, "is not a finite number")
    if not isinstance(value, dict | list):
        return value
    if len(at) >= LIMITS.json_depth:
        raise over_limit("json_depth", f"the nesting in {at[0]}", str(at[0]))
    if isinstance(value, list):
        return [_checked(item, (*at, index), decoding_fault) for index, item in enumerate(value)]
    return {
        _checked(key, at, decoding_fault): _checked(item, (*at, key), decoding_fault)
        for key, item in value.items()
    }


def _refusal(at: Location, fault: str) -> RequestError:
    path = field_path("", at)
    return RequestError(f"{path or 'the body'} {fault}", param=path or None)
