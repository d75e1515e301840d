"""Gives each request an id and a record, and ends it with one log line."""

import logging
import urllib.parse

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from callwright.serve.api.common.wire import error_response
from callwright.serve.telemetry.record import Record

ID_HEADERS = ("x-request-id", "request-id")  # where OpenAI's and Anthropic's SDKs look
_POLLED = ("/health", "/metrics")  # their usual answers would bury the rest of the log
_LONGEST_PATH = 100

logger = logging.getLogger(__name__)


class Recording:
    """`app.state.open` holds the records of the requests that have not ended."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        request = Request(scope)
        record = request.state.record = Record(request.app.state.metrics)

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                record.status = message["status"]
                MutableHeaders(scope=message).update(dict.fromkeys(ID_HEADERS, record.id))
            await send(message)

        request.app.state.open.add(record)
        try:
            await self._app(scope, receive, send_with_id)
        except Exception as error:
            logger.exception("%s failed", record.id)
            if record.status is None:
                await (await error_response(request, error))(scope, receive, send_with_id)
            record.status = 500
        finally:
            record.status = record.status or 500
            if scope["path"] not in _POLLED or record.status not in (200, 503):
                record.end(getattr(scope.get("route"), "path", "other"))
                record.log(request.method, urllib.parse.quote(scope["path"])[:_LONGEST_PATH])
            request.app.state.open.remove(record)
