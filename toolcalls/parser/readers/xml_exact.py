"""Reads an XML call that a grammar shaped. It must end each value just where the grammar did.

A value ends at a line that is `</parameter>` alone. Free text has two more rules, so that it can
hold any markup: a line that opens a parameter claims the next closing line, and a closing line
counts only if a tag follows it.
"""

import contextlib
import re
from collections.abc import Callable, Sequence
from typing import Any

from callwright.toolcalls.parser.cursor import Cursor, Reading
from callwright.toolcalls.parser.preview import Preview
from callwright.toolcalls.parser.raw_call import RawCall
from callwright.toolcalls.schema.document import DanglingReferenceError, Schema
from callwright.toolcalls.schema.shapes import Shape, Shapes
from callwright.toolcalls.toolbox import Toolbox

OPEN_FUNCTION, CLOSE_FUNCTION = "<function=", "</function>"
OPEN_PARAMETER, CLOSE_PARAMETER = "<parameter=", "</parameter>\n"
OPENING_LINE = r"<parameter=[^<>\n]*>\n"

_LINE_END = re.compile("\n")


def is_free_text(shapes: Shapes, roots: Sequence[Shape], name: str) -> bool:
    """Whether the parameter takes any text, in every form of the arguments that has it."""
    members = (shapes.of(root.member(name)) for root in roots)
    return all(any(shape.is_any_text for shape in member) for member in members if member)


def read_exact_call(cursor: Cursor, tools: Toolbox, preview: Preview) -> Reading[RawCall | None]:
    """Consume a function. If it departs from the grammar's syntax, consume nothing."""
    start = cursor.mark()
    written = yield from _read_opener(cursor, OPEN_FUNCTION)
    if written and (name := tools.resolve(written)) and cursor.may_look_far(start):
        preview.begin(name)
        arguments = yield from _read_arguments(cursor, tools.schema(name), preview)
        if arguments is not None:
            return RawCall(name=written, arguments=arguments, is_closed=True)
        yield from _take_line(cursor)
        if cursor.is_cut_at_end:  # what a lenient reader took for its end could be inside a value
            return RawCall(name=written, is_cut_short=True)
    cursor.rewind(start)
    return None


def _read_arguments(
    cursor: Cursor, schema: Schema, preview: Preview
) -> Reading[dict[str, Any] | None]:
    shapes = Shapes(schema, judges_overlap=False)
    texts: dict[str, str] = {}
    try:
        with schema.briefly():
            roots = shapes.of([schema.root])
        while not (yield from cursor.peek_literal([CLOSE_FUNCTION])):
            if (key := (yield from _read_opener(cursor, OPEN_PARAMETER))) is None:
                return None
            with schema.briefly():
                is_named = any(key in root.names for root in roots)
                is_free = is_named and is_free_text(shapes, roots, key)
            preview.key(key)
            is_text = schema.types_of(key) == {"string"}
            text = yield from _read_value(cursor, is_free, preview.text if is_text else None)
            if text is None:
                return None
            texts[key] = text
            preview.end_value(schema.typed(key, text))
    except (DanglingReferenceError, RecursionError, TimeoutError):
        return None  # no grammar is made from such a schema
    cursor.take(len(CLOSE_FUNCTION))
    return _typed(schema, roots, texts)


def _read_opener(cursor: Cursor, opener: str) -> Reading[str | None]:
    if not (yield from cursor.peek_literal([opener])):
        return None
    line = yield from _take_line(cursor)
    return line[len(opener) : -2] if line.endswith(">\n") else None


def _read_value(
    cursor: Cursor, is_free: bool, show: Callable[[str], None] | None
) -> Reading[str | None]:
    lines: list[str] = []
    depth = 0
    while line := (yield from _take_line(cursor)):
        if not is_free:
            is_end = line == CLOSE_PARAMETER and bool(lines)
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


def _take_line(cursor: Cursor) -> Reading[str]:
    text = yield from cursor.take_before(_LINE_END)
    return text + cursor.take(len((yield from cursor.peek())))


def _typed(schema: Schema, roots: Sequence[Shape], texts: dict[str, str]) -> dict[str, Any]:
    """`7` may have passed as a string or as a number, so take a reading that the schema allows."""
    likeliest = {key: schema.typed(key, text) for key, text in texts.items()}
    if schema.fits(likeliest, [schema.root]):
        return likeliest

    def fitting(root: Shape, key: str) -> Any:
        readings = schema.readings(key, texts[key])
        return next((one for one in readings if schema.fits(one, root.member(key))), readings[0])

    candidates = ({key: fitting(root, key) for key in texts} for root in roots)
    with contextlib.suppress(TimeoutError), schema.briefly():
        return next((one for one in candidates if schema.fits(one, [schema.root])), likeliest)
    return likeliest
