"""Sends a reply, whole or as server-sent events, and cancels it if the client goes away."""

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

from callwright.serve.api.common.body import Body, read_body, read_json_object
from callwright.serve.api.common.wire import AsciiJsonResponse, Failure, Json, dump
from callwright.serve.api.service import Service, service_of
from callwright.serve.errors import GenerationError, RequestError

Endpoint = Callable[[Request], Awaitable[Response]]
_T = TypeVar("_T")
_FRAMES_AHEAD = 64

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
        service, body = service_of(request), await _body(request)
        _take_place(request, service)
        reply = await run_in_threadpool(lambda: make_reply(service, read_json_object(body)))
        if reply.is_streamed:
            return _EventStream(reply, service)
        whole = await _unless_abandoned(request.receive, reply.whole())
        return await run_in_threadpool(AsciiJsonResponse, whole)

    return endpoint


def computing(answer: Callable[[Service, Json], Json]) -> Endpoint:
    """For a route that generates nothing, but may take too long for the event loop."""

    async def endpoint(request: Request) -> Response:
        service, body = service_of(request), await _body(request)
        return await run_in_threadpool(
            lambda: AsciiJsonResponse(answer(service, read_json_object(body)))
        )

    return endpoint


async def _body(request: Request) -> Body:
    body = await read_body(request)
    logger.debug("%s %r", request.state.record.id, body.data)
    return body


def _take_place(request: Request, service: Service) -> None:
    """Before any work is spent on the request, and while its status can still be chosen."""
    state = request.app.state
    room = service.engine.limits.max_batch + state.options.max_queue
    if sum(record.places for record in state.open) >= room:
        message = f"the queue is full: --max-queue is {state.options.max_queue}"
        raise HTTPException(429, message, {"Retry-After": "1"})
    service.record.places = 1


async def _unless_abandoned(receive: Receive, awaited: Awaitable[_T]) -> _T:
    work = asyncio.ensure_future(awaited)
    disconnect = asyncio.ensure_future(receive())  # the body has been read
    try:
        await asyncio.wait([work, disconnect], return_when=asyncio.FIRST_COMPLETED)
        if not work.done():
            raise ClientDisconnect
        return work.result()
    finally:
        work.cancel()
        disconnect.cancel()


class _EventStream(Response):
    """A task of its own fills the queue, so that waiting for an event can time out harmlessly.

    The engine never waits for the reader. What piles up is its outputs, as for a whole reply.
    """

    media_type = "text/event-stream"

    def __init__(self, reply: Reply, service: Service) -> None:
        self._reply, self._service = reply, service
        self._frames: asyncio.Queue[str | None] = asyncio.Queue(_FRAMES_AHEAD)
        self.init_headers({"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        producer = asyncio.ensure_future(self._produce())
        try:
            await _unless_abandoned(receive, self._send_frames(send))
        except (ClientDisconnect, OSError):  # which a timeout is too
            self._service.record.status = Failure.of(ClientDisconnect()).status
        finally:
            producer.cancel()

    async def _produce(self) -> None:
        reply, record = self._reply, self._service.record
        try:
            async with contextlib.aclosing(reply.events()) as events:
                async for event in events:
                    await self._frames.put(reply.frame(event))
        except Exception as error:
            if not isinstance(error, GenerationError | RequestError):
                logger.exception("%s failed", record.id)
            failure = Failure.of(error)
            record.status = failure.status
            await self._frames.put(reply.frame(reply.failed(failure)))
        await self._frames.put(None)

    async def _send_frames(self, send: Send) -> None:
        has_more = True
        while has_more:
            frames = await self._next_frames()
            has_more = frames[-1] is not None
            body = "".join(self._reply.trailer if one is None else one for one in frames).encode()
            async with asyncio.timeout(self._service.reader_seconds):
                await send({"type": "http.response.body", "body": body, "more_body": has_more})

    async def _next_frames(self) -> list[str | None]:
        frames = []
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._service.keep_alive_seconds):
                frames.append(await self._frames.get())
        frames += [self._frames.get_nowait() for _ in range(self._frames.qsize())]
        return frames or [self._reply.frame(self._reply.keep_alive())]
