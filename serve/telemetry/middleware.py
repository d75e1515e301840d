"""Gives each request an id and a RequestStats, and logs one line when it ends."""

import asyncio
import logging
import re
import urllib.parse

from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from callwright.serve.api.common.errors import CLOSING, error_response
from callwright.serve.engine.async_engine import ShutdownError
from callwright.serve.telemetry.request_stats import RequestStats

ID_HEADERS = ("x-request-id", "request-id")  # where OpenAI's and Anthropic's SDKs look
_POLLED = ("/health", "/metrics")  # logging their routine answers would flood the log
_LONGEST_PATH = 100

logger = logging.getLogger(__name__)


class StatsMiddleware:
    """`app.state.open_requests` maps the stats of each request that has not ended to its task."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        request = Request(scope)
        stats = request.state.stats = RequestStats(request.app.state.metrics, _callers_id(request))

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                stats.status = message["status"]
                MutableHeaders(scope=message).update(dict.fromkeys(ID_HEADERS, stats.id))
            await send(message)

        async def fail(error: Exception) -> None:
            if stats.status is None:
                await (await error_response(request, error))(scope, receive, send_with_id)

        state, limit = request.app.state, request.app.state.options.connection_limit
        state.open_requests[stats] = asyncio.current_task()
        try:
            if len(state.open_requests) > limit and scope["path"] not in _POLLED:
                message = f"there are too many connections: --max-connections is {limit}"
                await fail(HTTPException(503, message, CLOSING))
            else:
                await self._app(scope, receive, send_with_id)
        except asyncio.CancelledError:  # only a shutdown cancels it; uvicorn would send a bare 500
            await fail(ShutdownError(state.shutdown_reason))
            stats.status = 503
        except Exception as error:
            logger.exception("%s failed", stats.id)
            await fail(error)
            stats.status = 500
        finally:
            stats.status = stats.status or 500
            if scope["path"] not in _POLLED or stats.status not in (200, 503):
                path = urllib.parse.quote(scope["path"])[:_LONGEST_PATH]
                route, tracer = getattr(scope.get("route"), "path", "other"), state.tracer
                trace = (
                    tracer.record(stats, request.method, route, request.headers) if tracer else ""
                )
                stats.finish(request.method, path, route, trace)
            del state.open_requests[stats]


def _callers_id(request: Request) -> str | None:
    """It is repeated in headers and in the log, so it must be one word of a modest length."""
    given = (request.headers.get(name, "") for name in ID_HEADERS)
    return next((one for one in given if re.fullmatch(r"[!-~]{1,200}", one)), None)
