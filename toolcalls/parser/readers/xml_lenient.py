"""Reads an XML call that no grammar constrained, and repairs misspelled or missing tags."""

from callwright.toolcalls.events import Code
from callwright.toolcalls.parser.cursor import Cursor, Resumable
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
        self._call = RawCall(name=name)

    def read(self, opener: Tag) -> Resumable[RawCall]:
        """Consume a function whose opener comes next."""
        cursor, call = self._cursor, self._call
        self._take(opener, f"<function={self._name}>")
        call.is_closed = opener.text.endswith("/>")
        while not call.is_closed:
            before_gap = cursor.mark()
            yield from cursor.skip_space()
            first, tag = (yield from cursor.peek()), (yield from peek_tag(cursor))
            ends_reasoning = tag is not None and tag.text == THINK_CLOSE
            if first == "{" and not call.arguments:
                if (arguments := (yield from read_object(cursor, call))) is None:
                    return RawCall()
                call.arguments, call.is_closed = arguments, False
                call.note(Code.DRIFTED_TAG, "the arguments were JSON, not parameter tags")
            elif tag and not tag.is_wrapper and tag.closes_function(self._name):
                self._take(tag, "</function>")
                call.is_closed = not (yield from self._closed_too_soon())
            elif tag and (parameter := tag.parameter_name(self._schema.properties)):
                yield from self._read_parameter(tag, parameter)
            elif tag and self._is_surplus(tag, opener):
                call.note(Code.STRAY_MARKER, f"skipped {cursor.take(len(tag.text))!r}")
            elif not first or (tag and (tag.is_wrapper or tag.opens_call or ends_reasoning)):
                cursor.rewind(before_gap)
                call.note(Code.MISSING_CLOSER, "</function> was missing")
                break
            else:  # this may be a mangled parameter, and running the call without it is unsafe
                return RawCall()
        return call

    def _read_parameter(self, opener: Tag, parameter: str) -> Resumable[None]:
        cursor, call = self._cursor, self._call
        self._take(opener, f"<parameter={parameter}>")
        missing = self._schema.properties - {parameter, *call.arguments}
        value = ValueReader(cursor, self._tools, self._name, parameter, missing, self._in_reasoning)
        if parameter in call.arguments:
            call.note(Code.DUPLICATE_PARAMETER, f"kept the last value of {parameter!r}")
        call.arguments[parameter] = self._schema.typed(parameter, (yield from value.read()))
        closer = yield from peek_tag(cursor)
        call.ends_in_value = not (closer and closer.closes_parameter(parameter))
        if closer and not call.ends_in_value:
            self._take(closer, "</parameter>")
        else:
            call.note(Code.MISSING_CLOSER, "</parameter> was missing")

    def _closed_too_soon(self) -> Resumable[bool]:
        start = self._cursor.mark()
        yield from self._cursor.skip_space()
        has_more = (yield from self._cursor.peek_literal(["<parameter="])) is not None
        self._cursor.rewind(start)
        if has_more:
            self._call.note(Code.STRAY_MARKER, "skipped a </function> that came before a parameter")
        return has_more

    def _is_surplus(self, tag: Tag, opener: Tag) -> bool:
        if tag.is_closing:
            return not tag.is_wrapper and tag.text != THINK_CLOSE
        return tag == opener and not self._call.arguments

    def _take(self, tag: Tag, expected: str) -> None:
        self._cursor.take(len(tag.text))
        if tag.text != expected:
            self._call.note(Code.DRIFTED_TAG, f"read {tag.text!r} as {expected!r}")
