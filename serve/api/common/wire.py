"""Checked fields in, JSON out, and errors in each protocol's shape."""

import json
import uuid
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, TypeVar

import pydantic
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response

from callwright.serve.errors import GenerationError, RequestError
from callwright.serve.limits import LIMIT_EXCEEDED, check_limit

Json = dict[str, Any]
Place = tuple[int | str, ...]
_Model = TypeVar("_Model", bound=pydantic.BaseModel)
_Key = TypeVar("_Key")
_Item = TypeVar("_Item")
# These are refused at their first fault. Listing a million faults would hold up every thread.
Many = Annotated[list[_Item], pydantic.Field(fail_fast=True)]
Table = Annotated[dict[_Key, _Item], pydantic.Field(fail_fast=True)]

_CODES = {
    401: "invalid_api_key",
    408: LIMIT_EXCEEDED,
    413: LIMIT_EXCEEDED,
    429: "rate_limit_exceeded",
}
_ANTHROPIC_KINDS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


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
            return cls(error.status_code, error.detail, code=_CODES.get(error.status_code))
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
    is_anthropic = request.scope["path"].startswith("/v1/messages")
    body = failure.for_anthropic() if is_anthropic else failure.for_openai()
    return AsciiJsonResponse(body, failure.status, getattr(error, "headers", None))


def validated(model: type[_Model], fields: Any, path: str = "") -> _Model:
    """`path` is where these fields are in the body."""
    try:
        return model.model_validate(fields)
    except pydantic.ValidationError as error:
        found = error.errors(include_url=False)[:5]
        faults = [(field_path(path, fault["loc"]), fault["msg"]) for fault in found]
        message = "; ".join(f"{at}: {text.removeprefix('Value error, ')}" for at, text in faults)
        code = getattr(found[0].get("ctx", {}).get("error"), "code", None)
        raise RequestError(message, param=faults[0][0], code=code) from error


def limited(name: str) -> pydantic.BeforeValidator:
    """Holds a text's or a list's length to one of the limits, before any item is read."""

    def check(value: Any) -> Any:
        if isinstance(value, str | list):
            check_limit(name, len(value), "its length")
        return value

    return pydantic.BeforeValidator(check)


def or_text(as_item: Callable[[str], Any]) -> pydantic.BeforeValidator:
    """Lets text stand for a list of one item. A union would put its branches in errors' paths."""
    return pydantic.BeforeValidator(lambda one: [as_item(one)] if isinstance(one, str) else one)


def without_nulls(fields: Json) -> Json:
    return {key: value for key, value in fields.items() if value is not None}


def new_id(prefix: str) -> str:
    return f"{prefix}{uuid.uuid4().hex}"


def dump(content: Any) -> str:
    # ASCII, because text can hold half of a surrogate pair, and some clients split lines at U+2028.
    return json.dumps(content, separators=(",", ":"), allow_nan=False)


def field_path(start: str, place: Place) -> str:
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in place)
    return (start + "".join(steps)).lstrip(".")
