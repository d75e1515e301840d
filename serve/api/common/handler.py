"""Serves a request: admits it, prepares it off the event loop, and sends its reply whole or as SSE.

A client that disconnects cancels whichever of these is going on.
"""

import abc
import asyncio
import contextlib
import logging
from collections import Counter
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from typing import TypeVar

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from callwright.serve.api.common.body import parse_body
from callwright.serve.api.common.errors import CLIENT_CLOSED, ErrorInfo
from callwright.serve.api.common.json_pieces import PIECE, is_small, slices, write_pieces
from callwright.serve.api.common.wire import Json, dump
from callwright.serve.api.service import Service, ready_service
from callwright.serve.errors import GenerationError, RequestError
from callwright.serve.offload import offload
from callwright.serve.telemetry.request_stats import RequestStats

_T = TypeVar("_T")
_MAX_QUEUED_EVENTS = 64

logger = logging.getLogger(__name__)


class GenerationHandler(abc.ABC):
    """Handles one request that generates tokens. Each protocol's route.py has a subclass."""

    header: Json  # the reply's fields that never change, among them its `id`
    is_streamed: bool
    choices = 1  # how many places it takes in the batch or the queue
    trailer = ""  # sent after a stream's last event

    @classmethod
    async def endpoint(cls, request: Request) -> Response:
        service, stats = ready_service(request), request.state.stats
        async with request.app.state.bodies.read(request) as data:
            # Refuse an overload before any work is done, and again once its size is known.
            _take_places(request, service, None)
            handler = await _prepared(request, data, lambda fields: cls(service, stats, fields))
        _take_places(request, service, handler.choices)
        stats.reply_id = handler.header["id"]
        if handler.is_streamed:
            return _EventStream(handler, service, stats)
        reply = await _unless_disconnected(request.receive, handler.full_reply())
        return await json_reply(request, service, reply)

    @abc.abstractmethod
    def __init__(self, service: Service, stats: RequestStats, fields: Json) -> None:
        """Validates the request and builds its prompt, on a worker thread. Generates nothing."""

    @abc.abstractmethod
    def stream(self) -> AsyncGenerator[Json]: ...

    @abc.abstractmethod
    async def full_reply(self) -> Json: ...

    @abc.abstractmethod
    def keep_alive(self) -> Json:
        """An event that adds nothing. Some clients time out if they get only SSE comments."""

    @abc.abstractmethod
    def error_event(self, error: ErrorInfo) -> Json: ...

    def to_sse(self, event: Json) -> str:
        return f"event: {event['type']}\ndata: {dump(event)}\n\n"


async def json_endpoint(answer: Callable[[Service, Json], Json], request: Request) -> Response:
    """Serves a route that generates nothing, but may be too slow for the event loop."""
    service = ready_service(request)
    async with request.app.state.bodies.read(request) as data:
        # One job does it all, so that the reply's values count toward the memory of its body.
        pieces = await _prepared(request, data, lambda fields: _encoded(answer(service, fields)))
    return _WholeReply(pieces, service, request.state.stats)


async def json_reply(request: Request, service: Service, content: Json) -> Response:
    """A reply that may be too large to encode on the event loop."""
    if is_small(content):
        pieces = _encoded(content)
    else:
        pieces = await _unless_disconnected(request.receive, offload(lambda: _encoded(content)))
    return _WholeReply(pieces, service, request.state.stats)


def _take_places(request: Request, service: Service, choices: int | None) -> None:
    """Raises a 429 unless the choices fit. Until they are known, a request holds one place.

    A request with more choices than the batch and the queue hold can run only when it is alone.
    Even when they are full, a client may take an equal share of them.
    """
    state, stats = request.app.state, request.state.stats
    capacity = service.engine.limits.max_batch + state.options.max_queue
    taken = Counter({stats.client: 0})
    for other in state.open_requests:
        if places := other.unfinished_choices + (other.is_preparing and choices is None):
            taken[other.client] += places
    is_full = taken.total() and taken.total() + (choices or 1) > capacity
    if is_full and taken[stats.client] + (choices or 1) > capacity // len(taken):
        message = f"the queue is full: --max-queue is {state.options.max_queue}"
        raise HTTPException(429, message, {"Retry-After": "1"})
    stats.is_preparing, stats.unfinished_choices = choices is None, choices or 0


async def _prepared(request: Request, data: bytearray, prepare: Callable[[Json], _T]) -> _T:
    job = offload(lambda: prepare(parse_body(request, data)), len(data))
    return await _unless_disconnected(request.receive, job)


