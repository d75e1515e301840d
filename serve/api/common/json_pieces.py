"""Reads and writes JSON of any size, while giving the `json` module only a little at a time.

That module holds the GIL until it returns, which for a large body or reply would stop the engine.
"""

import itertools
import json
import math
import re
from collections.abc import Iterable, Iterator
from typing import Any

from callwright.serve.offload import yield_point, yielding

PIECE = 1 << 15  # characters; `json` takes about a millisecond for this many
_MAX_DIGITS = 308  # any integer of this length is also a finite float
_SMALL_VALUES, _CHARACTERS_PER_VALUE, _RUN = 4096, 32, 256
_SPACE = re.compile(r"[ \t\n\r]*")
# Part of a string. It never ends inside an escape, or between the halves of a surrogate pair.
_STRING_PART = re.compile(
    r'(?:[^"\\]{1,64}|(?:\\u[dD][89abAB]\w\w(?=\\u[dD][c-fC-F]))?\\(?:u\w{4}|.)){0,256}', re.S
)
_DECODER = json.JSONDecoder(
    parse_int=lambda digits: int(digits) if len(digits) <= _MAX_DIGITS else math.inf
)
# Write ASCII: text can hold a lone surrogate, and some clients split lines at U+2028.
_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


def slices(text: str) -> Iterator[str]:
    return yielding(text[start : start + PIECE] for start in range(0, len(text), PIECE))


def read_pieces(pieces: Iterable[str]) -> Any:
    """Like `json.loads` of the joined pieces, but an integer too long for a float is inf."""
    return _Reader(iter(pieces)).document()


class _Reader:
    """`json` reads whatever fits in a sliding window. This puts larger values together."""

    def __init__(self, pieces: Iterator[str]) -> None:
        self._pieces, self._is_last = pieces, False
        self._window, self._at = "", 0
        self._passed = 0  # how many characters precede the window

    def document(self) -> Any:
        try:
            value = self._value()
            if self._peek():
                raise self._error("Extra data")
        except json.JSONDecodeError as error:
            cause = error.msg.removesuffix(" at")
            raise ValueError(f"{cause} at character {self._passed + error.pos}") from None
        return value

    def _value(self) -> Any:
        first = self._peek()
        try:
            value, self._at = _DECODER.raw_decode(self._window, self._at)
        except json.JSONDecodeError:
            if self._is_last or first not in '[{"':
                raise
        else:
            return value
        self._at += 1
        if first == '"':
            return "".join(self._string_parts())
        if first == "[":
            return [item for run in self._runs("[", "]") for item in run]
        return {key: item for run in self._runs("{", "}") for key, item in run.items()}

    def _runs(self, opener: str, closer: str) -> Iterator[Any]:
        """The members of an array or an object, as a series of shorter arrays or objects."""
        tried, has_more = None, self._peek() != closer
        while has_more:
            run = self._up_to_last_comma(opener, closer) if tried != self._passed else None
            tried = self._passed
            yield run or ([self._value()] if opener == "[" else {self._key(): self._value()})
            if has_more := self._peek() != closer:
                self._expect(",")
        self._at += 1

    def _up_to_last_comma(self, opener: str, closer: str) -> Any:
        """Many members at once. This parses only if the window's last comma lies between two."""
        end = max(self._window.rfind(","), self._at)
        try:
            run = _DECODER.decode(opener + self._window[self._at : end] + closer)
        except json.JSONDecodeError:
            return None
        self._at = end if run else self._at
        return run

    def _key(self) -> Any:
        if self._peek() != '"':
            raise self._error("Expecting property name enclosed in double quotes")
        key = self._value()
        self._expect(":")
        return key

    def _string_parts(self) -> Iterator[str]:
        while (part := _STRING_PART.match(self._window, self._at)) and part[0]:
            try:
                yield _DECODER.decode(f'"{part[0]}"')
            except json.JSONDecodeError as error:
                raise self._error(error.msg, error.pos - 1) from None
            self._at = part.end()
            self._fill()
        self._expect('"')

    def _expect(self, mark: str) -> None:
        if self._peek() != mark:
            raise self._error(f"Expecting {mark!r} delimiter")
        self._at += 1

    def _peek(self) -> str:
        """The next character that is not white space, or nothing at the end."""
        self._fill()
        while (space := _SPACE.match(self._window, self._at)) and space[0]:
            self._at = space.end()
            self._fill()
        return self._window[self._at : self._at + 1]

    def _fill(self) -> None:
        yield_point()
        while len(self._window) - self._at <= PIECE and not self._is_last:
            piece = next(self._pieces, None)
            self._is_last, self._passed = piece is None, self._passed + self._at
            self._window, self._at = self._window[self._at :] + (piece or ""), 0

    def _error(self, message: str, offset: int = 0) -> json.JSONDecodeError:
        return json.JSONDecodeError(message, self._window, self._at + offset)


def is_small(content: Any) -> bool:
    """Whether it can be written at once, even on the event loop."""
    left, values = _SMALL_VALUES, [content]
    for value in values:
        if isinstance(value, str):
            left -= len(value) // _CHARACTERS_PER_VALUE
        elif isinstance(value, dict | list | tuple) and (left := left - len(value)) >= 0:
            values += [*value, *value.values()] if isinstance(value, dict) else value
        if left < 0:
            return False
    return True


def write_pieces(content: Any) -> Iterator[str]:
    """Compact JSON, in ASCII."""
    yield_point()
    if is_small(content):
        yield _encode(content)
    elif isinstance(content, str):
        yield from itertools.chain('"', (_encode(one)[1:-1] for one in slices(content)), '"')
    else:
        is_object = isinstance(content, dict)
        members = iter(content.items() if is_object else content)
        separators = itertools.chain([""], itertools.repeat(","))
        yield "{" if is_object else "["
        while run := list(itertools.islice(members, _RUN)):
            yield_point()
            if is_small(run):
                yield next(separators) + _encode(dict(run) if is_object else run)[1:-1]
                continue
            for member in run:
                yield next(separators)
                if is_object:
                    yield from itertools.chain(write_pieces(str(member[0])), ":")
                yield from write_pieces(member[1] if is_object else member)
        yield "}" if is_object else "]"
