"""The three ways that a part of a reply is produced: fixed, free, or within grammars."""

import codecs
import copy
import functools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from callwright.sampling.grammar import GrammarError, Matcher, Vocabulary
from callwright.sampling.mask import WORD_BITS, with_tokens
from callwright.sampling.spans import InsteadOfEnd, Span
from callwright.toolcalls.parser.tags import THINK_CLOSE

_REMEMBERED = 512  # characters; longer than any call's head


class Offer(NamedTuple):
    mask: np.ndarray | None
    spans: Sequence[Span]


class Stage(Protocol):
    def offer(self) -> Offer: ...

    def allows(self, tokens: Sequence[int]) -> bool: ...

    def fixed_tokens(self) -> list[int]: ...

    def advance(self, token: int) -> bool:
        """Whether the stage is now over."""


class Fixed:
    def __init__(self, tokens: Iterable[int]) -> None:
        self._tokens = deque(tokens)

    def offer(self) -> Offer:
        return Offer(
            with_tokens(np.zeros(self._tokens[0] // WORD_BITS + 1, "<u4"), [self._tokens[0]]), []
        )

    def allows(self, tokens: Sequence[int]) -> bool:
        return list(tokens) == self.fixed_tokens()[: len(tokens)]

    def fixed_tokens(self) -> list[int]:
        return list(self._tokens)

    def advance(self, token: int) -> bool:
        self._tokens.popleft()
        return not self._tokens


class Free:
    """Over after every token, so that the turn can look at what was written."""

    def __init__(self, vocabulary: Vocabulary, banned: Sequence[int], prefill: str) -> None:
        """`banned` is a marker's tokens. It is masked only if it is one token."""
        self.spans: Sequence[Span] = []
        self.length = len(prefill)
        self.has_closed_reasoning = False
        self._vocabulary, self._recent = vocabulary, prefill[-_REMEMBERED:]
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._banned = banned if len(banned) == 1 else []
        nothing = np.zeros(len(vocabulary.tokens) // WORD_BITS + 1, "<u4")
        self._mask = ~with_tokens(nothing, self._banned) if self._banned else None

    def record(self, token: int) -> str:
        """Note a token of any stage, and return its text."""
        text = self._decoder.decode(self._vocabulary.tokens[token])
        self.length += len(text)
        self._recent = (self._recent + text)[-_REMEMBERED:]
        self.has_closed_reasoning |= f"\n{THINK_CLOSE}" in self._recent
        return text

    def tail(self, length: int) -> str:
        return self._recent[-length:] if 0 < length <= len(self._recent) else ""

    def offer(self) -> Offer:
        return Offer(self._mask, self.spans)

    def allows(self, tokens: Sequence[int]) -> bool:
        return not any(token in self._banned for token in tokens)

    def fixed_tokens(self) -> list[int]:
        return []

    def advance(self, token: int) -> bool:
        return True


class Following:
    """Text that fits one of several grammars. It is over when one of them is finished."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        grammars: Sequence[Matcher],
        begun: str = "",
        *,
        spans: Callable[["Following"], list[Span]] = lambda _: [],
        may_end: Callable[["Following"], bool] = lambda _: False,
        way_out: Matcher | None = None,
    ) -> None:
        """`begun` has been written already, and may rule out any or all of the grammars.

        `may_end` says whether the turn may end here, though no grammar is whole. `way_out` is
        a grammar that ends the stage as soon as it is whole, though it could go on.
        """
        self.data = bytearray()
        self.winner: Matcher | None = None
        self._vocabulary, self._spans, self._may_end = vocabulary, spans, may_end
        self._way_out = way_out
        self._places = {grammar: grammar.copy() for grammar in grammars}
        self._is_over = self._advance(vocabulary.spell(begun.encode(errors="replace")))

    @property
    def text(self) -> str:
        return self.data.decode(errors="replace")

    @property
    def is_ruled_out(self) -> bool:
        return not self._places

    def ends_with(self, text: str) -> bool:
        return self.data[-_REMEMBERED:].rstrip().endswith(text.encode())

    def last_line(self) -> str:
        return self.data[-_REMEMBERED:].rpartition(b"\n")[2].decode(errors="replace")

    def run(self) -> Iterator["Following"]:
        """Itself, unless the text that was begun has settled it."""
        if not self._is_over:
            yield self

    def offer(self) -> Offer:
        mask = functools.reduce(np.bitwise_or, (place.mask() for place in self._places.values()))
        spans = self._spans(self)
        if self._may_end(self) or any(isinstance(span.trigger, InsteadOfEnd) for span in spans):
            mask = with_tokens(mask, self._vocabulary.end_tokens)
        return Offer(mask, spans)

    def allows(self, tokens: Sequence[int]) -> bool:
        if tokens[0] in self._vocabulary.end_tokens and self._may_end(self):
            return True
        return any(place.allows(tokens) for place in self._places.values())

    def fixed_tokens(self) -> list[int]:
        if len(self._places) > 1 or self._may_end(self):
            return []
        return next(iter(self._places.values())).fixed_tokens()

    def advance(self, token: int) -> bool:
        is_over = self._advance([token])
        if self.is_ruled_out:
            raise GrammarError(f"the grammar refused the token {token}, which its mask allowed")
        return is_over

    def copy(self) -> "Following":
        twin = copy.copy(self)
        twin.data = self.data.copy()
        twin._places = {grammar: place.copy() for grammar, place in self._places.items()}
        return twin

    def _advance(self, tokens: Sequence[int]) -> bool:
        self.data += b"".join(self._vocabulary.tokens[token] for token in tokens)
        self._places = {key: place for key, place in self._places.items() if place.allows(tokens)}
        for grammar, place in self._places.items():
            place.advance(tokens)
            if place.is_finished or (grammar is self._way_out and place.is_accepting):
                self.winner = grammar
                break
        return self.winner is not None or not self._places
