"""Turns an exception into an HTTP status and an error body, in OpenAI's or Anthropic's shape."""

from typing import NamedTuple

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from callwright.serve.api.common.wire import AsciiJsonResponse, Json
from callwright.serve.engine.async_engine import ShutdownError
from callwright.serve.errors import GenerationError, RequestError, StoreDownError
from callwright.serve.limits import EXCEEDED

CLIENT_CLOSED = 499  # nginx's status for a client that disconnected
CLOSING = {"Retry-After": "1", "Connection": "close"}  # the retry may reach another server
_CODES = {401: "invalid_api_key", 408: EXCEEDED, 413: EXCEEDED, 429: "rate_limit_exceeded"}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


class ErrorInfo(NamedTuple):
    status: int
    message: str
    param: str | None = None
    code: str | None = None

    @classmethod
    def of(cls, error: Exception) -> "ErrorInfo":
        if isinstance(error, RequestError):
            return cls(400, str(error), error.param, error.code)
        if isinstance(error, HTTPException):
            return cls(error.status_code, error.detail, code=_CODES.get(error.status_code))
        if isinstance(error, ClientDisconnect):
            return cls(CLIENT_CLOSED, "the client went away")
        if isinstance(error, StoreDownError):
            advice = "Try again, or send the whole conversation with store set to false"
            return cls(503, f"{error}. {advice}", code="store_unavailable")
        if isinstance(error, GenerationError):
            return cls(503 if isinstance(error, ShutdownError) else 500, str(error))
        return cls(500, "internal error; the server's log has the cause")

    def for_openai(self) -> Json:
        return self._body("invalid_request_error" if self.status < 500 else "server_error")

    def for_anthropic(self) -> Json:
        kind = "invalid_request_error" if self.status < 500 else "api_error"
        return {"type": "error", **self._body(_ANTHROPIC_TYPES.get(self.status, kind))}

    def body_for(self, path: str) -> Json:
        return self.for_anthropic() if path.startswith("/v1/messages") else self.for_openai()

    def _body(self, kind: str) -> Json:
        error = {"message": self.message, "type": kind, "param": self.param, "code": self.code}
        return {"error": error}


async def error_response(request: Request, error: Exception) -> Response:
    info = ErrorInfo.of(error)
    headers = CLOSING if isinstance(error, ShutdownError) else getattr(error, "headers", None)
    return AsciiJsonResponse(info.body_for(request.scope["path"]), info.status, headers)
