"""Reads a call that is written as a JSON object."""

import re
from typing import Any

from callwright.toolcalls.events import Code
from callwright.toolcalls.json_text import read_json
from callwright.toolcalls.parser.cursor import Cursor, Resumable
from callwright.toolcalls.parser.raw_call import RawCall

_STRUCTURE = re.compile(r"""[][{}"'<`]""")
_STRING_STOPS = {'"': re.compile(r'["\\]'), "'": re.compile(r"['\\]")}
_NAME_KEYS = ("name", "function", "tool", "tool_name")
_ENVELOPE_KEYS = ("id", "type", "index")
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input", "params")


def read_object(cursor: Cursor, call: RawCall) -> Resumable[dict[str, Any] | None]:
    """Consume an object, up to its closing brace or, failing that, a tag or the end."""
    lacks_brace = (yield from cursor.peek()) != "{"
    start, depth = cursor.mark(), int(lacks_brace)
    while True:
        yield from cursor.take_before(_STRUCTURE)
        mark = yield from cursor.peek()
        if mark in ("", "<", "`"):
            break
        cursor.take(1)
        if mark in _STRING_STOPS:
            yield from _skip_string(cursor, mark)
        elif (depth := depth + (1 if mark in "{[" else -1)) == 0:
            call.is_closed = True
            break
    try:
        value, repaired = read_json("{" * lacks_brace + cursor.since(start))
    except ValueError:
        return None
    if repaired or lacks_brace:
        call.note(Code.REPAIRED_JSON, "the JSON was not valid")
    return dict(value)


def read_json_call(cursor: Cursor) -> Resumable[RawCall]:
    call = RawCall()
    fields = yield from read_object(cursor, call)
    if fields is None:
        return call
    is_standard = fields.keys() == {"name", "arguments"} and isinstance(fields["arguments"], dict)
    if isinstance(fields.get("function"), dict):
        fields = fields["function"]
    name_key = next((key for key in _NAME_KEYS if isinstance(fields.get(key), str)), None)
    if name_key is None:
        return call
    name = fields.pop(name_key)
    beside = {key: value for key, value in fields.items() if key not in _ENVELOPE_KEYS}
    # When there are other keys too, `args` or `input` is probably the name of one argument.
    keys = _ARGUMENT_KEYS if len(beside) == 1 else ("arguments",)
    arguments_key = next((key for key in keys if key in beside), None)
    arguments = beside.pop(arguments_key) if arguments_key else None
    beside = beside if arguments_key else fields
    if isinstance(arguments, str):
        try:
            arguments, _ = read_json(arguments.strip() or "{}")
        except ValueError:
            return call
    if arguments in (None, []) or isinstance(arguments, dict):
        call.name, call.arguments = name, beside | (arguments or {})
        if not is_standard:
            call.note(Code.REPAIRED_JSON, 'the call was not {"name": ..., "arguments": {...}}')
    return call


def _skip_string(cursor: Cursor, quote: str) -> Resumable[None]:
    while True:
        yield from cursor.take_before(_STRING_STOPS[quote])
        if (yield from cursor.take_next()) != "\\":
            return
        yield from cursor.take_next()
