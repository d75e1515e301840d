"""Reading JSON Schema: whether a value fits, and the type of one that was written as plain text."""

import contextlib
import decimal
import functools
import json
import math
import re
from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import Any
from urllib.parse import unquote

import jsonschema
import referencing

from callwright.toolcalls.json_text import read_json

_TYPE_OF = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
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


class Schema:
    """A tool's `parameters`. Any JSON is accepted here; what makes no sense is ignored."""

    def __init__(self, root: Any) -> None:
        self.root = root
        self._parts = list(self._reachable(root))
        self.properties = {name for part in self._parts for name in _mapping(part, "properties")}

    def typed(self, name: str, text: str) -> Any:
        """The value that the text stands for. Unless the schema allows another type, a string."""
        schema, types = {"anyOf": self._schemas_of(name)}, self.types_of(name)
        if types == {"string"} or any(text in _choices(part) for part in self._reachable(schema)):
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
        return self._types({"anyOf": self._schemas_of(name)}, ()) or frozenset({"string"})

    def readings(self, name: str, text: str) -> list[Any]:
        """Every value that the text could stand for, the likeliest first."""
        readings = [self.typed(name, text), text]
        with contextlib.suppress(ValueError, ArithmeticError):
            readings.append(_read_value(text.strip(), prefer_integer=False))
        return readings

    def fits(self, value: Any, schemas: Iterable[Any]) -> bool:
        """Whether the value fits all these parts of the schema."""
        return not any(self.faults(value, one) for one in schemas if one is not None)

    def faults(self, value: Any, part: Any) -> list[str]:
        try:
            # With its `$schema`, a part would be given that draft's own, unextended validator.
            part = (
                {k: v for k, v in part.items() if k != "$schema"}
                if isinstance(part, dict)
                else part
            )
            errors = self._validator.evolve(schema=part).iter_errors(value)
            return [f"{error.json_path}: {error.message[:200]}" for error in errors]
        except Exception:  # a faulty schema fails in many ways, and is no fault of the value
            return []

    @functools.cached_property
    def _validator(self) -> Any:
        draft = jsonschema.validators.validator_for(self.root, jsonschema.Draft202012Validator)
        # With a registry of its own, a remote $ref is an error and never a download.
        return _extended(draft)(self.root, registry=referencing.Registry())

    def _schemas_of(self, name: str) -> list[Any]:
        named = [p["properties"][name] for p in self._parts if name in _mapping(p, "properties")]
        patterned = [
            schema
            for part in self._parts
            for pattern, schema in _mapping(part, "patternProperties").items()
            if matches(pattern, name)
        ]
        additional = [_mapping(part, "additionalProperties") for part in self._parts]
        return [s for s in named or patterned or additional if self._types(s, ()) is not None]

    def _types(self, schema: Any, path: tuple[int, ...]) -> _Types:
        if not isinstance(schema, dict) or id(schema) in path or len(path) > 16:
            return None
        path = (*path, id(schema))
        limits = [self._types(part, path) for part in _items(schema, "allOf")]
        limits += [self._types(self.target(schema), path), own_types(schema)]
        for keyword in ("anyOf", "oneOf"):
            known = [t for part in _items(schema, keyword) if (t := self._types(part, path))]
            if known and len(known) < len(_items(schema, keyword)):
                known.append(frozenset({"string"}))
            limits.append(frozenset().union(*known) or None)
        known = [limit for limit in limits if limit is not None]
        if not known:
            return None
        nullable = {"null"} if schema.get("nullable") is True else set()
        return frozenset.intersection(*known) | nullable

    def _reachable(self, schema: Any) -> Iterator[dict[str, Any]]:
        """The schema, and all that apply to the same value through references and combinators."""
        pending, seen = [schema], set()
        while pending:
            if isinstance(part := pending.pop(), dict) and id(part) not in seen:
                seen.add(id(part))
                yield part
                pending += [self.target(part), part.get("then"), part.get("else")]
                pending += [one for key in ("allOf", "anyOf", "oneOf") for one in _items(part, key)]

    def target(self, schema: dict[str, Any]) -> Any:
        reference = schema.get("$ref")
        if not isinstance(reference, str) or not reference.startswith("#"):
            return None
        target = self.root
        for step in unquote(reference).split("/")[1:]:
            step = step.replace("~1", "/").replace("~0", "~")
            try:
                target = target[int(step) if isinstance(target, list) else step]
            except (LookupError, TypeError, ValueError):
                return None
        return target


def matches(pattern: str, text: str) -> bool:
    try:
        return re.search(pattern, text) is not None
    except (re.error, OverflowError):
        return False


@functools.cache
def _extended(draft: Any) -> Any:
    """Adds OpenAPI's `nullable`, and a `multipleOf` that takes 19.99 for a multiple of 0.01."""

    def unless_nullable(check: Any) -> Any:
        def checked(validator: Any, rule: Any, value: Any, schema: Any) -> Iterator[Any]:
            if value is not None or schema.get("nullable") is not True:
                yield from check(validator, rule, value, schema) or ()

        return checked

    def multiple_of(validator: Any, step: Any, value: Any, _schema: Any) -> Iterator[Any]:
        if validator.is_type(value, "number") and Fraction(repr(value)) % Fraction(repr(step)):
            yield jsonschema.ValidationError(f"{value!r} is not a multiple of {step}")

    keywords = {"type", "enum", "$ref", "allOf", "anyOf", "oneOf"} & draft.VALIDATORS.keys()
    checks = {keyword: unless_nullable(draft.VALIDATORS[keyword]) for keyword in keywords}
    return jsonschema.validators.extend(draft, checks | {"multipleOf": multiple_of})  # type: ignore[no-untyped-call]


def own_types(schema: dict[str, Any]) -> _Types:
    declared = schema.get("type")
    names = [declared] if isinstance(declared, str) else _items(schema, "type")
    types = {_ALIASES.get(name, name) for name in names if isinstance(name, str)}
    types = types or {_TYPE_OF.get(type(choice), "string") for choice in _choices(schema)}
    if not types and ("properties" in schema or "items" in schema):
        types = {"object" if "properties" in schema else "array"}
    return frozenset(types | {"integer"} if "number" in types else types) or None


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
