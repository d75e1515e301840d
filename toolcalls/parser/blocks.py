"""Reads a block: a wrapper such as <tool_call>, which may be missing, and the calls inside it."""

import re
from collections.abc import Callable, Sequence

from callwright.toolcalls.dialects import Dialect
from callwright.toolcalls.events import Call, Code
from callwright.toolcalls.json_text import write_json
from callwright.toolcalls.parser.cursor import Cursor, Mark, Resumable
from callwright.toolcalls.parser.partial_calls import ArgumentStream
from callwright.toolcalls.parser.raw_call import RawCall
from callwright.toolcalls.parser.readers.json_calls import read_json_call
from callwright.toolcalls.parser.readers.xml_exact import read_exact
from callwright.toolcalls.parser.readers.xml_lenient import XmlCallReader
from callwright.toolcalls.parser.tags import THINK_CLOSE, Tag, peek_tag
from callwright.toolcalls.toolbox import Toolbox

_NOT_SEPARATOR = re.compile(r"[^\s,]")
_TAG_START = re.compile("<")
_LISTS = ('[{"',)
_FENCES = ("```json", "```xml", "```")


class BlockReader:
    def __init__(
        self,
        cursor: Cursor,
        tools: Toolbox,
        dialect: Dialect,
        stream: ArgumentStream,
        in_reasoning: bool,
        is_constrained: bool,
    ) -> None:
        self._tries_exact = is_constrained and not in_reasoning and dialect.body == "xml"
        self._cursor, self._tools, self._dialect = cursor, tools, dialect
        self._in_reasoning, self._stream = in_reasoning, stream
        self._calls: list[RawCall] = []
        self._repairs = RawCall()  # repairs of the wrapper, which every call in it reports
        self._text_start = cursor.mark()
        self._in_list = self._in_fence = False

    def read(self, opener: str) -> Resumable[list[RawCall]]:
        """Consume the next block. Every character of it ends up in one call's `text`."""
        cursor, dialect = self._cursor, self._dialect
        yield from cursor.take_next(len(opener))
        if not opener:
            self._repairs.note(Code.MISSING_WRAPPER, f"{dialect.opener} was missing")
        elif opener != dialect.opener:
            self._repairs.note(Code.DRIFTED_TAG, f"read {opener!r} as {dialect.opener!r}")

        if callable(dialect.body) and opener == dialect.opener:
            is_closed = yield from self._read_custom_body(dialect.body)
        else:
            is_closed = yield from self._read_calls(is_wrapped=bool(opener))
        if not self._calls:
            self._add(RawCall())
        last = self._calls[-1]
        last.text += cursor.since(self._text_start)
        if not is_closed:
            yield from self._handle_unclosed(last, needs_closer=bool(opener and dialect.closer))
        for call in self._calls:
            call.repairs = self._repairs.repairs | call.repairs
        return self._calls

    def _read_custom_body(self, read: Callable[[str], Sequence[Call]]) -> Resumable[bool]:
        """For a dialect that has its own reader. Returns whether the block was closed."""
        cursor, closer, start = self._cursor, self._dialect.closer, self._cursor.mark()
        stop, closed = re.compile(re.escape(closer[:1]) or r"(?!)"), ""
        while not closed and (yield from cursor.peek()):
            yield from cursor.take_before(stop)
            if not (closed := (yield from cursor.take_literal(closer))):
                yield from cursor.take_next()
        try:
            calls = read(cursor.since(start).removesuffix(closed))
            write_json([call.arguments for call in calls])
        except Exception:  # whatever a dialect's reader raises, no text may make the parser raise
            calls = []
        for call in calls if closed or not cursor.is_cut_short else []:
            self._add(RawCall(name=call.name, arguments=call.arguments, is_closed=True))
        return bool(closed)

    def _read_calls(self, *, is_wrapped: bool) -> Resumable[bool]:
        """Returns whether the block was closed."""
        cursor = self._cursor
        while True:
            before_gap = cursor.mark()
            yield from cursor.skip_space()
            start, first = cursor.mark(), (yield from cursor.peek())
            if is_wrapped and (yield from self._skip_fence()):
                continue
            if first and first in "[],}":
                if first == "[" and self._calls and not (yield from cursor.peek_literal(_LISTS)):
                    cursor.rewind(before_gap)
                    return False
                self._take_punctuation(first)
                if first == "]" and not self._dialect.closer and (yield from self._ends_here()):
                    return True
                continue
            if first == '"' and self._calls and cursor.since(self._text_start).rstrip()[-1:] == ",":
                self._calls[-1].name = None  # its brace closed early, so some arguments are lost

            tag = yield from peek_tag(cursor)
            if tag and tag.closes_wrapper:
                cursor.take(len(tag.text))
                if tag.text != self._dialect.closer:
                    self._repairs.note(Code.DRIFTED_TAG, f"the block ended with {tag.text!r}")
                return True
            is_surplus = tag is not None and tag.text != THINK_CLOSE and tag.text.startswith("</")
            if tag and (is_surplus or (tag.opens_wrapper and not self._calls)):
                cursor.take(len(tag.text))
                self._repairs.note(Code.STRAY_MARKER, f"skipped {tag.text!r}")
                continue

            call = yield from self._read_call()
            if call is None and (self._calls or not first):
                cursor.rewind(before_gap)
                return False
            if call is None or (call.name is None and not call.is_closed):
                is_closed = yield from self._skip_unreadable(start)
                self._add(RawCall())
                if is_closed is not None:
                    return is_closed
            else:
                self._add(call)

    def _skip_unreadable(self, start: Mark) -> Resumable[bool | None]:
        """Skip a malformed call. None if a call follows, or else whether the block was closed."""
        cursor, boundary = self._cursor, f"\n{self._dialect.closer or self._dialect.opener}"
        was_cut = cursor.is_cut_at_end and boundary not in cursor.since(start)
        if cursor.may_backtrack(start) and not was_cut:
            cursor.rewind(start)  # an unclosed string may have swallowed the blocks after it
        may_be_in_value = False
        while (yield from cursor.take_before(_TAG_START)) or (yield from cursor.peek()):
            tag = (yield from peek_tag(cursor)) or Tag.of("")
            if tag.closes_wrapper:
                cursor.take(len(tag.text))
                return True
            is_next = tag.opens_call and cursor.at_line_start and cursor.offset > start.offset
            if (is_next and tag.is_wrapper) or (tag.text == THINK_CLOSE and self._in_reasoning):
                return True
            if is_next and not may_be_in_value:
                return None
            may_be_in_value |= tag.says_parameter
            cursor.take(1)
        return False

    def _read_call(self) -> Resumable[RawCall | None]:
        cursor, tools, stream = self._cursor, self._tools, self._stream
        wrapper = self._dialect.opener
        if self._tries_exact and (exact := (yield from read_exact(cursor, tools, wrapper, stream))):
            return exact
        tag = yield from peek_tag(cursor)  # only now, as a rewind forgets what was peeked at
        first = yield from cursor.peek()
        if first == "{" or (first == '"' and not self._calls):
            yield from stream.read_json(cursor, tools)
            syntax, call = "json", (yield from read_json_call(cursor))
        elif tag is None or (self._calls and not (first == "<" and tag.name)):
            return None
        else:
            if tag.text in ("<function>", "<function=", "<name>"):  # the name follows as text
                opener = cursor.take(len(tag.text))
                self._repairs.note(Code.DRIFTED_TAG, f"the name followed {opener!r}")
                yield from cursor.skip_space()
                tag = yield from peek_tag(cursor)
            name = tag.function_name(self._tools) if tag else None
            if tag is None or name is None:
                return None
            reader = XmlCallReader(cursor, self._tools, name, self._in_reasoning)
            syntax, call = "xml", (yield from reader.read(tag))
        if syntax != self._dialect.body:
            call.note(Code.FOREIGN_DIALECT, f"{syntax.upper()} is not {self._dialect.name}")
        return call

    def _take_punctuation(self, mark: str) -> None:
        """A JSON list is read an item at a time, so that a bad item does not cost the others."""
        self._cursor.take(1)
        if mark == "}" or (mark != "[" and not self._in_list):
            self._repairs.note(Code.REPAIRED_JSON, f"skipped a surplus {mark!r}")
        elif mark == "[" and self._dialect.closer:
            self._repairs.note(Code.FOREIGN_DIALECT, f"a list of calls is not {self._dialect.name}")
        if mark in "[]":
            self._in_list = mark == "["

    def _skip_fence(self) -> Resumable[bool]:
        if self._calls and not self._in_fence:
            return False
        if fence := (yield from self._cursor.take_literal(*_FENCES)):
            self._in_fence = not self._in_fence
            self._repairs.note(Code.STRAY_MARKER, "skipped a code fence inside the block")
        return bool(fence)

    def _ends_here(self) -> Resumable[bool]:
        """Whether a list without a closer ends the block. A surplus closer is consumed."""
        cursor, start = self._cursor, self._cursor.mark()
        yield from cursor.take_before(_NOT_SEPARATOR)
        following = yield from cursor.peek_literal(["</tool_call>", *_LISTS])
        if following in _LISTS:
            self._repairs.note(Code.REPAIRED_JSON, "the calls were in more than one list")
            return False
        if following:
            self._repairs.note(Code.STRAY_MARKER, f"skipped {cursor.take(len(following))!r}")
        else:
            cursor.rewind(start)
        return True

    def _handle_unclosed(self, last: RawCall, *, needs_closer: bool) -> Resumable[None]:
        """Decide whether the token limit cut the block off, or the model left out its closer."""
        cursor, start = self._cursor, self._cursor.mark()
        yield from cursor.skip_space()
        tag = yield from peek_tag(cursor)
        is_half_tag = tag is not None and tag.is_unfinished
        cursor.take(len(tag.text) if tag and is_half_tag else 0)
        if not (yield from cursor.peek()) and cursor.is_cut_short:
            rest = cursor.since(start)
            if last.is_closed and (not needs_closer or self._in_list or rest.strip()[:2] == "<f"):
                if rest.strip():
                    self._calls.append(RawCall(rest, is_cut_short=True))
                    return
            else:
                last.text, last.is_cut_short = last.text + rest, True
                return
        cursor.rewind(start)
        if needs_closer or self._in_list:
            missing = "]" if self._in_list else self._dialect.closer
            last.note(Code.MISSING_CLOSER, f"{missing} was missing")

    def _add(self, call: RawCall) -> None:
        call.text = self._cursor.since(self._text_start)
        self._text_start = self._cursor.mark()
        self._calls.append(call)
