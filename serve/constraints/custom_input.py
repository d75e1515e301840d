"""A custom tool's input: text that follows the tool's own grammar, inside a call's syntax.

llguidance cannot nest that grammar in the call's. A grammar that allows any text would swallow
the XML closer, and a JSON string must be unescaped first. So these stages do both themselves.
"""

import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from callwright.sampling.grammar import GrammarError, Matcher, Vocabulary
from callwright.sampling.mask import pack_mask, with_tokens
from callwright.serve.constraints.stages import StageMask
from callwright.toolcalls.parser.readers.xml_exact import CLOSE_PARAMETER

_CLOSING_LINE = CLOSE_PARAMETER.encode()
_BACKSLASH = b"\\"
_ESCAPES = dict(zip(b'"\\/bfnrt', b'"\\/\b\f\n\r\t', strict=True))
_NOT_PLAIN = re.compile(rb'["\\\x00-\x1f]')


class _InputStage:
    """Ends once the closer after the input has certainly begun. `closed` is its text so far."""

    def __init__(self, vocabulary: Vocabulary, grammar: Matcher) -> None:
        self.closed = b""
        self._vocabulary, self._matcher = vocabulary, grammar.copy()

    def next_mask(self) -> StageMask:
        if not (mask := self._mask()).any():
            raise GrammarError("a custom tool's grammar needs text that a call cannot hold")
        return StageMask(mask, [])

    def allows(self, tokens: Sequence[int]) -> bool:
        """Accepts only single tokens, so a span of several never fires inside the input."""
        return len(tokens) == 1 and bool(self._mask()[tokens[0] // 32] >> tokens[0] % 32 & 1)

    def fixed_tokens(self) -> list[int]:
        return []

    def _mask(self) -> np.ndarray:
        raise NotImplementedError

    def _accepts_after(self, spelled: Sequence[int]) -> bool:
        if not spelled:
            return self._matcher.is_accepting
        return self._matcher.allows([*spelled, self._vocabulary.end_tokens[0]])

    def _text_mask(self) -> np.ndarray:
        return with_tokens(self._matcher.mask(), self._vocabulary.end_tokens, allowed=False)


class XmlInputStage(_InputStage):
    def __init__(self, vocabulary: Vocabulary, grammar: Matcher) -> None:
        super().__init__(vocabulary, grammar)
        self._line: bytes | None = None  # the current line, while it may be the closing line
        self._may_close = False  # whether the input was complete before that line

    def advance(self, token: int) -> bool:
        piece = self._vocabulary.tokens[token]
        for index, byte in enumerate(piece):
            data, was_complete = bytes([byte]), self._matcher.is_accepting
            line = None if self._line is None else self._line + data
            is_closing = self._may_close and line is not None and _CLOSING_LINE.startswith(line)
            spelled = self._vocabulary.spell(data)
            if not self._matcher.allows(spelled) or line == _CLOSING_LINE:
                self.closed = b"\n" + (line if is_closing and line else b"") + piece[index + 1 :]
                return True
            self._matcher.advance(spelled)
            if data == b"\n":
                self._line, self._may_close = b"", was_complete
            else:
                self._line = line if line and _CLOSING_LINE.startswith(line) else None
        return False

    def _mask(self) -> np.ndarray:
        mask, vocabulary = self._text_mask(), self._vocabulary
        if self._line is not None:
            rest = _CLOSING_LINE[len(self._line) :]
            mask = with_tokens(mask, _starting_with(vocabulary, rest), allowed=False)
            mask = with_tokens(mask, _prefixes_of(vocabulary, rest) if self._may_close else [])
        # In a token of newlines, the last may start the closer if the others complete the input.
        ending = [token for token, text in _line_breaks(vocabulary) if self._accepts_after(text)]
        return with_tokens(mask, ending)


class _Unescaped(NamedTuple):
    spelled: list[int]  # the unescaped text, as one token for each byte
    pending: bytes  # the rest of the opening quote, or a backslash that awaits its escape
    closer: bytes  # the token's text from the closing quote on


class JsonInputStage(_InputStage):
    OPENING = ' "'
    """The model samples this, because a token such as ` "./` holds the start of the input too."""

    def __init__(self, vocabulary: Vocabulary, grammar: Matcher, closers: str) -> None:
        """`closers` is what follows the text, from its closing quote on."""
        super().__init__(vocabulary, grammar)
        self._closers, self._pending = closers.encode(), self.OPENING.encode()
        self._escapable = vocabulary.spell(bytes(_ESCAPES.values()))

    def advance(self, token: int) -> bool:
        read = _unescape(self._vocabulary, token, self._pending)
        assert read is not None
        self._matcher.advance(read.spelled)
        self._pending, self.closed = read.pending, read.closer
        return bool(self.closed)

    def _mask(self) -> np.ndarray:
        plain, others = _json_tokens(self._vocabulary, self._closers, self._pending)
        return with_tokens(self._text_mask() & plain, [t for t, one in others if self._fits(one)])

    def _fits(self, read: _Unescaped) -> bool:
        allows = self._matcher.allows
        if read.pending == _BACKSLASH:
            return any(allows([*read.spelled, one]) for one in self._escapable)
        return self._accepts_after(read.spelled) if read.closer else allows(read.spelled)


def _unescape(vocabulary: Vocabulary, token: int, pending: bytes) -> _Unescaped | None:
    data, text = vocabulary.tokens[token], bytearray()
    for index, byte in enumerate(data):
        if pending == _BACKSLASH and byte in _ESCAPES:
            text.append(_ESCAPES[byte])
            pending = b""
        elif pending and byte == pending[0]:
            pending = pending[1:]
        elif pending or byte < 0x20:
            return None
        elif byte == ord('"'):
            return _Unescaped(vocabulary.spell(text), b"", data[index:])
        elif byte == _BACKSLASH[0]:
            pending = _BACKSLASH
        else:
            text.append(byte)
    return _Unescaped(vocabulary.spell(text), pending, b"")


@functools.lru_cache(16)
def _json_tokens(
    vocabulary: Vocabulary, closers: bytes, pending: bytes
) -> tuple[np.ndarray, list[tuple[int, _Unescaped]]]:
    """A mask of the tokens that need no unescaping, and a list of the others, unescaped."""
    is_plain = [not _NOT_PLAIN.search(data) for data in vocabulary.tokens]
    others = []
    for token, data in enumerate(vocabulary.tokens):
        if not is_plain[token] or (pending and len(data) == 1):
            read = _unescape(vocabulary, token, pending)
            others += [(token, read)] if read and closers.startswith(read.closer) else []
    # llguidance's masks have room for one token more.
    return pack_mask(np.array([[*is_plain, False]]) & (not pending))[0], others


@functools.lru_cache(16)
def _line_breaks(vocabulary: Vocabulary) -> list[tuple[int, list[int]]]:
    """Each token that holds only line breaks, with the spelling of all but its last."""
    runs = [t for t in _starting_with(vocabulary, b"\n") if not vocabulary.tokens[t].strip(b"\n")]
    return [(token, vocabulary.spell(vocabulary.tokens[token][:-1])) for token in runs]


@functools.lru_cache(64)
def _starting_with(vocabulary: Vocabulary, text: bytes) -> list[int]:
    return [token for token, data in enumerate(vocabulary.tokens) if data.startswith(text)]


@functools.lru_cache(64)
def _prefixes_of(vocabulary: Vocabulary, text: bytes) -> list[int]:
    return [token for token, data in enumerate(vocabulary.tokens) if data and text.startswith(data)]
