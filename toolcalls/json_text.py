"""Reads and repairs a model's JSON. A mistake is repaired only if its meaning is unambiguous."""

import json
import math
import re
from typing import Any

_TOKEN = re.compile(
    r"""(?P<string> "(?:[^"\\]++|\\.)*+" | '(?:[^'\\]++|\\.)*+' )
      | (?P<space> \s++ | //[^\n]*+ )
      | (?P<word> [\w.+$-]++ )
      | (?P<mark> . )""",
    re.VERBOSE | re.DOTALL,
)
_IN_STRING = re.compile(r'\\u[0-9a-fA-F]{4}|\\.|"', re.DOTALL)
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_CLOSERS = {"{": "}", "[": "]"}
_MOST_DEPTH = 100  # far beyond real arguments, and safe for the recursive code that handles them


def read_json(text: str) -> tuple[Any, bool]:
    """The value, and whether the text needed repair. Raises ValueError if it has no reading."""
    try:
        return read_strict_json(text), False
    except ValueError:
        return read_strict_json(_repair(text), strict=False), True


def read_strict_json(text: str, *, strict: bool = True) -> Any:
    """`json.loads`, but it refuses NaN, infinities and deep nesting, which cannot be sent on."""
    try:
        value = json.loads(text, strict=strict, parse_float=_finite, parse_constant=_finite)
    except RecursionError as error:
        raise ValueError("the JSON is nested too deeply") from error
    level = [value]
    for _ in range(_MOST_DEPTH):
        containers = (
            v.values() if isinstance(v, dict) else v for v in level if isinstance(v, dict | list)
        )
        if not (level := [item for container in containers for item in container]):
            return value
    raise ValueError("the JSON is nested too deeply")


def write_json(value: Any) -> str:
    """As chat templates write it, so that a call reads the same when it returns as history."""
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a finite number")
    return number


def _repair(text: str) -> str:
    tokens: list[str] = []
    unclosed: list[str] = []
    for match in _TOKEN.finditer(text):
        kind, token = match.lastgroup, match[0]
        if kind == "space":
            continue
        previous = tokens[-1] if tokens else ""
        spaced = text[match.start() - 1].isspace()
        if kind == "string" and spaced and previous not in ("", "{", "[", ",", ":"):
            tokens += [","] * (text[match.end() : match.end() + 1] == ":")  # a missing comma
        if kind == "string":
            token = f'"{_repair_string(token[1:-1])}"'
        elif kind == "word":
            token = _PYTHON_WORDS.get(token, token)
        elif token == ":" and previous and not previous.startswith('"') and previous.isidentifier():
            tokens[-1] = f'"{previous}"'
        elif token in _CLOSERS:
            unclosed.append(_CLOSERS[token])
        elif token in "}]":
            if previous == ",":
                tokens.pop()
            if unclosed:
                unclosed.pop()
        tokens.append(token)
    return " ".join([*tokens, *reversed(unclosed)])


def _repair_string(inner: str) -> str:
    escapes = {found[1:] for found in _IN_STRING.findall(inner) if len(found) == 2}
    if escapes - set("\"'\\/bfnrt") and escapes & set("bfnrt"):
        # In C:\Users\new, or in \bword\d, there is no telling which backslashes were meant.
        raise ValueError("a string mixes unknown escapes with known ones")
    return _IN_STRING.sub(_repair_escape, inner)


def _repair_escape(match: re.Match[str]) -> str:
    escape = match[0]
    if escape == '"':
        return '\\"'
    if escape == "\\'":
        return "'"
    # An unknown escape, such as a regular expression's \d, keeps its backslash.
    return escape if len(escape) > 2 or escape[1] in '"\\/bfnrt' else "\\" + escape
