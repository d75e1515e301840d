"""JSON bodies in and out, and errors in each protocol's shape."""

import json
import uuid
from typing import Any, NamedTuple, TypeVar

import pydantic
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response

from callwright.serve.errors import GenerationError, RequestError
from callwright.toolcalls.json_text import read_strict_json

Json = dict[str, Any]
_Model = TypeVar("_Model", bound=pydantic.BaseModel)

_ANTHROPIC_KINDS = {404: "not_found_error", 503: "overloaded_error"}


class Fields(pydantic.BaseModel):
    """A null is the same as no field."""

    @pydantic.model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, value: Any) -> Any:
        return without_nulls(value) if isinstance(value, dict) else value


class AsciiJsonResponse(JSONResponse):
    def render(self, content: Any) -> bytes:
        return dump(content).encode()


class Failure(NamedTuple):
    status: int
    message: str
    param: str | None = None
    code: str | None = None

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        if isinstance(error, RequestError):
            return cls(400, str(error), error.param, error.code)
        if isinstance(error, HTTPException):
            return cls(error.status_code, error.detail)
        if isinstance(error, ClientDisconnect):
            return cls(499, "the client went away")
        if isinstance(error, GenerationError):
            return cls(500, str(error))
        return cls(500, "internal error; the server's log has the cause")

    def for_openai(self) -> Json:
        return {
            "error": self._error("invalid_request_error" if self.status < 500 else "server_error")
        }

    def for_anthropic(self) -> Json:
        kind = "invalid_request_error" if self.status < 500 else "api_error"
        return {"type": "error", "error": self._error(_ANTHROPIC_KINDS.get(self.status, kind))}

    def _error(self, kind: str) -> Json:
        return {"message": self.message, "type": kind, "param": self.param, "code": self.code}


async def error_response(request: Request, error: Exception) -> Response:
    failure = Failure.of(error)
    is_anthropic = request.url.path.startswith("/v1/messages")
    body = failure.for_anthropic() if is_anthropic else failure.for_openai()
    return AsciiJsonResponse(body, failure.status, getattr(error, "headers", None))


def read_json_object(body: bytes) -> Json:
    try:
        fields = read_strict_json(body.decode("utf-8-sig"))
    except ValueError as error:
        raise RequestError(f"the body is not valid JSON: {error}") from error
    if not isinstance(fields, dict):
        raise RequestError("the body must be a JSON object")
    return fields


def validated(model: type[_Model], fields: Any, path: str = "") -> _Model:
    """`path` is where these fields are in the body."""
    try:
        return model.model_validate(fields)
    except pydantic.ValidationError as error:
        faults = [(_path(path, fault["loc"]), fault["msg"]) for fault in error.errors()[:5]]
        message = "; ".join(f"{at}: {text.removeprefix('Value error, ')}" for at, text in faults)
        raise RequestError(message, param=faults[0][0]) from error


def without_nulls(fields: Json) -> Json:
    return {key: value for key, value in fields.items() if value is not None}


def new_id(prefix: str) -> str:
    return f"{prefix}{uuid.uuid4().hex}"


def dump(content: Any) -> str:
    # ASCII, because text can hold half of a surrogate pair, and some clients split lines at U+2028.
    return json.dumps(content, separators=(",", ":"), allow_nan=False)


def _path(start: str, location: tuple[int | str, ...]) -> str:
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in location)
    return (start + "".join(steps)).lstrip(".")
