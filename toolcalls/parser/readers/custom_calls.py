"""Reads a block of a dialect that brings its own reader."""

import re
from collections.abc import Callable, Sequence

from callwright.toolcalls.events import Call
from callwright.toolcalls.json_text import write_json
from callwright.toolcalls.parser.cursor import Cursor, Reading
from callwright.toolcalls.parser.raw_call import RawCall


def read_custom_calls(
    cursor: Cursor, read_body: Callable[[str], Sequence[Call]], closer: str
) -> Reading[tuple[list[RawCall], bool]]:
    """Consume the body and its closer. Also returns whether the closer came."""
    start, is_closed = cursor.mark(), False
    stop = re.compile(re.escape(closer[:1]) or r"(?!)")
    while not is_closed and (yield from cursor.peek()):
        yield from cursor.take_before(stop)
        if not (is_closed := bool((yield from cursor.peek_literal([closer])))):
            cursor.take(len((yield from cursor.peek())))
    try:
        calls = read_body(cursor.since(start))
        write_json([call.arguments for call in calls])
    except Exception:  # whatever a dialect's reader raises, no text may make the parser raise
        calls = []
    if is_closed:
        cursor.take(len(closer))
    elif cursor.is_cut_short:
        calls = []
    drafts = [RawCall(name=call.name, arguments=call.arguments, is_closed=True) for call in calls]
    return drafts, is_closed
