"""Streams a call's arguments as JSON text while they are still being written."""

import re
from collections.abc import Callable, Collection

from callwright.toolcalls.events import PartialCall
from callwright.toolcalls.json_text import write_json
from callwright.toolcalls.parser.cursor import Cursor, Resumable

_MARKER = re.compile(r"</(param|func|tool_call)|<parameter=")
_NAME_END = re.compile(r'["\\\n]')
_STRUCTURE, _STRING_END = re.compile(r'[{}"<]'), re.compile(r'["\\]')


class ArgumentStream:
    """Streams only a block's first call, since no `Call` is emitted until the block ends."""

    def __init__(self, names: Collection[str], emit: Callable[[PartialCall], None]) -> None:
        self._names, self._emit = names, emit
        self._name: str | None = None
        self._is_used = self._is_holding = False
        self._shown = 0  # characters of the current value's JSON
        self._separator = ""

    @property
    def is_active(self) -> bool:
        return self._name is not None

    def begin(self, name: str | None) -> None:
        self._name = name if name in self._names and not self._is_used else None
        self._is_used = True
        self._show("{")

    def key(self, key: str) -> None:
        self._show(f"{self._separator}{write_json(key)}: ")
        self._separator = ", "

    def text(self, text: str) -> None:
        """Stream part of a string. Text from a tag onward is held, as the tag may end the value."""
        self._is_holding |= _MARKER.search(text) is not None
        if not self._is_holding:
            self._show(write_json(text)[self._shown > 0 : -1])
            self._shown += len(write_json(text)) - 1 - (self._shown > 0)

    def end_value(self, value: object) -> None:
        self._show(write_json(value)[self._shown :])
        self._shown, self._is_holding = 0, False

    def read_json(self, cursor: Cursor, resolve: Callable[[str], str | None]) -> Resumable[None]:
        """Stream the arguments of the JSON call that comes next, and consume nothing."""
        start = cursor.mark()
        if self._names and not self._is_used and (yield from cursor.take_literal('{"name": "')):
            written = yield from cursor.take_before(_NAME_END)
            if (yield from cursor.take_literal('", "arguments": {')):
                self.begin(resolve(written))
                yield from self._copy_object(cursor)
        self._is_used = True
        cursor.rewind(start)

    def _copy_object(self, cursor: Cursor) -> Resumable[None]:
        depth, in_string = 1, False
        while depth and self._name and (yield from cursor.peek()):
            if text := (yield from cursor.take_available(_STRING_END if in_string else _STRUCTURE)):
                self._show(text)
                continue
            mark = yield from cursor.peek()
            if mark == "<":
                return
            self._show((yield from cursor.take_next(2 if mark == "\\" else 1)))
            in_string ^= mark == '"'
            depth += (mark == "{") - (mark == "}")

    def _show(self, text: str) -> None:
        if self._name and text:
            self._emit(PartialCall(self._name, text))
