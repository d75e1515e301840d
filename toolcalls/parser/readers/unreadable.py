"""Finds the end of a call that cannot be read, so that it costs no other."""

import enum
import re

from callwright.toolcalls.dialects import Dialect
from callwright.toolcalls.parser.cursor import Cursor, Mark, Reading
from callwright.toolcalls.parser.tags import THINK_CLOSE, Tag, peek_tag

_TAG_START = re.compile("<")


class Reached(enum.Enum):
    NEXT_CALL = enum.auto()
    END_OF_BLOCK = enum.auto()
    END_OF_TEXT = enum.auto()


def skip_unreadable(
    cursor: Cursor, start: Mark, dialect: Dialect, *, in_reasoning: bool
) -> Reading[Reached]:
    """`start` is where the call began."""
    # A string that never closed has run on through the blocks after it.
    if cursor.may_look_far(start) and not _was_cut_in(cursor, start, dialect):
        cursor.rewind(start)
    may_be_in_value = False
    while (yield from cursor.take_before(_TAG_START)) or (yield from cursor.peek()):
        tag = (yield from peek_tag(cursor)) or Tag.of("")
        if tag.closes_wrapper:
            cursor.take(len(tag.text))
            return Reached.END_OF_BLOCK
        if tag.text == THINK_CLOSE and in_reasoning:
            return Reached.END_OF_BLOCK
        if tag.opens_call and cursor.at_line_start and cursor.offset > start.offset:
            if tag.is_wrapper:
                return Reached.END_OF_BLOCK
            if not may_be_in_value:
                return Reached.NEXT_CALL
        may_be_in_value |= tag.says_parameter
        cursor.take(1)
    return Reached.END_OF_TEXT


def _was_cut_in(cursor: Cursor, start: Mark, dialect: Dialect) -> bool:
    """Whether the token limit came inside this call, with no later block begun."""
    boundary = f"\n{dialect.closer or dialect.opener}"
    return cursor.is_cut_at_end and boundary not in cursor.since(start)
