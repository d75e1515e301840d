"""Says where in a reply the next token will stand, for processors that ask."""

import codecs
import re
from collections.abc import Callable

from callwright.sampling.context import Phase
from callwright.toolcalls.parser.streaming import Parser

_XML_TAG = re.compile(r"<function=[^>\n]*>?|<parameter=[^>\n]*>\n|\n</parameter>")
_JSON_TOKEN = re.compile(r""""(?:[^"\\]|\\.?)*(")?|[][{}:,]""", re.DOTALL)


class PhaseTracker:
    """It has a parser of its own, so that it is the same with a server and without."""

    def __init__(self, new_parser: Callable[[], Parser]) -> None:
        self._parser = parser = new_parser()
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._text = " " * parser.length  # stands in for a prefill
        self._read = _phase_in_xml if parser.dialect.body == "xml" else _phase_in_json

    def push(self, data: bytes) -> None:
        self._text += (text := self._decoder.decode(data))
        self._parser.scan(text)

    @property
    def phase(self) -> Phase:
        parser, dialect = self._parser, self._parser.dialect
        if parser.in_reasoning:
            return Phase.REASONING
        if parser.block_start is None:
            held = self._text[len(self._text) - parser.undecided :]
            return Phase.CALL if held.startswith(dialect.opener) else Phase.PROSE
        block = self._text[parser.block_start :]
        phase = self._read(block.removeprefix(dialect.opener))
        is_over = phase == Phase.CALL and block.rstrip().endswith(dialect.closer or "]")
        return Phase.PROSE if is_over else phase


def _phase_in_xml(block: str) -> Phase:
    phase = Phase.CALL
    for tag in _XML_TAG.findall(block):
        if phase == Phase.VALUE:
            phase = Phase.CALL if tag.startswith("\n") else phase
        elif tag.startswith("<parameter"):
            phase = Phase.VALUE
        else:
            phase = Phase.NAME if tag.startswith("<function") and tag[-1] != ">" else Phase.CALL
    return phase


def _phase_in_json(block: str) -> Phase:
    """`keys` has, for each open bracket, the key whose value is being written, if any."""
    keys: list[str | None] = []
    last, is_in_string = "", False
    for found in _JSON_TOKEN.finditer(block.lstrip().removeprefix("[")):
        token = found[0]
        is_in_string = token[0] == '"' and not found[1]
        if token in "{[":
            keys.append(None)
        elif token in "}]":
            del keys[-1:]
        elif token in ":," and keys:
            keys[-1] = last if token == ":" else None
        last = token
    if keys == ['"name"'] and (is_in_string or last == ":"):
        return Phase.NAME
    return Phase.VALUE if keys[:1] == ['"arguments"'] and any(keys[1:2]) else Phase.CALL
