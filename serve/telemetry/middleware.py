"""Gives each request an id and a RequestStats, and logs one line when it ends."""

import logging
import urllib.parse

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from callwright.serve.api.common.errors import error_response
from callwright.serve.telemetry.request_stats import RequestStats

ID_HEADERS = ("x-request-id", "request-id")  # where OpenAI's and Anthropic's SDKs look
_POLLED = ("/health", "/metrics")  # logging their routine answers would flood the log
_LONGEST_PATH = 100

logger = logging.getLogger(__name__)


class StatsMiddleware:
    """`app.state.open_requests` holds the stats of the requests that have not ended."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        request = Request(scope)
        stats = request.state.stats = RequestStats(request.app.state.metrics)

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                stats.status = message["status"]
                MutableHeaders(scope=message).update(dict.fromkeys(ID_HEADERS, stats.id))
            await send(message)

        request.app.state.open_requests.add(stats)
        try:
            await self._app(scope, receive, send_with_id)
        except Exception as error:
            logger.exception("%s failed", stats.id)
            if stats.status is None:
                await (await error_response(request, error))(scope, receive, send_with_id)
            stats.status = 500
        finally:
            stats.status = stats.status or 500
            if scope["path"] not in _POLLED or stats.status not in (200, 503):
                path = urllib.parse.quote(scope["path"])[:_LONGEST_PATH]
                stats.finish(request.method, path, getattr(scope.get("route"), "path", "other"))
            request.app.state.open_requests.remove(stats)
