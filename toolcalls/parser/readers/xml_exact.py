"""Reads an XML call that a grammar constrained, ending each value exactly where the grammar did.

A value ends at a line that is `</parameter>` alone. An unrestricted string can hold such lines
too, by two more rules: opening and closing lines inside it pair up, and a closing line ends the
value only if a tag follows it.
"""

import contextlib
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

from callwright.toolcalls.parser.cursor import Cursor, Resumable
from callwright.toolcalls.parser.partial_calls import ArgumentStream
from callwright.toolcalls.parser.raw_call import RawCall
from callwright.toolcalls.schema.document import Schema
from callwright.toolcalls.schema.repair import ArgumentRepair
from callwright.toolcalls.schema.variants import Variant, Variants
from callwright.toolcalls.toolbox import Toolbox

OPEN_FUNCTION, CLOSE_FUNCTION = "<function=", "</function>"
OPEN_PARAMETER, CLOSE_PARAMETER = "<parameter=", "</parameter>\n"
OPENING_LINE = r"<parameter=[^<>\n]*>\n"

_LINE_END = re.compile("\n")


def is_free_text(variants: Variants, roots: Sequence[Variant], name: str) -> bool:
    """Whether the parameter takes any text, in every form of the arguments that has it."""
    members = (variants.of(root.member(name)) for root in roots)
    return all(any(variant.is_any_text for variant in member) for member in members if member)


def read_exact(
    cursor: Cursor, tools: Toolbox, opener: str, stream: ArgumentStream
) -> Resumable[RawCall | None]:
    """Consume a function. If it departs from the grammar's syntax, consume nothing.

    The dialect's `opener` in place of a parameter ends the function, unclosed.
    """
    start = cursor.mark()
    written = yield from _read_opener(cursor, OPEN_FUNCTION)
    if written and (name := tools.resolve(written)) and cursor.may_backtrack(start):
        stream.begin(name)
        if typed := (yield from _read_arguments(cursor, tools.schema(name), opener, stream)):
            call = RawCall(name=written, typed_arguments=typed)
            call.is_closed = bool((yield from cursor.take_literal(CLOSE_FUNCTION)))
            return call
        yield from _take_line(cursor)
        if cursor.is_cut_at_end:  # the lenient reader could mistake part of a value for the end
            return RawCall(name=written, is_cut_short=True)
    cursor.rewind(start)
    return None


def _read_arguments(
    cursor: Cursor, schema: Schema, opener: str, stream: ArgumentStream
) -> Resumable[Callable[[], dict[str, Any]] | None]:
    variants = Variants(schema, checks_overlap=False)
    texts: dict[str, str] = {}
    try:
        with schema.time_limited():
            roots = variants.of([schema.root])
        while not (yield from cursor.peek_literal([CLOSE_FUNCTION, opener])):
            if (key := (yield from _read_opener(cursor, OPEN_PARAMETER))) is None:
                return None
            with schema.time_limited():
                is_named = any(key in root.names for root in roots)
                is_free = is_named and is_free_text(variants, roots, key)
            stream.key(key)
            is_text = stream.is_active and schema.types_of(key) == {"string"}
            text = yield from _read_value(cursor, is_free, stream.text if is_text else None)
            if text is None:
                return None
            texts[key] = text
            if stream.is_active:
                stream.end_value(schema.typed(key, text))
    except (RecursionError, TimeoutError):
        return None  # no grammar is made from such a schema
    return functools.partial(_typed, schema, roots, texts)


def _read_opener(cursor: Cursor, opener: str) -> Resumable[str | None]:
    if not (yield from cursor.peek_literal([opener])):
        return None
    line = yield from _take_line(cursor)
    return line[len(opener) : -2] if line.endswith(">\n") else None


def _read_value(
    cursor: Cursor, is_free: bool, show: Callable[[str], None] | None
) -> Resumable[str | None]:
    lines: list[str] = []
    depth = 0
    while line := (yield from _take_line(cursor)):
        if not is_free:
            is_end = line == CLOSE_PARAMETER
        else:
            is_end = line == CLOSE_PARAMETER and not depth and (yield from cursor.peek()) == "<"
            depth += bool(re.fullmatch(OPENING_LINE, line))
            depth -= line == CLOSE_PARAMETER and depth > 0
        if is_end:
            return "".join(lines)[:-1]
        if show:
            show("\n" * bool(lines) + line.removesuffix("\n"))  # the last newline is markup
        lines.append(line)
    return None


def _take_line(cursor: Cursor) -> Resumable[str]:
    return (yield from cursor.take_before(_LINE_END)) + (yield from cursor.take_next())


def _typed(schema: Schema, roots: Sequence[Variant], texts: dict[str, str]) -> dict[str, Any]:
    """The grammar may have admitted `7` as a string or as a number. Choose types that validate."""
    likeliest = {key: schema.typed(key, text) for key, text in texts.items()}
    if schema.fits(likeliest, [schema.root]):
        return likeliest

    def fitting(root: Variant, key: str) -> Any:
        readings = schema.readings(key, texts[key])
        return next((one for one in readings if schema.fits(one, root.member(key))), readings[0])

    repair = ArgumentRepair(schema, drops_blanks=True, unquotes_scalars=False)
    candidates = ({key: fitting(root, key) for key in texts} for root in roots)
    with contextlib.suppress(TimeoutError), schema.time_limited():
        valid = (one for one in candidates if schema.fits(repair.of(one).value, [schema.root]))
        return next(valid, likeliest)
    return likeliest
