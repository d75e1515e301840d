"""JSON bodies, errors and server-sent events, in the form that OpenAI's clients expect."""

import asyncio
import contextlib
import json
import logging
from collections.abc import AsyncGenerator, Awaitable
from typing import Any, TypeVar

import pydantic
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from callwright.serve.errors import GenerationError, RequestError
from callwright.toolcalls.json_text import read_strict_json

Json = dict[str, Any]
_Body = TypeVar("_Body", bound=pydantic.BaseModel)

logger = logging.getLogger(__name__)


class AsciiJsonResponse(JSONResponse):
    def render(self, content: Any) -> bytes:
        return _dump(content).encode()


async def read_body(request: Request, model: type[_Body]) -> _Body:
    try:
        fields = read_strict_json((await request.body()).decode("utf-8-sig"))
    except ValueError as error:
        raise RequestError(f"the body is not valid JSON: {error}") from error
    if not isinstance(fields, dict):
        raise RequestError("the body must be a JSON object")
    try:
        return model.model_validate({k: v for k, v in fields.items() if v is not None})
    except pydantic.ValidationError as error:
        faults = [(_path(fault["loc"]), fault["msg"]) for fault in error.errors()[:5]]
        message = "; ".join(
            f"{path}: {text.removeprefix('Value error, ')}" for path, text in faults
        )
        raise RequestError(message, param=faults[0][0]) from error


async def unless_abandoned(request: Request, reply: Awaitable[Json]) -> Response:
    """Send a whole reply, or cancel the work on it when the client goes away."""
    work = asyncio.ensure_future(reply)
    disconnect = asyncio.ensure_future(request.receive())  # the body has been read
    try:
        await asyncio.wait([work, disconnect], return_when=asyncio.FIRST_COMPLETED)
        if not work.done():
            raise ClientDisconnect
        return AsciiJsonResponse(work.result())
    finally:
        work.cancel()
        disconnect.cancel()


class EventStream(StreamingResponse):
    def __init__(self, chunks: AsyncGenerator[Json]) -> None:
        self._chunks = chunks
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        super().__init__(self._events(), headers=headers, media_type="text/event-stream")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Closed here, not by the garbage collector, so that a lost client frees its pages at once.
        async with contextlib.aclosing(self._chunks):
            await super().__call__(scope, receive, send)

    async def _events(self) -> AsyncGenerator[str]:
        try:
            async for chunk in self._chunks:
                yield f"data: {_dump(chunk)}\n\n"
        except Exception as error:  # the status has been sent, so the error goes in the stream
            logger.exception("A stream failed")
            yield f"data: {_dump(_describe(error)[1])}\n\n"
        yield "data: [DONE]\n\n"


async def error_response(_request: Request, error: Exception) -> Response:
    status, body = _describe(error)
    return AsciiJsonResponse(body, status, getattr(error, "headers", None))


def _describe(error: Exception) -> tuple[int, Json]:
    status, message, param, code = 500, "internal error; the server's log has the cause", None, None
    if isinstance(error, RequestError):
        status, message, param, code = 400, str(error), error.param, error.code
    elif isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    elif isinstance(error, ClientDisconnect):
        status, message = 499, "the client went away"
    elif isinstance(error, GenerationError):
        message = str(error)
    kind = "invalid_request_error" if status < 500 else "server_error"
    return status, {"error": {"message": message, "type": kind, "param": param, "code": code}}


def _path(location: tuple[int | str, ...]) -> str:
    return "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in location).lstrip(".")


def _dump(content: Any) -> str:
    # ASCII, because text can hold half of a surrogate pair, and some clients split lines at U+2028.
    return json.dumps(content, separators=(",", ":"), allow_nan=False)
