"""A tool's JSON Schema: it validates values, and converts XML parameters from text to types."""

import contextlib
import decimal
import functools
import itertools
import json
import math
import re
from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import unquote

from callwright.toolcalls.json_text import read_json
from callwright.toolcalls.schema.deadline import time_limit
from callwright.toolcalls.schema.patterns import matches
from callwright.toolcalls.schema.validation import validator_for

_TYPE_OF = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
ALL_TYPES = frozenset(_TYPE_OF.values())
_WORDS = {"true": True, "false": False, "null": None, "none": None}
_ALIASES = {
    "int": "integer",
    "float": "number",
    "bool": "boolean",
    "list": "array",
    "dict": "object",
}
_NUMBER = re.compile(r"[+-]?(?:\d++\.?\d*+|\.\d++)(?:[eE][+-]?\d{1,4})?", re.ASCII)
_Types = frozenset[str] | None  # None allows any
_SeenTypes = dict[tuple[int, int], _Types]  # by part and depth, since references can fan out
_MOST_ERRORS = 10
_LIMIT_SECONDS = 1.0
_STRING_KEYWORDS = {"minLength", "maxLength", "pattern", "format"}


class Schema:
    """A tool's `parameters`. Any JSON is accepted here; what makes no sense is ignored."""

    def __init__(self, root: Any) -> None:
        self.root = root
        self.is_too_slow = False
        self._parts = list(self._in_place(root))
        self.properties = {name for part in self._parts for name in _mapping(part, "properties")}

    def typed(self, name: str, text: str) -> Any:
        """The value that the text stands for. Unless the schema allows another type, a string."""
        schema, types = {"anyOf": self._schemas_of(name)}, self.types_of(name)
        parts = self._in_place(schema)
        if types == {"string"} or any(text in _choices(part) for part in parts):
            return text
        try:
            value = _read_value(text.strip(), prefer_integer="number" not in types)
        except (ValueError, ArithmeticError):
            return text
        if _TYPE_OF[type(value)] not in types:
            return text
        if "string" in types and not _is_spelling_of(value, text):
            return text
        return value

    def types_of(self, name: str) -> frozenset[str]:
        """With no `type`, any; but a string if it has a string's keywords, or is not declared."""
        schemas, seen = self._schemas_of(name), _SeenTypes()
        typed = [types for one in schemas if (types := self._types(one, (), seen)) is not None]
        is_text = (part.keys() & _STRING_KEYWORDS for part in self._in_place({"anyOf": schemas}))
        if schemas and not typed and not any(is_text):
            return ALL_TYPES
        return frozenset[str]().union(*typed) or frozenset({"string"})

    def readings(self, name: str, text: str) -> list[Any]:
        """Every value that the text could stand for, the likeliest first."""
        readings = [self.typed(name, text), text]
        with contextlib.suppress(ValueError, ArithmeticError):
            readings.append(_read_value(text.strip(), prefer_integer=False))
        return readings

    def fits(self, value: Any, schemas: Iterable[Any]) -> bool:
        """Whether the value fits all these parts of the schema."""
        return not any(self.errors(value, one) for one in schemas if one is not None)

    def errors(self, value: Any, part: Any) -> list[str]:
        try:
            with self.time_limited():
                errors = self._validator.evolve(schema=part).iter_errors(value)
                first = itertools.islice(errors, _MOST_ERRORS)
                return [f"{error.json_path}: {error.message[:200]}" for error in first]
        except Exception:  # an invalid or slow schema says nothing about the value
            return []

    @contextlib.contextmanager
    def time_limited(self) -> Iterator[None]:
        """Raises TimeoutError if the block is slow. After one timeout, it always raises at once."""
        if self.is_too_slow:
            raise TimeoutError
        try:
            with time_limit(_LIMIT_SECONDS):
                yield
        except TimeoutError:
            self.is_too_slow = True
            raise

    @functools.cached_property
    def _validator(self) -> Any:
        return validator_for(self.root)

    def _schemas_of(self, name: str) -> list[Any]:
        named = [p["properties"][name] for p in self._parts if name in _mapping(p, "properties")]
        if schemas := named or self._patterned(name):
            return schemas
        additional = [part.get("additionalProperties") for part in self._parts]
        is_free_form = not any("properties" in part for part in self._parts)
        return [one for one in additional if one not in (None, False)] or [{}] * is_free_form

    def _patterned(self, name: str) -> list[Any]:
        pairs = (one for p in self._parts for one in _mapping(p, "patternProperties").items())
        with contextlib.suppress(TimeoutError), self.time_limited():
            return [schema for pattern, schema in pairs if matches(pattern, name)]
        return []

    def _types(self, schema: Any, path: tuple[int, ...], seen: _SeenTypes) -> _Types:
        if not isinstance(schema, dict) or id(schema) in path or len(path) > 16:
            return None
        if (key := (id(schema), len(path))) in seen:
            return seen[key]
        types = functools.partial(self._types, path=(*path, id(schema)), seen=seen)
        limits = [*map(types, [*_items(schema, "allOf"), self.target(schema)]), own_types(schema)]
        for keyword in ("anyOf", "oneOf"):
            known = list(filter(None, map(types, _items(schema, keyword))))
            if known and len(known) < len(_items(schema, keyword)):
                known.append(ALL_TYPES)
            limits.append(frozenset().union(*known) or None)
        known = [limit for limit in limits if limit is not None]
        nullable = {"null"} if schema.get("nullable") is True else set()
        seen[key] = frozenset.intersection(*known) | nullable if known else None
        return seen[key]

    def _in_place(self, schema: Any) -> Iterator[dict[str, Any]]:
        """The schema, and every subschema that applies to the same value, once each."""
        pending, seen = [schema], set()
        while pending:
            if isinstance(part := pending.pop(), dict) and id(part) not in seen:
                seen.add(id(part))
                yield part
                pending += [self.target(part), part.get("then"), part.get("else")]
                pending += [one for key in ("allOf", "anyOf", "oneOf") for one in _items(part, key)]

    def target(self, schema: dict[str, Any]) -> Any:
        """What its `$ref` points to. None unless that is a JSON pointer to something."""
        if not _is_pointer(schema.get("$ref")):
            return None
        target = self.root
        for step in unquote(schema["$ref"]).split("/")[1:]:
            step = step.replace("~1", "/").replace("~0", "~")
            try:
                target = target[int(step) if isinstance(target, list) else step]
            except (LookupError, TypeError, ValueError):
                return None
        return target


