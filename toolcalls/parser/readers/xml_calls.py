"""Reads a call that is written as a function tag and its parameters."""

from callwright.toolcalls.events import Code
from callwright.toolcalls.parser.cursor import Cursor, Reading
from callwright.toolcalls.parser.raw_call import RawCall
from callwright.toolcalls.parser.readers.json_calls import read_object
from callwright.toolcalls.parser.readers.xml_value import ValueReader
from callwright.toolcalls.parser.tags import THINK_CLOSE, Tag, peek_tag
from callwright.toolcalls.toolbox import Toolbox


class XmlCallReader:
    def __init__(self, cursor: Cursor, tools: Toolbox, name: str, in_reasoning: bool) -> None:
        self._cursor, self._tools, self._name = cursor, tools, name
        self._in_reasoning = in_reasoning
        self._schema = tools.schema(tools.resolve(name))
        self._draft = RawCall(name=name)

    def read(self, opener: Tag) -> Reading[RawCall]:
        """Consume a function whose opener comes next."""
        cursor, draft = self._cursor, self._draft
        self._take(opener, f"<function={self._name}>")
        draft.is_closed = opener.text.endswith("/>")
        while not draft.is_closed:
            before_gap = cursor.mark()
            yield from cursor.skip_space()
            first, tag = (yield from cursor.peek()), (yield from peek_tag(cursor))
            if first == "{" and not draft.arguments:
                if (arguments := (yield from read_object(cursor, draft))) is None:
                    return RawCall()
                draft.arguments, draft.is_closed = arguments, False
                draft.note(Code.DRIFTED_TAG, "the arguments were JSON, not parameter tags")
            elif tag and not tag.is_wrapper and tag.closes_function(self._name):
                self._take(tag, "</function>")
                draft.is_closed = not (yield from self._closed_too_soon())
            elif tag and (parameter := tag.parameter_name(self._schema.properties)):
                yield from self._read_parameter(tag, parameter)
            elif tag and self._is_surplus(tag, opener):
                draft.note(Code.STRAY_MARKER, f"skipped {cursor.take(len(tag.text))!r}")
            elif not first or (
                tag and (tag.is_wrapper or tag.opens_call or tag.text == THINK_CLOSE)
            ):
                cursor.rewind(before_gap)
                draft.note(Code.MISSING_CLOSER, "</function> was missing")
                break
            else:
                return (
                    RawCall()
                )  # this may be a mangled parameter, and a call without it could harm
        return draft

    def _read_parameter(self, opener: Tag, parameter: str) -> Reading[None]:
        cursor, draft = self._cursor, self._draft
        self._take(opener, f"<parameter={parameter}>")
        awaited = self._schema.properties - {parameter, *draft.arguments}
        value = ValueReader(cursor, self._tools, self._name, parameter, awaited, self._in_reasoning)
        if parameter in draft.arguments:
            draft.note(Code.DUPLICATE_PARAMETER, f"kept the last value of {parameter!r}")
        draft.arguments[parameter] = self._schema.typed(parameter, (yield from value.read()))
        closer = yield from peek_tag(cursor)
        if closer and closer.closes_parameter(parameter):
            self._take(closer, "</parameter>")
        else:
            draft.note(Code.MISSING_CLOSER, "</parameter> was missing")

    def _closed_too_soon(self) -> Reading[bool]:
        start = self._cursor.mark()
        yield from self._cursor.skip_space()
        has_more = (yield from self._cursor.peek_literal(["<parameter="])) is not None
        self._cursor.rewind(start)
        if has_more:
            self._draft.note(
                Code.STRAY_MARKER, "skipped a </function> that came before a parameter"
            )
        return has_more

    def _is_surplus(self, tag: Tag, opener: Tag) -> bool:
        if tag.is_closing:
            return not tag.is_wrapper and tag.text != THINK_CLOSE
        return tag == opener and not self._draft.arguments

    def _take(self, tag: Tag, expected: str) -> None:
        self._cursor.take(len(tag.text))
        if tag.text != expected:
            self._draft.note(Code.DRIFTED_TAG, f"read {tag.text!r} as {expected!r}")
