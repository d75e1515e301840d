"""A backtracking cursor over text that is still arriving.

Each reader is a generator that yields when it needs more text. It is written like a parser of
whole strings, and its result cannot depend on how the stream was split.
"""

import re
from collections import deque
from collections.abc import Generator, Iterable
from typing import NamedTuple, TypeVar

_T = TypeVar("_T")
Resumable = Generator[None, None, _T]

_WINDOW = 2048  # small, so that refilling and rewinding cost the same however long the text is
_NOT_SPACE = re.compile(r"\S")


class Mark(NamedTuple):
    piece: int
    offset: int
    at_line_start: bool


class Cursor:
    def __init__(self) -> None:
        self.offset = 0
        self.at_line_start = True
        """Whether only blanks have been taken since the last newline."""
        self.is_cut_short = False
        """Whether the text ends because the token limit came. Known once the end is reached."""
        self._window = ""
        self._position = 0
        self._queue: deque[str] = deque()
        self._is_closed = False
        self._taken: list[str] = []
        self._rewound = 0

    @property
    def is_cut_at_end(self) -> bool:
        """Whether everything has been taken, and the token limit is why there is no more."""
        return self.is_cut_short and not self._queue and self._position == len(self._window)

    def append(self, text: str) -> None:
        self._queue.extend(_windows(text))

    def close(self, *, cut_short: bool) -> None:
        self._is_closed, self.is_cut_short = True, cut_short

    def peek(self, length: int = 1) -> Resumable[str]:
        """The next characters; fewer only at the end of the text."""
        while len(self._window) - self._position < length and (yield from self._refill()):
            pass
        return self._window[self._position : self._position + length]

    def peek_literal(self, literals: Iterable[str]) -> Resumable[str | None]:
        """The first literal that comes next. This waits only while one still might."""
        for literal in literals:
            while True:
                ahead = self._window[self._position : self._position + len(literal)]
                if ahead == literal:
                    return literal
                if not literal.startswith(ahead) or not (yield from self._refill()):
                    break
        return None

    def peek_before(self, stop: re.Pattern[str], limit: int) -> Resumable[str | None]:
        """The text up to the next `stop` after the first character, or None if too far off."""
        while True:
            start = self._position
            if found := stop.search(self._window, start + 1, start + limit):
                return self._window[start : found.start()]
            if len(self._window) - start >= limit:
                return None
            if not (yield from self._refill()):
                return self._window[self._position :]

    def take(self, length: int) -> str:
        """Consume characters that have been peeked at."""
        text = self._window[self._position : self._position + length]
        self._position += len(text)
        self.offset += len(text)
        self._taken.append(text)
        if visible := text.rstrip(" \t"):
            self.at_line_start = visible.endswith("\n")
        return text

    def take_next(self, length: int = 1) -> Resumable[str]:
        return self.take(len((yield from self.peek(length))))

    def take_literal(self, *literals: str) -> Resumable[str]:
        """Consume the first of the literals that comes next, if any does."""
        return self.take(len((yield from self.peek_literal(literals)) or ""))

    def take_available(self, stop: re.Pattern[str]) -> Resumable[str]:
        """Consume what has arrived, up to a match. It is empty only at a match or at the end."""
        yield from self.peek()
        found = stop.search(self._window, self._position)
        return self.take((found.start() if found else len(self._window)) - self._position)

    def take_before(self, stop: re.Pattern[str]) -> Resumable[str]:
        """Consume everything before the next stop character, or the end."""
        pieces = []
        while piece := (yield from self.take_available(stop)):
            pieces.append(piece)
        return "".join(pieces)

    def skip_space(self) -> Resumable[str]:
        return (yield from self.take_before(_NOT_SPACE))

    def mark(self) -> Mark:
        return Mark(len(self._taken), self.offset, self.at_line_start)

    def since(self, mark: Mark) -> str:
        return "".join(self._taken[mark.piece :])

    def rewind(self, mark: Mark) -> None:
        text = self.since(mark)
        if self._position >= len(text):
            self._position -= len(text)
        else:
            self._queue.extendleft(reversed(_windows(text + self._window[self._position :])))
            self._window, self._position = "", 0
        self._rewound += len(text)
        del self._taken[mark.piece :]
        self.offset, self.at_line_start = mark.offset, mark.at_line_start

    def forget(self) -> None:
        """Free what was taken. Earlier marks are no longer valid."""
        self._taken.clear()

    def may_backtrack(self, since: Mark) -> bool:
        """False once so much text has been re-read that more would make parsing quadratic."""
        return self._rewound <= 8 * since.offset + 100_000

    def _refill(self) -> Resumable[bool]:
        while not self._queue:
            if self._is_closed:
                return False
            yield
        self._window = self._window[self._position :] + self._queue.popleft()
        self._position = 0
        return True


def _windows(text: str) -> list[str]:
    return [text[start : start + _WINDOW] for start in range(0, len(text), _WINDOW)]
