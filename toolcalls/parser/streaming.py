"""One incremental parser for reasoning, content and calls. docs/tool-calls.md has its rules."""

import re
from collections.abc import Collection, Iterable
from typing import Literal

from callwright.toolcalls.dialects import Dialect
from callwright.toolcalls.events import Code, Content, Diagnostic, Event, Parsed, Reasoning
from callwright.toolcalls.parser.blocks import BlockReader
from callwright.toolcalls.parser.cursor import Cursor, Resumable
from callwright.toolcalls.parser.event_buffer import EventBuffer
from callwright.toolcalls.parser.held_calls import HeldCalls
from callwright.toolcalls.parser.markdown import MarkdownState
from callwright.toolcalls.parser.openers import OpenerDetector
from callwright.toolcalls.parser.partial_calls import ArgumentStream
from callwright.toolcalls.parser.raw_call import RawCall, RawEvent
from callwright.toolcalls.parser.stops import StopFilter
from callwright.toolcalls.parser.tags import THINK_CLOSE, THINK_OPEN
from callwright.toolcalls.toolbox import Toolbox

Stopped = Literal["eos", "length"]
Constrained = Literal["nothing", "calls", "forced", "answer"]
"""What a grammar constrained: calls that the model chose to open, a forced call, or the answer."""

AFTER_REASONING = "\n\n"

_STRAYS = ("</tool_call>", "<parameter=")
_SURPLUS_CLOSERS = ("</tool_call>", "</function>", "</parameter>")
_FENCE_LINE = re.compile(r"^[ \t]*(?:`{3,}|~{3,})[\w+#-]*|^`+|`+$", re.MULTILINE)


