"""The stages of a constrained reply: jump-forward tokens, free text, and text under a grammar."""

import copy
import functools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from callwright.sampling.grammar import GrammarError, Matcher, Vocabulary
from callwright.sampling.mask import WORD_BITS, with_tokens
from callwright.sampling.spans import InsteadOfEnd, Span

RECENT = 512  # how many of the last characters are looked at; more than any call's header has


class StageMask(NamedTuple):
    mask: np.ndarray | None  # [words], packed; None allows every token
    spans: Sequence[Span]  # those that may fire at the next token
    only_if_top: int = -1


class Stage(Protocol):
    def next_mask(self) -> StageMask: ...

    def allows(self, tokens: Sequence[int]) -> bool: ...

    def fixed_tokens(self) -> list[int]: ...

    def advance(self, token: int) -> bool:
        """Whether the stage is now over."""


class FixedStage:
    """Jump-forward tokens, which the engine appends without sampling them."""

    def __init__(self, tokens: Iterable[int]) -> None:
        self._tokens = deque(tokens)

    def next_mask(self) -> StageMask:
        token = self._tokens[0]
        return StageMask(with_tokens(np.zeros(token // WORD_BITS + 1, "<u4"), [token]), [])

    def allows(self, tokens: Sequence[int]) -> bool:
        return list(tokens) == self.fixed_tokens()[: len(tokens)]

    def fixed_tokens(self) -> list[int]:
        return list(self._tokens)

    def advance(self, token: int) -> bool:
        self._tokens.popleft()
        return not self._tokens


class FreeStage:
    """Unconstrained text. It ends after each token, so that the matcher can look for a call."""

    def __init__(self, vocabulary: Vocabulary, banned: tuple[str, ...]) -> None:
        """The `banned` markers cannot be written, whether as one token or as several."""
        self.spans: Sequence[Span] = []
        self._vocabulary, self._banned = vocabulary, tuple(marker.encode() for marker in banned)
        self._begun = b""  # the end of the text, if a banned marker starts with it

    @property
    def is_in_marker(self) -> bool:
        return bool(self._begun)

    def next_mask(self) -> StageMask:
        mask = _without(self._vocabulary, self._banned, self._begun) if self._banned else None
        return StageMask(mask, self.spans)

    def allows(self, tokens: Sequence[int]) -> bool:
        if not self._banned:
            return True
        text = self._begun + b"".join(self._vocabulary.tokens[token] for token in tokens)
        return not any(marker in text for marker in self._banned)

    def fixed_tokens(self) -> list[int]:
        return []

    def advance(self, token: int) -> bool:
        if self._banned:
            text = self._begun + self._vocabulary.tokens[token]
            starts = (one[:length] for one in self._banned for length in range(len(one)))
            self._begun = max(filter(text.endswith, starts), key=len)
        return True


@functools.lru_cache(128)
def _without(vocabulary: Vocabulary, markers: tuple[bytes, ...], begun: bytes) -> np.ndarray:
    """A mask of every token but those that would complete a marker after the `begun` text."""
    ending = _holding(vocabulary, bytes(marker[-1] for marker in markers))
    banned = [token for token, data in ending if any(one in begun + data for one in markers)]
    return ~with_tokens(np.zeros(len(vocabulary.tokens) // WORD_BITS + 1, "<u4"), banned)


@functools.lru_cache(8)
def _holding(vocabulary: Vocabulary, last_bytes: bytes) -> list[tuple[int, bytes]]:
    """The few tokens that hold a marker's last byte, so that no mask searches the vocabulary."""
    wanted = frozenset(last_bytes)
    return [pair for pair in enumerate(vocabulary.tokens) if not wanted.isdisjoint(pair[1])]


class GrammarStage:
    """Text that matches any of several grammars. It ends when one of them is finished."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        grammars: Sequence[Matcher],
        prefix: str = "",
        *,
        spans: Callable[["GrammarStage"], list[Span]] = lambda _: [],
        may_end: Callable[["GrammarStage"], bool] = lambda _: False,
        early_exit: Matcher | None = None,
        only_if_top: Callable[["GrammarStage"], int] = lambda _: -1,
    ) -> None:
        """`prefix` is text that has been written already. Any of the grammars may reject it.

        `may_end` says whether to allow the end token although no grammar accepts yet.
        `early_exit` is a grammar that ends the stage once it accepts, even if it could go on.
        `only_if_top` gives a token that the model must want, and not just be left with.
        """
        self.data = bytearray()
        self.matched: Matcher | None = None
        self._vocabulary, self._spans, self._may_end = vocabulary, spans, may_end
        self._early_exit, self._only_if_top = early_exit, only_if_top
        self._matchers = {grammar: grammar.copy() for grammar in grammars}
        self._is_over = self._advance(vocabulary.spell(prefix.encode(errors="replace")))

    @property
    def text(self) -> str:
        return self.data.decode(errors="replace")

    @property
    def is_rejected(self) -> bool:
        return not self._matchers

    def ends_with(self, text: str) -> bool:
        return self.data[-RECENT:].rstrip().endswith(text.encode())

    def last_line(self) -> str:
        return self.data[-RECENT:].rpartition(b"\n")[2].decode(errors="replace")

    def run(self) -> Iterator["GrammarStage"]:
        """Yields the stage, unless its prefix has ended it already."""
        if not self._is_over:
            yield self

    def next_mask(self) -> StageMask:
        mask = functools.reduce(np.bitwise_or, map(Matcher.mask, self._matchers.values()))
        spans = self._spans(self)
        if self._may_end(self) or any(isinstance(span.trigger, InsteadOfEnd) for span in spans):
            mask = with_tokens(mask, self._vocabulary.end_tokens)
        return StageMask(mask, spans, self._only_if_top(self))

    def allows(self, tokens: Sequence[int]) -> bool:
        if tokens[0] in self._vocabulary.end_tokens and self._may_end(self):
            return True
        return any(matcher.allows(tokens) for matcher in self._matchers.values())

    def fixed_tokens(self) -> list[int]:
        if len(self._matchers) > 1 or self._may_end(self):
            return []
        return next(iter(self._matchers.values())).fixed_tokens()

    def advance(self, token: int) -> bool:
        is_over = self._advance([token])
        if self.is_rejected:
            raise GrammarError(f"the grammar refused the token {token}, which its mask allowed")
        return is_over

    def copy(self) -> "GrammarStage":
        other = copy.copy(self)
        other.data = self.data.copy()
        other._matchers = {grammar: matcher.copy() for grammar, matcher in self._matchers.items()}
        return other

    def _advance(self, tokens: Sequence[int]) -> bool:
        self.data += b"".join(self._vocabulary.tokens[token] for token in tokens)
        self._matchers = {key: one for key, one in self._matchers.items() if one.allows(tokens)}
        for grammar, matcher in self._matchers.items():
            matcher.advance(tokens)
            if matcher.is_finished or (grammar is self._early_exit and matcher.is_accepting):
                self.matched = grammar
                break
        return self.matched is not None or not self._matchers
