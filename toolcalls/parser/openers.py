"""Tells a marker that begins a call from one that is only named in prose."""

from callwright.toolcalls.dialects import Dialect
from callwright.toolcalls.parser.cursor import Cursor, Resumable
from callwright.toolcalls.parser.readers.json_calls import read_json_call
from callwright.toolcalls.parser.tags import THINK_CLOSE, Tag, peek_tag
from callwright.toolcalls.toolbox import Toolbox

_ANYWHERE = ("<tool_call", "<|tool_call", "<function", "<invoke ", "<=functions.")
_AT_LINE_START = ("<tool", "<func", "<=", "<:", "<fn", "<call")
_JSON_STARTS = ('{"name"', '{"arguments"', '[{"name"', '[{"arguments"')


class OpenerDetector:
    def __init__(self, cursor: Cursor, tools: Toolbox, dialect: Dialect) -> None:
        self._cursor, self._tools, self._dialect = cursor, tools, dialect
        self._anywhere = (dialect.opener, *_ANYWHERE, *(f"<={name}" for name in tools.names))
        self._at_line_start = (*self._anywhere, *_AT_LINE_START, *(f"<{n}" for n in tools.names))

    def peek(self, *, starts_answer: bool) -> Resumable[str | None]:
        """The opener of the block that comes next: "" if it has none, and None for prose."""
        cursor, start = self._cursor, self._cursor.mark()
        literals = self._at_line_start if start.at_line_start else self._anywhere
        literal = yield from cursor.peek_literal(literals)
        opener: str | None = None
        if literal == self._dialect.opener and callable(self._dialect.body):
            opener = literal if start.at_line_start else None
        elif literal:
            opener = yield from self._read_tag(start.at_line_start)
        elif start.at_line_start:
            opener = "" if (yield from self._is_bare_json(starts_answer)) else None
        cursor.rewind(start)
        return opener

    def _read_tag(self, at_line_start: bool) -> Resumable[str | None]:
        cursor = self._cursor
        tag = yield from peek_tag(cursor)
        if tag is None:
            return None
        cursor.take(len(tag.text))
        name = tag.function_name(self._tools)
        if not tag.opens_wrapper and name is None:
            yield from cursor.skip_space()
            is_wrapper = at_line_start and not tag.name and (yield from self._is_exact_json())
            return tag.text if is_wrapper else None

        gap = yield from cursor.skip_space()
        first = yield from cursor.peek()
        if name is None:
            is_set_off = at_line_start or "\n" in gap
            stands_alone = at_line_start and ("\n" in gap or not first)
            is_cut = not first and cursor.is_cut_short
            is_glued = not gap and first.isalpha()  # a sentence would have a space here
            if stands_alone or is_cut or is_glued or (yield from self._body_follows(is_set_off)):
                return tag.text
            return None
        if not first or tag.text.endswith("/>"):
            return "" if at_line_start and tag.name else None
        if first == "{":
            return "" if tag.name else None
        following = (yield from peek_tag(cursor)) if first == "<" else None
        if following and self._continues_function(tag, name, following):
            return ""
        return "" if at_line_start and "\n" in gap and tag.text.startswith("<function=") else None

    def _body_follows(self, is_set_off: bool) -> Resumable[bool]:
        cursor = self._cursor
        if (first := (yield from cursor.peek())) in ("{", "["):
            cursor.take(1)
            yield from cursor.skip_space()
            return is_set_off or (yield from cursor.peek()) in ('"', "'", "{", "")
        tag = yield from peek_tag(cursor)
        if tag is None:
            return False
        if is_set_off and (tag.is_closing or tag.says_parameter):
            return True
        return (first == "<" or is_set_off) and tag.function_name(self._tools) is not None

    def _continues_function(self, opener: Tag, name: str, following: Tag) -> bool:
        declared = self._tools.schema(self._tools.resolve(name)).properties
        if following.parameter_name(declared) or following.closes_wrapper:
            return True
        if opener.name is None:  # a tool named `summary` must not claim <summary></summary>
            return following.text == "</function>"
        return following.closes_function(name) or following.text == THINK_CLOSE

    def _is_bare_json(self, starts_answer: bool) -> Resumable[bool]:
        """With no marker, JSON is a call only as the whole answer, or before a closer."""
        cursor = self._cursor
        if not (yield from self._is_exact_json()):
            return False
        while True:
            yield from cursor.skip_space()
            if (separator := (yield from cursor.peek())) not in (",", "]"):
                break
            cursor.take(1)
            yield from cursor.skip_space()
            if separator == "," and not (yield from self._is_exact_json()):
                return False
        has_closer = (yield from cursor.peek_literal(["</tool_call>"])) is not None
        return has_closer or (starts_answer and not separator)

    def _is_exact_json(self) -> Resumable[bool]:
        """Whether a well-formed JSON call of a declared tool comes next. It may be taken."""
        cursor = self._cursor
        if not self._tools.names or not cursor.may_backtrack(cursor.mark()):
            return False
        if not (yield from cursor.peek_literal(_JSON_STARTS)):
            return False
        cursor.take((yield from cursor.peek()) == "[")
        call = yield from read_json_call(cursor)
        return not call.repairs and self._tools.resolve(call.name or "") is not None
