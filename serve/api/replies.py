"""Sends a reply, whole or as server-sent events, and cancels it if the client goes away."""

import abc
import asyncio
import contextlib
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable

from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from callwright.serve.api.service import Service, service_of
from callwright.serve.api.wire import AsciiJsonResponse, Failure, Json, dump, read_json_object

Endpoint = Callable[[Request], Awaitable[Response]]

logger = logging.getLogger(__name__)


class Reply(abc.ABC):
    """One request in one protocol. Making it checks the request; nothing runs until it is read."""

    is_streamed: bool
    trailer = ""

    @abc.abstractmethod
    def events(self) -> AsyncGenerator[Json]: ...

    @abc.abstractmethod
    async def whole(self) -> Json: ...

    @abc.abstractmethod
    def keep_alive(self) -> Json:
        """A real event that says nothing. Some clients do not count a comment as a sign of life."""

    @abc.abstractmethod
    def failed(self, failure: Failure) -> Json:
        """The event that ends a stream whose status has been sent already."""

    def frame(self, event: Json) -> str:
        return f"event: {event['type']}\ndata: {dump(event)}\n\n"


class OpenAiCompletion(Reply):
    """The two completion routes, whose events have no names."""

    trailer = "data: [DONE]\n\n"

    def failed(self, failure: Failure) -> Json:
        return failure.for_openai()

    def frame(self, event: Json) -> str:
        return f"data: {dump(event)}\n\n"


def generating(make_reply: Callable[[Service, Json], Reply]) -> Endpoint:
    async def endpoint(request: Request) -> Response:
        service, body = service_of(request), await request.body()
        reply = await run_in_threadpool(lambda: make_reply(service, read_json_object(body)))
        if reply.is_streamed:
            return _EventStream(reply, service.keep_alive_seconds)
        return await _unless_abandoned(request, reply.whole())

    return endpoint


def computing(answer: Callable[[Service, Json], Json]) -> Endpoint:
    """For a route that generates nothing, but may take too long for the event loop."""

    async def endpoint(request: Request) -> Response:
        service, body = service_of(request), await request.body()
        return AsciiJsonResponse(
            await run_in_threadpool(lambda: answer(service, read_json_object(body)))
        )

    return endpoint


async def _unless_abandoned(request: Request, reply: Awaitable[Json]) -> Response:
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


class _EventStream(StreamingResponse):
    """A task of its own fills the queue, so that waiting for an event can time out harmlessly."""

    def __init__(self, reply: Reply, keep_alive_seconds: float) -> None:
        self._reply, self._keep_alive_seconds = reply, keep_alive_seconds
        self._queue: asyncio.Queue[Json | None] = asyncio.Queue()
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        super().__init__(self._frames(), headers=headers, media_type="text/event-stream")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        producer = asyncio.ensure_future(self._produce())
        try:
            await super().__call__(scope, receive, send)
        finally:
            producer.cancel()

    async def _produce(self) -> None:
        try:
            async with contextlib.aclosing(self._reply.events()) as events:
                async for event in events:
                    self._queue.put_nowait(event)
        except Exception as error:
            logger.exception("A stream failed")
            self._queue.put_nowait(self._reply.failed(Failure.of(error)))
        self._queue.put_nowait(None)

    async def _frames(self) -> AsyncGenerator[str]:
        while (event := await self._next_event()) is not None:
            yield self._reply.frame(event)
        yield self._reply.trailer

    async def _next_event(self) -> Json | None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._keep_alive_seconds):
                return await self._queue.get()
        return self._reply.keep_alive() if self._queue.empty() else self._queue.get_nowait()
