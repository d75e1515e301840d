"""Streams a call's arguments as JSON text while they are still being written."""

import re
from collections.abc import Callable, Collection

from callwright.toolcalls.events import PartialCall
from callwright.toolcalls.json_text import write_json
from callwright.toolcalls.parser.cursor import Cursor, Resumable
from callwright.toolcalls.schema.document import Schema
from callwright.toolcalls.schema.validation import BLANKS, is_blank
from callwright.toolcalls.toolbox import Toolbox

_MARKER = re.compile(r"</(param|func|tool_call)|<parameter=")
_NAME_END = re.compile(r'["\\\n]')
_STRING_END = re.compile(r'["\\]')
_JSON_BLANKS = ("null", "None", *map(write_json, BLANKS))


class ArgumentStream:
    """Streams only a block's first call, since no `Call` is emitted until the block ends.

    It stops at a value that a repair could change, and the `Call` then supplies the rest.
    """

    def __init__(self, names: Collection[str], emit: Callable[[PartialCall], None]) -> None:
        self._names, self._emit = names, emit
        self._name: str | None = None
        self._is_used = self._is_holding = False
        self._shown = 0  # characters of the current value's JSON
        self._separator = self._held = ""

    @property
    def is_active(self) -> bool:
        return self._name is not None

    def begin(self, name: str | None) -> None:
        self._name = name if name in self._names and not self._is_used else None
        self._is_used = True
        self._show("{")

    def key(self, key: str) -> None:
        self._held = f"{self._separator}{write_json(key)}: "
        self._separator = ", "

    def text(self, text: str) -> None:
        """Stream part of a string. Text from a tag onward is held, as the tag may end the value."""
        self._is_holding |= _MARKER.search(text) is not None or (not self._shown and is_blank(text))
        if not self._is_holding:
            self._show(write_json(text)[self._shown > 0 : -1])
            self._shown += len(write_json(text)) - 1 - (self._shown > 0)

    def end_value(self, value: object) -> None:
        if _may_be_repaired(value) and not self._shown:
            self._name = None
        self._show(write_json(value)[self._shown :])
        self._shown, self._is_holding = 0, False

    def read_json(self, cursor: Cursor, tools: Toolbox) -> Resumable[None]:
        """Stream the arguments of the JSON call that comes next, and consume nothing."""
        start = cursor.mark()
        if self._names and not self._is_used and (yield from cursor.take_literal('{"name": "')):
            written = yield from cursor.take_before(_NAME_END)
            if (yield from cursor.take_literal('", "arguments": {')):
                self.begin(tools.resolve(written))
                yield from self._copy_object(cursor, tools.schema(self._name))
        self._is_used = True
        cursor.rewind(start)

    def _copy_object(self, cursor: Cursor, schema: Schema) -> Resumable[None]:
        """A key is held until its value has begun, since the member may yet be left out."""
        depth, key = 1, None
        while depth and self._name:
            yield from cursor.skip_space()
            is_value = self._held.endswith(": ")
            if is_value and (yield from cursor.peek_literal(_JSON_BLANKS)):
                return
            mark = yield from cursor.take_next()
            if mark in ("", "<"):
                return
            if mark in ",:":
                self._held += f"{mark} "
            elif mark != '"':
                self._show(mark)
                depth += (mark in "{[") - (mark in "}]")
            elif not is_value:
                start = cursor.mark()
                yield from _copy_string(cursor, lambda _: None)
                key = cursor.since(start)
                self._held += mark + key
            elif depth == 1 and key and "string" not in schema.types_of(key[:-1]):
                return
            else:
                self._show(mark)
                yield from _copy_string(cursor, self._show)

    def _show(self, text: str) -> None:
        if self._name and text:
            self._emit(PartialCall(self._name, self._held + text))
            self._held = ""


def _copy_string(cursor: Cursor, show: Callable[[str], None]) -> Resumable[None]:
    """From after the opening quote, through the closing one."""
    while mark := (yield from cursor.peek()):
        text = yield from cursor.take_available(_STRING_END)
        show(text or (yield from cursor.take_next(2 if mark == "\\" else 1)))
        if mark == '"':
            return


def _may_be_repaired(value: object) -> bool:
    if isinstance(value, dict | list):
        return any(map(_may_be_repaired, value.values() if isinstance(value, dict) else value))
    return is_blank(value)