def own_types(schema: dict[str, Any]) -> _Types:
    declared = schema.get("type")
    names = [declared] if isinstance(declared, str) else _items(schema, "type")
    types = {_ALIASES.get(name, name) for name in names if isinstance(name, str)}
    types = types or {_TYPE_OF.get(type(choice), "string") for choice in _choices(schema)}
    if not types and ("properties" in schema or "items" in schema):
        types = {"object" if "properties" in schema else "array"}
    return frozenset(types | {"integer"} if "number" in types else types) or None


def _is_pointer(reference: Any) -> bool:
    return isinstance(reference, str) and reference[:2] in ("#", "#/")


def _read_value(text: str, *, prefer_integer: bool) -> Any:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if not _NUMBER.fullmatch(text):
        return read_json(text)[0]
    if not math.isfinite(float(text)):
        raise ValueError("the number is too large")
    exact = decimal.Decimal(text)  # a float would round a long id
    is_integer = text.lstrip("+-").isdigit() or (prefer_integer and exact == int(exact))
    return int(exact) if is_integer else float(text)


def _is_spelling_of(value: Any, text: str) -> bool:
    """Where a string is allowed too, only an exact spelling is read as another type: not `1.10`."""
    if isinstance(value, list | dict):
        return not read_json(text)[1]
    return not isinstance(value, str) and text in (json.dumps(value), str(value))


def _choices(schema: dict[str, Any]) -> list[Any]:
    return [schema["const"]] if "const" in schema else _items(schema, "enum")


def _mapping(schema: dict[str, Any], keyword: str) -> dict[str, Any]:
    return value if isinstance(value := schema.get(keyword), dict) else {}


def _items(schema: dict[str, Any], keyword: str) -> list[Any]:
    return value if isinstance(value := schema.get(keyword), list) else []