async def _unless_disconnected(receive: Receive, awaited: Awaitable[_T]) -> _T:
    async def disconnected() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    work, disconnect = asyncio.ensure_future(awaited), asyncio.ensure_future(disconnected())
    try:
        await asyncio.wait([work, disconnect], return_when=asyncio.FIRST_COMPLETED)
        if not work.done():
            raise ClientDisconnect
        return work.result()
    finally:
        work.cancel()
        disconnect.cancel()


def _encoded(content: Json) -> list[bytearray]:
    return _batched(write_pieces(content))


def _batched(texts: Iterable[str]) -> list[bytearray]:
    """Pieces of a size that is worth a write to the socket. There is always at least one."""
    pieces = [bytearray()]
    for text in texts:
        if len(pieces[-1]) >= PIECE:
            pieces.append(bytearray())
        pieces[-1] += text.encode()
    return pieces


class _PiecewiseResponse(Response):
    """Writes a piece at a time, so that neither a large reply nor a slow client holds others up."""

    def __init__(self, service: Service, stats: RequestStats, headers: dict[str, str]) -> None:
        self._service, self._stats = service, stats
        self.init_headers(headers)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        try:
            await _unless_disconnected(receive, self._send_body(send))
        except (ClientDisconnect, OSError):  # TimeoutError is an OSError
            self._stats.status = CLIENT_CLOSED

    async def _send_body(self, send: Send) -> None:
        raise NotImplementedError

    async def _send(self, send: Send, pieces: list[bytearray], *, has_more: bool) -> None:
        pieces.reverse()
        while pieces:
            body, is_last = bytes(pieces.pop()), not pieces and not has_more
            async with asyncio.timeout(self._service.reader_seconds):
                await send({"type": "http.response.body", "body": body, "more_body": not is_last})
            if pieces:
                await asyncio.sleep(0)  # `send` does not yield while the client keeps up


class _WholeReply(_PiecewiseResponse):
    media_type = "application/json"

    def __init__(self, pieces: list[bytearray], service: Service, stats: RequestStats) -> None:
        super().__init__(service, stats, {"Content-Length": str(sum(map(len, pieces)))})
        self._pieces = pieces

    async def _send_body(self, send: Send) -> None:
        await self._send(send, self._pieces, has_more=False)


class _EventStream(_PiecewiseResponse):
    """Server-sent events (SSE), with keep-alives. A slow client never holds up the engine.

    A separate task queues the events, so that a keep-alive's timeout does not cancel generation.
    """

    media_type = "text/event-stream"

    def __init__(self, handler: GenerationHandler, service: Service, stats: RequestStats) -> None:
        super().__init__(service, stats, {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})
        self._handler = handler
        self._queue = asyncio.Queue[list[bytearray] | None](_MAX_QUEUED_EVENTS)  # None ends it
        self._in_order = asyncio.Lock()  # events are numbered as they are encoded

    async def _send_body(self, send: Send) -> None:
        producer, has_more = asyncio.ensure_future(self._produce()), True
        try:
            while has_more:
                events = await self._next_events()
                has_more, trailer = events[-1] is not None, _batched([self._handler.trailer])
                pieces = [piece for event in events for piece in event or trailer]
                if sum(map(len, pieces)) < PIECE:
                    pieces = [bytearray().join(pieces)]
                await self._send(send, pieces, has_more=has_more)
        finally:
            producer.cancel()

    async def _next_events(self) -> list[list[bytearray] | None]:
        try:
            async with asyncio.timeout(self._service.keep_alive_seconds):
                events = [await self._queue.get()]
        except TimeoutError:
            async with self._in_order:
                is_quiet = self._queue.empty()
                events = [await self._encode(self._handler.keep_alive())] if is_quiet else []
        return events + [self._queue.get_nowait() for _ in range(self._queue.qsize())]

    async def _produce(self) -> None:
        try:
            async with contextlib.aclosing(self._handler.stream()) as events:
                async for event in events:
                    await self._put(event)
        except Exception as error:
            if not isinstance(error, GenerationError | RequestError):
                logger.exception("%s failed", self._stats.id)
            info = ErrorInfo.of(error)
            self._stats.status = info.status
            await self._put(self._handler.error_event(info))
        await self._queue.put(None)

    async def _put(self, event: Json) -> None:
        async with self._in_order:
            pieces = await self._encode(event)
        await self._queue.put(pieces)

    async def _encode(self, event: Json) -> list[bytearray]:
        def encode() -> list[bytearray]:
            return _batched(slices(self._handler.to_sse(event)))

        return encode() if is_small(event) else await offload(encode)
