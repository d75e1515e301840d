"""Finds where the value of an unconstrained XML parameter ends.

Values are raw text and may hold any markup, so a closing tag ends one only if what follows fits
the call's structure. Any other place where it could end is a candidate. The likeliest candidate
is used only if no certain end is found, so a parse that needs no repair always wins.
"""

import enum
import re
from collections.abc import Collection
from typing import NamedTuple

from callwright.toolcalls.parser.cursor import Cursor, Mark, Resumable
from callwright.toolcalls.parser.tags import THINK_CLOSE, Tag, peek_tag
from callwright.toolcalls.toolbox import Toolbox

_TAG_START = re.compile(r"<(?![<\s])")
_FENCE = re.compile(r"^[ \t]*```", re.MULTILINE)
_MOST_CLOSERS = 8
_MOST_PROSE = 256  # characters of prose after a whole call, before that call is taken to be over


class _Lookahead(NamedTuple):
    """What comes after a closing tag: more closers, and then something else."""

    closers: list[Tag]
    is_end: bool = False
    is_call: bool = False
    is_parameter: bool = False


class _EndKind(enum.IntEnum):
    """Kinds of candidate end, from the least likely to the most."""

    CLOSER_THEN_PROSE = enum.auto()
    UNBALANCED = enum.auto()
    FUNCTION_CLOSES = enum.auto()
    NEXT_PARAMETER_BEGINS = enum.auto()
    CALL_CLOSES = enum.auto()


