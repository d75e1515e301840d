"""Markdown code fences and spans, inside which a call is only being shown."""

import re

from callwright.toolcalls.cursor import Cursor, Reading

_RUN_END = {"`": re.compile("[^`]"), "~": re.compile("[^~]")}
_SPAN_STOP = re.compile(r"[`\n]")


class Quoting:
    def __init__(self, cursor: Cursor) -> None:
        self.fence = ""
        """The run of characters that opened the fence we are in."""
        self._cursor = cursor
        self._span = ""
        self._on_fence_line = False

    @property
    def is_in_span(self) -> bool:
        return bool(self._span)

    def take_run(self, character: str) -> Reading[str]:
        """Consume a run of backticks or tildes, and note what it opens or closes."""
        at_line_start = self._cursor.at_line_start
        run = yield from self._cursor.take_before(_RUN_END[character])
        if self.fence:
            # Code in a fence may hold backticks. Only a run that ends its line closes the fence.
            ends_line = (yield from self._cursor.peek()) in ("", "\n", "\r", " ", "<")
            if run.startswith(self.fence) and (self._on_fence_line or ends_line):
                is_closing = at_line_start or self._on_fence_line
                is_closing |= (yield from self._cursor.peek()) in ("", "\n")
                self.fence = "" if is_closing else self.fence
        elif len(run) >= 3 and at_line_start and not self._span:
            self.fence, self._on_fence_line = run, True
        elif character == "`" and self._span in ("", run):
            self._span = "" if self._span else run
        return run

    def end_line(self) -> None:
        if len(self._span) >= 3:  # a fence that was opened after a sentence
            self.fence = self._span
        self._span, self._on_fence_line = "", False

    def take_rest_of_span(self) -> Reading[str]:
        """In a code span that closes within its paragraph, consume up to its closing backticks.

        A lone backtick quotes nothing, so it must not hide a real call.
        """
        cursor, start = self._cursor, self._cursor.mark()
        while self._span and cursor.may_look_far(start):
            yield from cursor.take_before(_SPAN_STOP)
            if (yield from cursor.peek()) == "`":
                if (yield from cursor.take_before(_RUN_END["`"])) == self._span:
                    self._span = ""
                    return cursor.since(start)
            elif not (yield from cursor.peek()) or (yield from cursor.peek_literal(["\n\n"])):
                break
            else:
                cursor.take(1)
        self._span = ""
        cursor.rewind(start)
        return ""
