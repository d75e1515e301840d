"""One incremental parser for reasoning, content and calls. docs/tool-calls.md has its rules."""

import re
from collections.abc import Collection
from typing import Literal

from callwright.toolcalls.dialects import Dialect
from callwright.toolcalls.events import Call, Code, Content, Diagnostic, Event, Parsed, Reasoning
from callwright.toolcalls.parser.blocks import BlockReader
from callwright.toolcalls.parser.cursor import Cursor, Reading
from callwright.toolcalls.parser.openers import Openers
from callwright.toolcalls.parser.preview import Preview
from callwright.toolcalls.parser.quoting import Quoting
from callwright.toolcalls.parser.raw_call import RawCall
from callwright.toolcalls.parser.tags import THINK_CLOSE, THINK_OPEN
from callwright.toolcalls.parser.transcript import Transcript
from callwright.toolcalls.toolbox import Toolbox

Stopped = Literal["eos", "length"]
Constrained = Literal["nothing", "calls", "forced", "answer"]
"""What a grammar governed: calls that the model opened; a turn that must call; or its answer."""

AFTER_REASONING = "\n\n"

_STRAYS = ("</tool_call>", "<parameter=")
_SURPLUS_CLOSERS = ("</tool_call>", "</function>", "</parameter>")


class Parser:
    """Feed it one turn's text in any pieces, then finish it. No text makes it raise."""

    def __init__(
        self,
        tools: Toolbox,
        dialect: Dialect,
        *,
        starts_in_reasoning: bool = False,
        prefill: str = "",
        constrained: Constrained = "nothing",
        previewed: Collection[str] = (),
    ) -> None:
        """`prefill` is the start of the turn that the client wrote. It is read but not repeated.

        Constrained calls of the `previewed` tools also give `PartialCall`s.
        """
        self._previewed = previewed if constrained != "nothing" else ()
        self._tools, self.dialect = tools, dialect
        self._constrained = constrained
        self.in_reasoning = starts_in_reasoning
        self._marker_offset: int | None = None
        self._length = len(prefill)
        self._cursor = Cursor()
        self._openers = Openers(self._cursor, tools, dialect)
        self._quoting = Quoting(self._cursor)
        self._transcript = Transcript()
        self._reasoned: list[RawCall] = []
        self._fenced_opener: str | None = None
        self._settled = 0  # how much of the text has become events
        own = "" if dialect.opener[0] == "<" else re.escape(dialect.opener[0])
        self._special = re.compile(rf"<(?![<\s])|[`~\n{{\[{own}]")
        self._reading = self._read_turn()
        self._cursor.append(prefill)
        next(self._reading)
        self._transcript.discard_text(still_held=len(prefill) - self._settled)

    @property
    def undecided(self) -> int:
        """How many of the last characters may be a call, begun at a line's start in the answer."""
        return 0 if self._marker_offset is None else self._length - self._marker_offset

    @property
    def is_settled(self) -> bool:
        """Whether all the text so far has been read, with none of it held for what may follow."""
        return self._settled == self._length

    def feed(self, text: str) -> list[Event]:
        self._length += len(text)
        self._cursor.append(text)
        next(self._reading)
        return self._transcript.drain()

    def finish(self, stopped: Stopped) -> list[Event]:
        self._cursor.close(cut_short=stopped == "length")
        next(self._reading, None)
        return self._transcript.drain()

    def _read_turn(self) -> Reading[None]:
        cursor, transcript = self._cursor, self._transcript
        space = yield from cursor.skip_space()
        if (yield from cursor.peek_literal([THINK_OPEN])):
            cursor.take(len(THINK_OPEN))
            self.in_reasoning, cursor.at_line_start = True, True
        if self.in_reasoning:
            transcript.begin_section()
        self._write(space)
        if self._constrained in ("forced", "answer"):
            yield from self._read_governed_start()

        self._settled = cursor.offset
        while first := (yield from cursor.peek()):
            cursor.forget()
            if text := (yield from cursor.take_available(self._special)):
                self._write(text)
            elif first in "`~":
                self._write((yield from self._quoting.take_run(first)))
            elif first == "\n":
                self._quoting.end_line()
                self._write(cursor.take(1))
            else:
                is_live = cursor.at_line_start and not (self.in_reasoning or self._quoting.fence)
                self._marker_offset = cursor.offset if is_live else None
                yield from self._read_marker()
                self._marker_offset = None
            self._settled = cursor.offset
            # A fence that closed quoted its call. So did the reasoning's, if an answer came after.
            if not self._quoting.fence and (first in "`~" or transcript.has_answer):
                self._fenced_opener = None

        if self._fenced_opener and not cursor.is_cut_short:
            message = "a call stands in a code fence that never closes, so it counts as quoted"
            transcript.add(Diagnostic(Code.UNCLOSED_FENCE, message, self._fenced_opener))
        self._settle_reasoned_calls()
        transcript.end(Reasoning if self.in_reasoning else Content)

    def _read_governed_start(self) -> Reading[None]:
        """Nothing in the reasoning may swallow its end, and an answer is taken as it stands."""
        cursor, transcript = self._cursor, self._transcript
        if self.in_reasoning and (yield from self._copy_until(THINK_CLOSE)):
            cursor.take(len(THINK_CLOSE))
            self.in_reasoning, cursor.at_line_start = False, True
            cursor.take(len((yield from cursor.peek_literal([AFTER_REASONING])) or ""))
            transcript.begin_section(keeps_space=self._constrained == "answer")
        head = self.dialect.begin_call("\\").partition("\\")[0]
        if self._constrained == "answer" and not (
            self._tools.names and (yield from cursor.peek_literal([head]))
        ):
            yield from self._copy_until("")

    def _copy_until(self, marker: str) -> Reading[bool]:
        """Take text for what it is, up to the marker if there is one. False at the end."""
        cursor, stop = self._cursor, re.compile(re.escape(marker[:1]) or "(?!)")
        while True:
            cursor.forget()
            self._settled = cursor.offset
            if not (yield from cursor.peek()):
                return False
            if marker and (yield from cursor.peek_literal([marker])):
                return True
            self._write((yield from cursor.take_available(stop)) or cursor.take(1))

    def _read_marker(self) -> Reading[None]:
        cursor = self._cursor
        strays = _SURPLUS_CLOSERS if self._transcript.follows_call else _STRAYS
        if self.in_reasoning and (yield from cursor.peek_literal([THINK_CLOSE])):
            yield from self._close_reasoning()
        elif self._quoting.fence:
            if cursor.at_line_start and not self._fenced_opener:
                openers = (self.dialect.opener, "<tool_call>", "<function=")
                self._fenced_opener = yield from cursor.peek_literal(openers)
            self._write(cursor.take(1))
        elif cursor.at_line_start and (stray := (yield from cursor.peek_literal(strays))):
            self._stray(cursor.take(len(stray)))
        elif (opener := (yield from self._openers.peek(is_first=self._is_first))) is None:
            self._write(cursor.take(len((yield from cursor.peek()))))
        elif quoted := (yield from self._quoting.take_rest_of_span()):
            self._write(quoted)
        else:
            yield from self._read_block(opener)

    def _close_reasoning(self) -> Reading[None]:
        cursor = self._cursor
        closer = cursor.take(len(THINK_CLOSE))
        if self._quoting.is_in_span and (yield from cursor.peek()) == "`":
            self._write(closer)
            return
        self.in_reasoning, cursor.at_line_start = False, True
        self._quoting = Quoting(cursor)
        self._transcript.begin_section()

    def _read_block(self, opener: str) -> Reading[None]:
        cursor = self._cursor
        yield from cursor.peek(len(opener))
        reader = BlockReader(
            cursor,
            self._tools,
            self.dialect,
            in_reasoning=self.in_reasoning,
            exact=self._constrained != "nothing",
            preview=Preview(() if self.in_reasoning else self._previewed, self._transcript.add),
        )
        for draft in (yield from reader.read(opener)):
            if self.in_reasoning:
                self._write(draft.text)
                self._reasoned.append(draft)
            else:
                for event in draft.events(self._tools):
                    self._transcript.add(event)
        cursor.at_line_start = True  # another block may follow directly

    def _stray(self, marker: str) -> None:
        if not self._transcript.follows_call:
            self._write(marker)
        if not self.in_reasoning:
            message = "this belongs to no block; a call may have lost its opener"
            self._transcript.add(Diagnostic(Code.STRAY_MARKER, message, marker))

    def _settle_reasoned_calls(self) -> None:
        """A call in the reasoning was meant if the model then stopped with nothing else to say."""
        were_meant = not self._transcript.has_answer and not self._cursor.is_cut_short
        made: set[str] = set()
        for draft in self._reasoned:
            draft.note(Code.CALL_IN_REASONING, "the call was written inside the reasoning")
            events = [e for e in draft.events(self._tools) if not isinstance(e, Content)]
            if isinstance(call := events[0], Call):
                if were_meant and repr(call) not in made:
                    made.add(repr(call))
                else:
                    message = "a call inside the reasoning was taken as a rehearsal"
                    events = [Diagnostic(Code.REHEARSED_CALL, message, draft.text)]
            for event in events:
                self._transcript.add(event)

    @property
    def _is_first(self) -> bool:
        return not self.in_reasoning and not self._transcript.has_answer

    def _write(self, text: str) -> None:
        self._transcript.write(Reasoning if self.in_reasoning else Content, text)


def parse(
    text: str,
    tools: Toolbox,
    dialect: Dialect,
    *,
    starts_in_reasoning: bool = False,
    stopped: Stopped = "eos",
    constrained: Constrained = "nothing",
) -> Parsed:
    """Parse a whole turn."""
    parser = Parser(
        tools, dialect, starts_in_reasoning=starts_in_reasoning, constrained=constrained
    )
    return Parsed.of([*parser.feed(text), *parser.finish(stopped)])