class ValueReader:
    def __init__(
        self,
        cursor: Cursor,
        tools: Toolbox,
        function: str,
        parameter: str,
        missing: Collection[str],
        in_reasoning: bool,
    ) -> None:
        """`missing` names the declared parameters that the call has not given yet."""
        self._cursor, self._tools = cursor, tools
        self._function, self._parameter, self._missing = function, parameter, missing
        self._in_reasoning = in_reasoning
        self._start = cursor.mark()
        self._is_inline = False  # whether the value starts on its opener's line
        self._candidate: tuple[_EndKind, Mark] | None = None
        self._has_closed = False  # whether the call seemed to end at some point
        self._deadline: int | None = None
        # A value may quote a call. Each opener inside it then pairs with a later closer.
        self._inner_parameters = 0
        self._inner_opener: Mark | None = None
        self._inner_is_declared = False

    def read(self) -> Resumable[str]:
        """Consume the value, and stop before its closer if it has one."""
        cursor = self._cursor
        self._is_inline = (yield from cursor.peek()) not in ("\n", "\r")
        end = None
        while end is None:
            took_text = yield from cursor.take_available(_TAG_START)
            if self._deadline is not None and cursor.offset > self._deadline:
                end = self._best_end(cursor.mark())
            elif not took_text and (yield from cursor.peek()):
                end = yield from self._consider_tag()
            elif not took_text:
                # When the limit cuts an open call, any candidate end may be part of the value.
                is_open = cursor.is_cut_short and not self._has_closed
                end = cursor.mark() if is_open else self._best_end(cursor.mark())
        cursor.rewind(end)
        return _trim(cursor.since(self._start))

    def _consider_tag(self) -> Resumable[Mark | None]:
        cursor, here = self._cursor, self._cursor.mark()
        tag = yield from peek_tag(cursor)
        cursor.take(len(tag.text) if tag else 1)
        if tag is None:
            return None
        if tag.text == THINK_CLOSE and self._in_reasoning and here.at_line_start:
            self._candidate = _EndKind.CALL_CLOSES, self._best_end(here)
            self._deadline = self._deadline or cursor.offset + _MOST_PROSE
            self._has_closed = True
        # A real tag starts its line, unless the whole parameter is written on one line.
        is_aligned = here.at_line_start or self._is_inline
        # Within a line, </title> is more likely a page's own than the end of the `title` parameter.
        if tag.closes_parameter(self._parameter) and (is_aligned or tag.says_parameter):
            if self._is_certain_end(here, (yield from self._look_ahead(is_aligned)), is_aligned):
                return here
        elif tag.closes_function(self._function):
            self._note_function_closer(tag, here, (yield from self._look_ahead(False)), is_aligned)
        elif is_aligned and not tag.is_closing:
            self._note_opener(tag, here)
        if self._candidate and not cursor.may_backtrack(self._start):
            return self._best_end(here)
        return None

    def _is_certain_end(self, here: Mark, after: _Lookahead, is_aligned: bool) -> bool:
        in_next_call = self._has_closed and self._inner_is_declared
        if self._inner_parameters or in_next_call:
            self._inner_parameters = max(0, self._inner_parameters - 1)
            if after.is_parameter and not self._inner_opener:
                self._propose(_EndKind.NEXT_PARAMETER_BEGINS, here)
            elif after.is_end or after.is_call or (after.closers and not self._inner_opener):
                self._propose(_EndKind.UNBALANCED, self._next_call_or(here))
            return False
        closes_function = any(tag.closes_function(self._function) for tag in after.closers)
        is_whole = len(after.closers) > 1 and any(tag.closes_wrapper for tag in after.closers)
        if after.is_end or after.is_parameter or (is_whole and after.is_call):
            return True
        if after.is_call or (closes_function and (is_aligned or is_whole)):
            self._propose(_EndKind.CALL_CLOSES, here)
            if is_whole and not self._has_closed and not self._is_in_fence():
                self._deadline = self._cursor.offset + _MOST_PROSE
            self._has_closed = True
        elif here.at_line_start:
            self._propose(_EndKind.CLOSER_THEN_PROSE, here)
        return False

    def _note_function_closer(
        self, tag: Tag, here: Mark, after: _Lookahead, is_aligned: bool
    ) -> None:
        is_last = after.is_end or after.is_call
        if self._inner_opener:
            if is_last:
                self._propose(_EndKind.UNBALANCED, self._next_call_or(here))
            if not after.closers:
                self._inner_opener, self._inner_is_declared = None, False
        elif is_last or is_aligned:
            if not (self._candidate and self._candidate[0] is _EndKind.UNBALANCED):
                self._propose(_EndKind.FUNCTION_CLOSES, here)
            self._has_closed |= tag.closes_wrapper and is_last

    def _note_opener(self, tag: Tag, here: Mark) -> None:
        if tag.keyword == "parameter" and tag.name and not tag.text.endswith("/>"):
            if tag.name in self._missing and not self._inner_opener:
                self._propose(_EndKind.NEXT_PARAMETER_BEGINS, here)
            self._inner_parameters += 1
        elif tag.opens_call:
            self._inner_opener = self._inner_opener or here
            self._inner_is_declared = bool(tag.name and self._tools.resolve(tag.name))

    def _is_in_fence(self) -> bool:
        return len(_FENCE.findall(self._cursor.since(self._start))) % 2 == 1

    def _next_call_or(self, otherwise: Mark) -> Mark:
        """If nothing closes the value, it ends where a call of a declared tool begins in it."""
        return self._inner_opener if self._inner_opener and self._inner_is_declared else otherwise

    def _look_ahead(self, is_aligned: bool) -> Resumable[_Lookahead]:
        cursor, start = self._cursor, self._cursor.mark()
        closers: list[Tag] = []
        while True:
            gap = yield from cursor.skip_space()
            tag = yield from peek_tag(cursor)
            if tag is None or len(closers) == _MOST_CLOSERS:
                break
            if not tag.text.startswith("</") and tag.text != "<function>":
                break
            if tag.text == THINK_CLOSE or tag.closes_parameter(self._parameter):
                break
            cursor.take(len(tag.text))
            closers.append(tag)
        ahead = yield from cursor.peek(len(tag.text) + 1 if tag and tag.is_unfinished else 1)
        cursor.rewind(start)

        if tag is None:
            return _Lookahead(closers, is_end=not ahead)
        if tag.is_unfinished and ahead == tag.text and not tag.is_closing:
            return _Lookahead(closers, is_end=True)
        is_set_off = bool(closers) or is_aligned or "\n" in gap
        name = None if closers else tag.parameter_name(self._missing)
        return _Lookahead(
            closers,
            is_end=self._in_reasoning and tag.text == THINK_CLOSE,
            is_call=tag.opens_call and is_set_off,
            is_parameter=name in self._missing or (name is not None and is_set_off),
        )

    def _propose(self, kind: _EndKind, end: Mark) -> None:
        if self._candidate is None or kind > self._candidate[0]:
            self._candidate = kind, end

    def _best_end(self, otherwise: Mark) -> Mark:
        return self._candidate[1] if self._candidate else otherwise


def _trim(text: str) -> str:
    """One newline at each end belongs to the markup."""
    newline = "\r\n" if text.startswith("\r\n") else "\n"
    return text.removeprefix(newline).removesuffix(newline)
