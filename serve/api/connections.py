"""Limits the number of connections, and the time that one may take to send a request's headers."""

import asyncio
import resource
from typing import Any

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

from callwright.serve.api.common.errors import ErrorInfo
from callwright.serve.api.common.wire import dump
from callwright.serve.limits import EXCEEDED, LIMITS, over_limit

# Connections are accepted a little past the limit, to be told of it or to ask for /health.
SPARE_CONNECTIONS = 64
_OTHER_FILES = 4096  # the listen backlog, which is accepted in bursts, and the process's own files


def limited_protocol(limit: int) -> type[asyncio.Protocol]:
    """uvicorn's own limit answers in plain text, and keeps every connection that sends nothing."""
    idle: dict[H11Protocol, None] = {}  # those with no request open, the longest idle first

    class LimitedProtocol(H11Protocol):
        _deadline: asyncio.TimerHandle | None = None

        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            idle[self] = None
            self._await_headers()
            if len(self.connections) > limit + SPARE_CONNECTIONS:
                del idle[oldest := next(iter(idle))]
                self.connections.discard(oldest)
                oldest.transport.close()

        def data_received(self, data: bytes) -> None:
            if self in idle:
                self._await_headers()
            super().data_received(data)

        def handle_events(self) -> None:
            super().handle_events()
            if self.cycle and not self.cycle.response_complete:
                self._stop_waiting()

        def on_response_complete(self) -> None:
            idle[self] = None
            super().on_response_complete()

        def connection_lost(self, exc: Exception | None) -> None:
            self._stop_waiting()
            super().connection_lost(exc)

        def _await_headers(self) -> None:
            """This also limits the time spent discarding the body of a refused request."""
            if self._deadline is None:
                self._deadline = self.loop.call_later(LIMITS.header_seconds, self._time_out)

        def _stop_waiting(self) -> None:
            idle.pop(self, None)
            if self._deadline:
                self._deadline.cancel()
                self._deadline = None

        def _time_out(self) -> None:
            is_half_sent = self.conn.their_state is h11.IDLE and self.conn.trailing_data[0]
            if is_half_sent and not self.transport.is_closing():
                self.transport.write(_timeout_reply())
            self.transport.close()

    return LimitedProtocol


def _timeout_reply() -> bytes:
    """The route is not known yet. Anthropic's shape has every field of OpenAI's."""
    message = str(over_limit("header_seconds", "the wait for the request's headers"))
    body = dump(ErrorInfo(408, message, code=EXCEEDED).for_anthropic())
    headers = f"content-type: application/json\r\ncontent-length: {len(body)}\r\nconnection: close"
    return f"HTTP/1.1 408 Request Timeout\r\n{headers}\r\n\r\n{body}".encode()


def allow_open_files(connections: int) -> None:
    """The usual soft limit of 1,024 files would be reached before the limit on connections."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = connections + _OTHER_FILES
    if 0 <= soft < wanted:  # a negative limit means none
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (min(wanted, hard) if hard >= 0 else wanted, hard)
        )
