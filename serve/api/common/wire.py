"""Helpers for validating JSON from a client with pydantic, and for writing JSON back."""

import uuid
from collections.abc import Callable, Iterator
from typing import Annotated, Any, TypeVar

import pydantic
from starlette.responses import JSONResponse

from callwright.serve.api.common.json_pieces import write_pieces
from callwright.serve.errors import RequestError
from callwright.serve.limits import check_limit
from callwright.serve.offload import yield_point

Json = dict[str, Any]
Location = tuple[int | str, ...]  # the keys and indexes that lead to a value
_Model = TypeVar("_Model", bound=pydantic.BaseModel)
_Key = TypeVar("_Key")
_Item = TypeVar("_Item")


def _yielded(item: _Item) -> _Item:
    yield_point()
    return item


# pydantic holds the GIL unless it calls back into Python, so these do that after each item. They
# also stop at the first bad item, and do not list a million errors.
_Yielding = Annotated[_Item, pydantic.AfterValidator(_yielded)]
ListOf = Annotated[list[_Yielding[_Item]], pydantic.Field(fail_fast=True)]
DictOf = Annotated[dict[_Key, _Yielding[_Item]], pydantic.Field(fail_fast=True)]


class Fields(pydantic.BaseModel):
    """The base of every request model. It ignores unknown fields, and treats null as absent."""

    @pydantic.model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, value: Any) -> Any:
        return without_nulls(value) if isinstance(value, dict) else value


class ReportedFields(Fields):
    """A request model that keeps its unknown fields, so that the reply can name them."""

    model_config = pydantic.ConfigDict(extra="allow")

    def unread_fields(self) -> Iterator[tuple[str, Any]]:
        """The path and the value of each unknown field, those of nested models included."""
        yield from (self.model_extra or {}).items()
        for name, value in vars(self).items():
            if isinstance(value, ReportedFields):
                yield from ((f"{name}.{path}", one) for path, one in value.unread_fields())

    def overridden_fields(self) -> Iterator[tuple[str, str]]:
        """Each known field that has no effect because of another, with the reason."""
        yield from ()


class AsciiJsonResponse(JSONResponse):
    def render(self, content: Any) -> bytes:
        return dump(content).encode()


def validated(model: type[_Model], fields: Any, path: str = "") -> _Model:
    """`path` says where these fields are in the body, for the error message."""
    try:
        return model.model_validate(fields)
    except pydantic.ValidationError as error:
        found = error.errors(include_url=False)[:5]
        faults = [(field_path(path, fault["loc"]), fault["msg"]) for fault in found]
        message = "; ".join(f"{at}: {text.removeprefix('Value error, ')}" for at, text in faults)
        code = getattr(found[0].get("ctx", {}).get("error"), "code", None)
        raise RequestError(message, param=faults[0][0], code=code) from error


def limited(name: str) -> pydantic.BeforeValidator:
    """Checks the length of a string or list against a request limit, before reading any item."""

    def check(value: Any) -> Any:
        if isinstance(value, str | list):
            check_limit(name, len(value), "its length")
        return value

    return pydantic.BeforeValidator(check)


def or_text(as_item: Callable[[str], Any]) -> pydantic.BeforeValidator:
    """Accepts a string in place of a one-item list. A union type would clutter error paths."""
    return pydantic.BeforeValidator(lambda one: [as_item(one)] if isinstance(one, str) else one)


def without_nulls(fields: Json) -> Json:
    return {key: value for key, value in fields.items() if value is not None}


def new_id(prefix: str) -> str:
    return f"{prefix}{uuid.uuid4().hex}"


def dump(content: Any) -> str:
    return "".join(write_pieces(content))


def field_path(start: str, location: Location) -> str:
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in location)
    return (start + "".join(steps)).lstrip(".")
