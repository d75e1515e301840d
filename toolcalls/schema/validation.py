"""jsonschema's validators, with a time limit and without fetching remote references."""

import contextlib
import functools
import json
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import jsonschema
import referencing.exceptions

from callwright.toolcalls.schema.deadline import seconds_left
from callwright.toolcalls.schema.formats import format_pattern
from callwright.toolcalls.schema.patterns import matches

_NULLABLE_KEYWORDS = {"type", "enum", "$ref", "allOf", "anyOf", "oneOf"}
BLANKS = ("", "null", "None")  # what models write for an optional parameter that they do not want


def is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and value.strip() in BLANKS)


def validator_for(root: Any) -> Any:
    """Its methods raise TimeoutError once the `time_limit` has passed."""
    draft = jsonschema.validators.validator_for(root, jsonschema.Draft202012Validator)
    has_key_patterns = '"patternProperties"' in json.dumps(root)
    # With a registry of its own, a remote $ref is an error and never a download.
    return _extended(draft, has_key_patterns)(root, registry=referencing.Registry())


@functools.cache
def _extended(draft: Any, has_key_patterns: bool) -> Any:
    """Adds OpenAPI's `nullable`, and replaces each keyword that would give a pattern to `re`."""
    checks = draft.VALIDATORS | {
        "$ref": functools.partial(_reference, draft.VALIDATORS["$ref"]),
        "format": _format,
        "enum": functools.partial(_enum, draft.VALIDATORS["enum"]),
        "multipleOf": _multiple_of,
        "pattern": _pattern,
        "patternProperties": _pattern_properties,
        "additionalProperties": _additional_properties,
    }
    for keyword in _NULLABLE_KEYWORDS & checks.keys():
        checks[keyword] = functools.partial(_unless_nullable, checks[keyword])
    if has_key_patterns:
        checks["unevaluatedProperties"] = lambda *_: ()
    extended = jsonschema.validators.extend(draft, checks)  # type: ignore[no-untyped-call]
    extended.evolve = functools.partialmethod(_enter, extended.evolve)
    return extended


def _enter(validator: Any, evolve: Any, *, schema: Any, **changes: Any) -> Any:
    """Runs for each subschema. `$schema` is dropped, as it would select a stock validator."""
    seconds_left()
    if isinstance(schema, dict) and "$schema" in schema:
        schema = {key: value for key, value in schema.items() if key != "$schema"}
    return evolve(validator, schema=schema, **changes)


def _unless_nullable(
    check: Any, validator: Any, rule: Any, value: Any, schema: Any
) -> Iterator[Any]:
    if value is not None or schema.get("nullable") is not True:
        yield from check(validator, rule, value, schema) or ()


def _reference(check: Any, validator: Any, target: Any, value: Any, schema: Any) -> Iterator[Any]:
    """A reference that resolves to nothing allows any value."""
    with contextlib.suppress(referencing.exceptions.Unresolvable):
        yield from check(validator, target, value, schema)


def _format(_validator: Any, name: Any, value: Any, _schema: Any) -> Iterator[Any]:
    """Only a blank is checked, since tools accept many strings that a format's RFC does not."""
    pattern = format_pattern(name) if isinstance(name, str) and isinstance(value, str) else None
    if pattern and is_blank(value) and matches(pattern, value) is False:
        yield jsonschema.ValidationError(f"{value!r} is not a {name!r}")


def _enum(check: Any, validator: Any, choices: Any, value: Any, schema: Any) -> Iterator[Any]:
    """A fast path for strings. Building a grammar validates every choice of a large enum."""
    if not (isinstance(value, str) and value in choices):
        yield from check(validator, choices, value, schema)


def _multiple_of(validator: Any, step: Any, value: Any, _schema: Any) -> Iterator[Any]:
    """Uses exact fractions, so that 19.99 is a multiple of 0.01."""
    if validator.is_type(value, "number") and Fraction(repr(value)) % Fraction(repr(step)):
        yield jsonschema.ValidationError(f"{value!r} is not a multiple of {step}")


def _pattern(_validator: Any, pattern: Any, value: Any, _schema: Any) -> Iterator[Any]:
    if isinstance(value, str) and matches(pattern, value) is False:
        yield jsonschema.ValidationError(f"{value!r} does not match {pattern!r}")


def _pattern_properties(validator: Any, patterns: Any, value: Any, _schema: Any) -> Iterator[Any]:
    for name in value if isinstance(value, dict) else ():
        for pattern, schema in patterns.items():
            if matches(pattern, name):
                yield from validator.descend(value[name], schema, path=name)


def _additional_properties(validator: Any, rule: Any, value: Any, schema: Any) -> Iterator[Any]:
    for name in value if isinstance(value, dict) else ():
        is_unmatched = (matches(one, name) is False for one in schema.get("patternProperties", ()))
        if name in schema.get("properties", ()) or not all(is_unmatched):
            continue
        if rule is False:
            yield jsonschema.ValidationError(f"{name!r} is not among the allowed properties")
        else:
            yield from validator.descend(value[name], rule, path=name)
