"""Reads a block: a wrapper such as <tool_call>, or the place of one, and the calls inside."""

import re

from callwright.toolcalls.dialects import Dialect
from callwright.toolcalls.events import Code
from callwright.toolcalls.parser.cursor import Cursor, Reading
from callwright.toolcalls.parser.preview import Preview
from callwright.toolcalls.parser.raw_call import RawCall
from callwright.toolcalls.parser.readers.custom_calls import read_custom_calls
from callwright.toolcalls.parser.readers.json_calls import read_json_call
from callwright.toolcalls.parser.readers.unreadable import Reached, skip_unreadable
from callwright.toolcalls.parser.readers.xml_calls import XmlCallReader
from callwright.toolcalls.parser.readers.xml_exact import read_exact_call
from callwright.toolcalls.parser.tags import THINK_CLOSE, Tag, peek_tag
from callwright.toolcalls.toolbox import Toolbox

_NOT_SEPARATOR = re.compile(r"[^\s,]")
_LISTS = ('[{"',)
_FENCES = ("```json", "```xml", "```")


class BlockReader:
    def __init__(
        self,
        cursor: Cursor,
        tools: Toolbox,
        dialect: Dialect,
        *,
        in_reasoning: bool,
        exact: bool,
        preview: Preview,
    ) -> None:
        """`exact` says that a grammar may have shaped the calls."""
        self._tries_exact = exact and not in_reasoning and dialect.body == "xml"
        self._cursor, self._tools, self._dialect = cursor, tools, dialect
        self._in_reasoning, self._preview = in_reasoning, preview
        self._drafts: list[RawCall] = []
        self._repairs = RawCall()  # of the wrapper, which concern each call in it
        self._text_start = cursor.mark()
        self._in_list = False
        self._in_fence = False

    def read(self, opener: str) -> Reading[list[RawCall]]:
        """Consume the block that comes next. The drafts' texts, joined, are all that was taken."""
        cursor, dialect = self._cursor, self._dialect
        cursor.take(len(opener))
        if not opener:
            self._repairs.note(Code.MISSING_WRAPPER, f"{dialect.opener} was missing")
        elif opener != dialect.opener:
            self._repairs.note(Code.DRIFTED_TAG, f"read {opener!r} as {dialect.opener!r}")

        if callable(dialect.body) and opener == dialect.opener:
            drafts, is_closed = yield from read_custom_calls(cursor, dialect.body, dialect.closer)
            for draft in drafts:
                self._add(draft)
        else:
            is_closed = yield from self._read_calls(is_wrapped=bool(opener))
        if not self._drafts:
            self._add(RawCall())
        last = self._drafts[-1]
        last.text += cursor.since(self._text_start)
        if not is_closed:
            yield from self._judge_unclosed(last, needs_closer=bool(opener and dialect.closer))
        for draft in self._drafts:
            draft.repairs = self._repairs.repairs | draft.repairs
        return self._drafts

    def _read_calls(self, *, is_wrapped: bool) -> Reading[bool]:
        """Whether the block was closed."""
        cursor = self._cursor
        while True:
            before_gap = cursor.mark()
            yield from cursor.skip_space()
            start, first = cursor.mark(), (yield from cursor.peek())
            if is_wrapped and (yield from self._skip_fence()):
                continue
            if first and first in "[],}":
                if first == "[" and self._drafts and not (yield from cursor.peek_literal(_LISTS)):
                    cursor.rewind(before_gap)
                    return False
                self._take_punctuation(first)
                if first == "]" and not self._dialect.closer and (yield from self._ends_here()):
                    return True
                continue
            if first == '"' and self._follows_call_and_comma:
                self._drafts[-1].name = None  # it closed too soon, and lacks what follows

            tag = yield from peek_tag(cursor)
            if tag and tag.closes_wrapper:
                cursor.take(len(tag.text))
                if tag.text != self._dialect.closer:
                    self._repairs.note(Code.DRIFTED_TAG, f"the block ended with {tag.text!r}")
                return True
            is_surplus = tag is not None and tag.text != THINK_CLOSE and tag.text.startswith("</")
            if tag and (is_surplus or (tag.opens_wrapper and not self._drafts)):
                cursor.take(len(tag.text))
                self._repairs.note(Code.STRAY_MARKER, f"skipped {tag.text!r}")
                continue

            draft = yield from self._read_call(first, tag)
            if draft is None and (self._drafts or not first):
                cursor.rewind(before_gap)
                return False
            if draft is None or (draft.name is None and not draft.is_closed):
                reached = yield from skip_unreadable(
                    cursor, start, self._dialect, in_reasoning=self._in_reasoning
                )
                self._add(RawCall())
                if reached is not Reached.NEXT_CALL:
                    return reached is Reached.END_OF_BLOCK
            else:
                self._add(draft)

    @property
    def _follows_call_and_comma(self) -> bool:
        return bool(self._drafts) and self._cursor.since(self._text_start).rstrip().endswith(",")

    def _read_call(self, first: str, tag: Tag | None) -> Reading[RawCall | None]:
        cursor = self._cursor
        if self._tries_exact and (
            exact := (yield from read_exact_call(cursor, self._tools, self._preview))
        ):
            return exact
        if first == "{" or (first == '"' and not self._drafts):
            yield from self._preview.read_json(cursor, self._tools.resolve)
            syntax, draft = "json", (yield from read_json_call(cursor))
        elif tag is None or (self._drafts and not (first == "<" and tag.name)):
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
            syntax, draft = "xml", (yield from reader.read(tag))
        if syntax != self._dialect.body:
            draft.note(Code.FOREIGN_DIALECT, f"{syntax.upper()} is not {self._dialect.name}")
        return draft

    def _take_punctuation(self, mark: str) -> None:
        """A JSON list is read an item at a time, so that a bad item does not cost the others."""
        self._cursor.take(1)
        if mark == "}" or (mark != "[" and not self._in_list):
            self._repairs.note(Code.REPAIRED_JSON, f"skipped a surplus {mark!r}")
        elif mark == "[" and self._dialect.closer:
            self._repairs.note(Code.FOREIGN_DIALECT, f"a list of calls is not {self._dialect.name}")
        if mark in "[]":
            self._in_list = mark == "["

    def _skip_fence(self) -> Reading[bool]:
        if self._drafts and not self._in_fence:
            return False
        if fence := (yield from self._cursor.peek_literal(_FENCES)):
            self._cursor.take(len(fence))
            self._in_fence = not self._in_fence
            self._repairs.note(Code.STRAY_MARKER, "skipped a code fence inside the block")
        return fence is not None

    def _ends_here(self) -> Reading[bool]:
        """After a list that needs no closer: take one anyway, or see that another list follows."""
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

    def _judge_unclosed(self, last: RawCall, *, needs_closer: bool) -> Reading[None]:
        cursor, start = self._cursor, self._cursor.mark()
        yield from cursor.skip_space()
        tag = yield from peek_tag(cursor)
        is_half_tag = tag is not None and tag.is_unfinished
        cursor.take(len(tag.text) if tag and is_half_tag else 0)
        if not (yield from cursor.peek()) and cursor.is_cut_short:
            rest = cursor.since(start)
            if last.is_closed and (not needs_closer or self._in_list or rest.strip()[:2] == "<f"):
                if rest.strip():
                    self._drafts.append(RawCall(rest, is_cut_short=True))
                    return
            else:
                last.text, last.is_cut_short = last.text + rest, True
                return
        cursor.rewind(start)
        if needs_closer or self._in_list:
            missing = "]" if self._in_list else self._dialect.closer
            last.note(Code.MISSING_CLOSER, f"{missing} was missing")

    def _add(self, draft: RawCall) -> None:
        draft.text = self._cursor.since(self._text_start)
        self._text_start = self._cursor.mark()
        self._drafts.append(draft)