class Parser:
    """Feed it one turn's text in any pieces, then finish it. No text makes it raise.

    `feed` is `scan`, which reads the syntax, then `validate`, which checks calls against their
    schemas. A client's schema can make validation slow, so the server does it on another thread.
    """

    def __init__(
        self,
        tools: Toolbox,
        dialect: Dialect,
        *,
        starts_in_reasoning: bool = False,
        prefill: str = "",
        constrained: Constrained = "nothing",
        previewed: Collection[str] = (),
        unknown_tools_as_calls: bool = False,
    ) -> None:
        """`prefill` is the start of the turn that the client wrote. It is read but not repeated.

        The arguments of constrained calls of the `previewed` tools are streamed as `PartialCall`s.
        `unknown_tools_as_calls` returns a call of an undeclared tool as a call, and not as content,
        if it stands in the dialect's own wrapper.
        """
        self._previewed = previewed if constrained != "nothing" else ()
        self._tools, self.dialect, self._constrained = tools, dialect, constrained
        self.in_reasoning, self._passes_unknown = starts_in_reasoning, unknown_tools_as_calls
        self._marker_offset: int | None = None
        self.length = len(prefill)  # of all the text so far
        self._cursor = Cursor()
        self._openers = OpenerDetector(self._cursor, tools, dialect)
        self._markdown = MarkdownState(self._cursor)
        self._events = EventBuffer()
        self._held = HeldCalls(tools, self._events)
        self._in_block = False
        self._block_tail = ""
        self._block_start = 0
        self._last_character = ""
        self._quotes_think = False  # whether the answer has an opening <think>
        self._fenced_opener: str | None = None
        self._settled = 0  # how much of the text has become events
        own = "" if dialect.opener[0] == "<" else re.escape(dialect.opener[0])
        self._special = re.compile(rf"<(?![<\s])|[`~\n{{\[{own}]")
        self._reading = self._read_turn()
        self._cursor.append(prefill)
        next(self._reading)
        self._events.discard_text(still_held=len(prefill) - self._settled)

    @property
    def undecided(self) -> int:
        """The length of the text held as a possible call that starts a line of the answer."""
        return 0 if self._marker_offset is None else self.length - self._marker_offset

    @property
    def is_settled(self) -> bool:
        """Whether all the text so far has been read, with none of it held for what may follow."""
        return self._settled == self.length

    @property
    def block_start(self) -> int | None:
        """Where the block of calls that is being read begins, among all the text so far."""
        return self._block_start if self._in_block else None

    @property
    def has_call(self) -> bool:
        return self._events.has_call

    def feed(self, text: str) -> list[Event]:
        return self.validate(self.scan(text))

    def finish(self, stopped: Stopped) -> list[Event]:
        return self.validate(self.scan_end(stopped == "length"))

    def stop_at(self, stops: StopFilter) -> None:
        """End the turn at a stop string in the answer, or at one that holds a call's closer."""
        self._events.stops = stops

    def may_stop_at(self, text: str) -> bool:
        """Whether a stop token with this text would stand in the answer, if it came next."""
        events = self._events
        if self._in_block:  # a lenient reader looks past the closer before it returns the call
            return not self.in_reasoning and self._has_closer() and bool(text.strip())
        is_markup = not text.strip() and (events.at_section_start or events.follows_call)
        is_call_due = self._constrained == "forced" and not events.has_call
        return not (
            self.in_reasoning or self.undecided or self._held.unclosed or is_markup or is_call_due
        )

    def scan(self, text: str) -> list[RawEvent]:
        self.length += len(text)
        if self._in_block and not self._has_closer():
            self._block_tail = self._block_tail[-len(self.dialect.closer) :] + text
        self._cursor.append(text)
        next(self._reading, None)
        return self._events.drain()

    def scan_end(self, is_at_limit: bool) -> list[RawEvent]:
        self._cursor.close(cut_short=is_at_limit)
        return self.scan("")

    def validate(self, events: Iterable[RawEvent]) -> list[Event]:
        """Expand each `RawCall` into its events. It may run while another thread scans."""
        expanded = (
            one.events(self._tools) if isinstance(one, RawCall) else [one] for one in events
        )
        return [event for some in expanded for event in some]

    def _read_turn(self) -> Resumable[None]:
        cursor, events = self._cursor, self._events
        space = yield from cursor.skip_space()
        if (yield from cursor.take_literal(THINK_OPEN)):
            self.in_reasoning, cursor.at_line_start = True, True
        if self.in_reasoning:
            events.begin_section()
        self._write(space)
        if self._constrained in ("forced", "answer"):
            yield from self._read_structured_start()

        self._settled = cursor.offset
        while not events.is_stopped and (first := (yield from cursor.peek())):
            cursor.forget()
            if text := (yield from cursor.take_available(self._special)):
                self._write(text)
            elif first in "`~":
                self._write((yield from self._markdown.take_run(first)))
            elif first == "\n":
                self._markdown.end_line()
                self._write(cursor.take(1))
            else:
                is_live = cursor.at_line_start and not (self.in_reasoning or self._markdown.fence)
                self._marker_offset = cursor.offset if is_live else None
                yield from self._read_marker()
                self._marker_offset = None
            self._settled = cursor.offset
            # A fenced call was only a quotation if the fence closed, or an answer followed it.
            if not self._markdown.fence and (first in "`~" or events.has_answer):
                self._fenced_opener = None

        self._held.release_unclosed()
        events.end(Reasoning if self.in_reasoning else Content)
        self._held.release_reasoning(is_cut_short=cursor.is_cut_short)
        if not cursor.is_cut_short:
            self._report_missing_call()

    def _read_structured_start(self) -> Resumable[None]:
        """With structured output, reasoning and the answer are plain text, whatever they hold."""
        cursor = self._cursor
        if self.in_reasoning and (yield from self._copy_until(THINK_CLOSE)):
            cursor.take(len(THINK_CLOSE))
            self.in_reasoning, cursor.at_line_start = False, True
            yield from cursor.take_literal(AFTER_REASONING)
            self._events.begin_section(keeps_space=self._constrained == "answer")
        headers = [self.dialect.begin_call("\\").partition("\\")[0]] if self._tools.names else []
        if self._constrained == "answer" and not (yield from cursor.peek_literal(headers)):
            yield from self._copy_until("")

    def _copy_until(self, marker: str) -> Resumable[bool]:
        """Emit plain text up to the marker, or to the end. Returns whether the marker came."""
        cursor, stop = self._cursor, re.compile(re.escape(marker[:1]) or "(?!)")
        while True:
            cursor.forget()
            self._settled = cursor.offset
            if self._events.is_stopped or not (yield from cursor.peek()):
                return False
            if marker and (yield from cursor.peek_literal([marker])):
                return True
            self._write((yield from cursor.take_available(stop)) or cursor.take(1))

    def _read_marker(self) -> Resumable[None]:
        cursor = self._cursor
        is_first = not (self.in_reasoning or self._events.has_answer or self._held.unclosed)
        strays = _SURPLUS_CLOSERS if self._events.follows_call or self._held.unclosed else _STRAYS
        if self.in_reasoning and (yield from cursor.peek_literal([THINK_CLOSE])):
            yield from self._close_reasoning()
        elif self._markdown.fence:
            if cursor.at_line_start and not self._fenced_opener:
                openers = (self.dialect.opener, "<tool_call>", "<function=")
                self._fenced_opener = yield from cursor.peek_literal(openers)
            self._write(cursor.take(1))
        elif not self.in_reasoning and (yield from cursor.peek_literal([THINK_OPEN, THINK_CLOSE])):
            yield from self._read_think_tag()
        elif cursor.at_line_start and (stray := (yield from cursor.take_literal(*strays))):
            self._stray(stray)
        elif (opener := (yield from self._openers.peek(starts_answer=is_first))) is None:
            self._write((yield from cursor.take_next()))
        elif quoted := (yield from self._markdown.take_rest_of_span()):
            self._write(quoted)
        else:
            yield from self._read_block(opener)

    def _close_reasoning(self) -> Resumable[None]:
        cursor = self._cursor
        closer = cursor.take(len(THINK_CLOSE))
        if self._markdown.span and (yield from cursor.peek()) == "`":
            self._write(closer)
            return
        self.in_reasoning, cursor.at_line_start = False, True
        self._markdown = MarkdownState(cursor)
        self._events.begin_section()

    def _read_think_tag(self) -> Resumable[None]:
        """In the answer, a `</think>` is dropped unless a sentence or a code span mentions it."""
        cursor, starts_line = self._cursor, self._cursor.at_line_start
        tag = yield from cursor.take_literal(THINK_OPEN, THINK_CLOSE)
        following, is_first = (yield from cursor.peek()), not self._events.has_answer
        ends_line = following in ("", "\r", "\n")
        is_glued = self._last_character not in " \t\"'(" and (ends_line or following.isalnum())
        is_quoted = tag == THINK_OPEN or self._quotes_think or self._markdown.span
        self._quotes_think = tag == THINK_OPEN
        if is_quoted or not (is_first or is_glued or (starts_line and following != " ")):
            self._write(tag)
            return
        if ends_line or is_first:
            self._events.drop_space()
        cursor.at_line_start = True
        self._events.add(Diagnostic(Code.STRAY_MARKER, "the reasoning had ended already", tag))

    def _read_block(self, opener: str) -> Resumable[None]:
        cursor, closer = self._cursor, self.dialect.closer
        is_exact = self._constrained != "nothing"
        # After a call that may have been abandoned, the whole call completes what was streamed.
        is_previewed = not self.in_reasoning and self._held.unclosed is None
        stream = ArgumentStream(self._previewed if is_previewed else (), self._events.add)
        reader = BlockReader(cursor, self._tools, self.dialect, stream, self.in_reasoning, is_exact)
        self._in_block, self._block_tail, self._block_start = True, "", cursor.offset
        calls = yield from reader.read(opener)
        self._in_block, cursor.at_line_start = False, True  # another block may follow directly
        is_closed = bool(closer) and calls[-1].text.endswith(closer)
        for call in calls:
            call.may_be_undeclared = self._passes_unknown and opener == self.dialect.opener
            call.is_constrained = is_exact
            if self.in_reasoning:
                self._write(call.text)
                self._held.in_reasoning.append(call)
            else:
                is_over = call.is_closed or call.is_cut_short or (is_closed and call is calls[-1])
                self._held.add(call, is_closed=is_over)
        stops = self._events.stops
        if stops and stops.is_active and is_closed and not self.in_reasoning:
            stops.found = stops.found or next((one for one in stops.strings if closer in one), None)

    def _has_closer(self) -> bool:
        return bool(self.dialect.closer) and self.dialect.closer in self._block_tail

    def _stray(self, marker: str) -> None:
        self._held.release_unclosed()
        if not self._events.follows_call:
            self._write(marker)
        if not self.in_reasoning:
            message = "this belongs to no block; a call may have lost its opener"
            self._events.add(Diagnostic(Code.STRAY_MARKER, message, marker))

    def _report_missing_call(self) -> None:
        """Explain a reply that a client could mistake for the model's final answer."""
        events, content = self._events, "".join(self._events.content).strip()
        if self._fenced_opener:
            message = "a call stands in a code fence that never closes, so it counts as quoted"
            events.add(Diagnostic(Code.UNCLOSED_FENCE, message, self._fenced_opener))
        elif self.in_reasoning and not events.has_call:
            message = "the model ended its turn inside the reasoning, so there is no answer"
            events.add(Diagnostic(Code.NO_ANSWER, message, ""))
        elif not events.has_call and self._constrained != "answer" and self._is_only_calls(content):
            message = "the answer is nothing but a call in Markdown code, so it counts as quoted"
            events.add(Diagnostic(Code.QUOTED_CALL, message, content))

    def _is_only_calls(self, quoted: str) -> bool:
        if not quoted.startswith(("`", "~~~")):
            return False
        text = _FENCE_LINE.sub("", quoted).strip()
        if not text.startswith(("<", "{", "[", self.dialect.opener)):
            return False
        parser = Parser(self._tools, self.dialect)
        wrapper = "" if text.startswith(("<", self.dialect.opener)) else "<tool_call>\n"
        kinds = set(map(type, parser.scan(wrapper + text) + parser.scan_end(False)))
        return RawCall in kinds and Content not in kinds

    def _write(self, text: str) -> None:
        if text.strip():
            self._held.release_unclosed()
        self._last_character = text[-1:] or self._last_character
        self._events.write(Reasoning if self.in_reasoning else Content, text)


def parse(
    text: str,
    tools: Toolbox,
    dialect: Dialect,
    *,
    starts_in_reasoning: bool = False,
    stopped: Stopped = "eos",
    constrained: Constrained = "nothing",
    unknown_tools_as_calls: bool = False,
) -> Parsed:
    """Parse a whole turn."""
    parser = Parser(
        tools,
        dialect,
        starts_in_reasoning=starts_in_reasoning,
        constrained=constrained,
        unknown_tools_as_calls=unknown_tools_as_calls,
    )
    return Parsed.of([*parser.feed(text), *parser.finish(stopped)])
