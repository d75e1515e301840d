"""Tracks Markdown code fences and code spans. A call inside one is a quotation, not a call."""

import re

from callwright.toolcalls.parser.cursor import Cursor, Resumable

_RUN_END = {"`": re.compile("[^`]"), "~": re.compile("[^~]")}
_LINE_END = re.compile(r"[\r\n]")
_LANGUAGE = re.compile(r"[\w+#-]+")
_SPAN_STOP = re.compile(r"[`\n]")


class MarkdownState:
    def __init__(self, cursor: Cursor) -> None:
        self._cursor = cursor
        self.fence = ""  # the run of characters that opened the current fence
        self.span = ""  # likewise, the backticks that opened the code span
        self._on_fence_line = self._nests = False
        self._depth = 0

    def take_run(self, character: str) -> Resumable[str]:
        """Consume a run of backticks or tildes, and note what it opens or closes."""
        cursor = self._cursor
        at_line_start = cursor.at_line_start
        run = yield from cursor.take_before(_RUN_END[character])
        if self.fence:
            if run.startswith(self.fence):
                self._pass_fence_run(at_line_start, (yield from cursor.peek()))
            return run
        if len(run) >= 3 and not self.span:
            language = yield from self._peek_language()
            # After a sentence, a run opens a fence only if its line ends as a fence's would.
            if at_line_start or (character == "`" and language is not None):
                self.fence, self._on_fence_line = run, True
                self._nests, self._depth = language in ("md", "markdown"), 0
                return run
        if character == "`" and self.span in ("", run):
            self.span = "" if self.span else run
        return run

    def end_line(self) -> None:
        self.span, self._on_fence_line = "", False

    def _pass_fence_run(self, at_line_start: bool, following: str) -> None:
        """Code in a fence may hold backticks, and a Markdown document may hold whole fences."""
        ends_line = following in ("", "\r", "\n") or (at_line_start and following in " <")
        if not ends_line and not self._on_fence_line:
            self._depth += self._nests and at_line_start
        elif self._depth:
            self._depth -= 1
        else:
            self.fence = ""

    def _peek_language(self) -> Resumable[str | None]:
        """The rest of the line, if it is at most one word."""
        if (yield from self._cursor.peek()) in ("", "\r", "\n"):
            return ""
        rest = yield from self._cursor.peek_before(_LINE_END, 24)
        return rest if rest is not None and _LANGUAGE.fullmatch(rest) else None

    def take_rest_of_span(self) -> Resumable[str]:
        """In a code span that closes within its paragraph, consume up to its closing backticks.

        A lone backtick quotes nothing, so it must not hide a real call.
        """
        cursor, start = self._cursor, self._cursor.mark()
        while self.span and cursor.may_backtrack(start):
            yield from cursor.take_before(_SPAN_STOP)
            if (yield from cursor.peek()) == "`":
                if (yield from cursor.take_before(_RUN_END["`"])) == self.span:
                    self.span = ""
                    return cursor.since(start)
            elif not (yield from cursor.peek()) or (yield from cursor.peek_literal(["\n\n"])):
                break
            else:
                cursor.take(1)
        self.span = ""
        cursor.rewind(start)
        return ""
