"""Serves a request: admits it, sends its reply whole or as SSE, and cancels it on disconnect."""

import abc
import asyncio
import contextlib
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import TypeVar

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from callwright.serve.api.common.body import parse_body, read_body
from callwright.serve.api.common.errors import CLIENT_CLOSED, ErrorInfo
from callwright.serve.api.common.wire import AsciiJsonResponse, Json, dump
from callwright.serve.api.service import Service, ready_service
from callwright.serve.errors import GenerationError, RequestError
from callwright.serve.telemetry.request_stats import RequestStats

_T = TypeVar("_T")
_MAX_QUEUED_EVENTS = 64

logger = logging.getLogger(__name__)


class GenerationHandler(abc.ABC):
    """Handles one request that generates tokens. Each protocol's route.py has a subclass."""

    header: Json  # the reply's fields that never change, among them its `id`
    is_streamed: bool
    trailer = ""  # sent after a stream's last event

    @classmethod
    async def endpoint(cls, request: Request) -> Response:
        service, data = ready_service(request), await read_body(request)
        state, stats = request.app.state, request.state.stats
        # Refuse an overload now, before any work is done and before a stream has sent its 200.
        capacity = service.engine.limits.max_batch + state.options.max_queue
        if sum(other.unfinished_choices for other in state.open_requests) >= capacity:
            message = f"the queue is full: --max-queue is {state.options.max_queue}"
            raise HTTPException(429, message, {"Retry-After": "1"})
        stats.unfinished_choices = 1
        handler = await run_in_threadpool(lambda: cls(service, stats, parse_body(request, data)))
        stats.reply_id = handler.header["id"]
        if handler.is_streamed:
            return _EventStream(handler, service, stats)
        reply = await _unless_disconnected(request.receive, handler.full_reply())
        return await run_in_threadpool(AsciiJsonResponse, reply)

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
    service, data = ready_service(request), await read_body(request)
    reply = await run_in_threadpool(lambda: answer(service, parse_body(request, data)))
    return await run_in_threadpool(AsciiJsonResponse, reply)


async def _unless_disconnected(receive: Receive, awaited: Awaitable[_T]) -> _T:
    work = asyncio.ensure_future(awaited)
    disconnect = asyncio.ensure_future(receive())  # after the body, only a disconnect can arrive
    try:
        await asyncio.wait([work, disconnect], return_when=asyncio.FIRST_COMPLETED)
        if not work.done():
            raise ClientDisconnect
        return work.result()
    finally:
        work.cancel()
        disconnect.cancel()


class _EventStream(Response):
    """Server-sent events (SSE), with keep-alives. A slow client never holds up the engine.

    A separate task queues the events, so that a keep-alive's timeout does not cancel generation.
    """

    media_type = "text/event-stream"

    def __init__(self, handler: GenerationHandler, service: Service, stats: RequestStats) -> None:
        self._handler, self._service, self._stats = handler, service, stats
        self._queue: asyncio.Queue[str | None] = asyncio.Queue(_MAX_QUEUED_EVENTS)  # None ends it
        self.init_headers({"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        producer = asyncio.ensure_future(self._produce())
        try:
            await _unless_disconnected(receive, self._send_events(send))
        except (ClientDisconnect, OSError):  # TimeoutError is an OSError
            self._stats.status = CLIENT_CLOSED
        finally:
            producer.cancel()

    async def _produce(self) -> None:
        handler = self._handler
        try:
            async with contextlib.aclosing(handler.stream()) as events:
                async for event in events:
                    await self._queue.put(handler.to_sse(event))
        except Exception as error:
            if not isinstance(error, GenerationError | RequestError):
                logger.exception("%s failed", self._stats.id)
            info = ErrorInfo.of(error)
            self._stats.status = info.status
            await self._queue.put(handler.to_sse(handler.error_event(info)))
        await self._queue.put(None)

    async def _send_events(self, send: Send) -> None:
        handler, has_more = self._handler, True
        while has_more:
            events = []
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._service.keep_alive_seconds):
                    events.append(await self._queue.get())
            events += [self._queue.get_nowait() for _ in range(self._queue.qsize())]
            events = events or [handler.to_sse(handler.keep_alive())]
            has_more = events[-1] is not None
            body = "".join(handler.trailer if one is None else one for one in events).encode()
            async with asyncio.timeout(self._service.reader_seconds):
                await send({"type": "http.response.body", "body": body, "more_body": has_more})
