"""Forbids tokens for `min_tokens` and `bad_words`, on top of a request's own constraint."""

from collections import defaultdict
from collections.abc import Collection, Sequence

import numpy as np

from callwright.sampling.mask import WORD_BITS, with_tokens
from callwright.serve.engine.constraint import Allowed, GrammarMatcher
from callwright.serve.engine.request import Request


class BanningMatcher:
    """Wraps the request's matcher, if it has one. Its grammar wins where a ban leaves no token."""

    def __init__(
        self,
        inner: GrammarMatcher | None,
        request: Request,
        end_tokens: Collection[int],
        vocabulary_size: int,
    ) -> None:
        self._inner, self.spans = inner, inner.spans if inner else ()
        self._min_tokens, self._endings = request.min_tokens, [*end_tokens, *request.stop_token_ids]
        self._everything = ~np.zeros(-(-vocabulary_size // WORD_BITS), "<u4")
        self._last_tokens: dict[tuple[int, ...], list[int]] = defaultdict(list)  # by those before
        for *start, last in request.bad_words:
            self._last_tokens[tuple(start)].append(last)
        self._start_lengths = set(map(len, self._last_tokens))
        self._output: list[int] = []

    def allowed(self) -> Allowed:
        own = self._inner.allowed() if self._inner else Allowed(None, ())
        if not (banned := self._banned()):
            return own
        mask = self._everything if own.tokens is None else own.tokens
        within = (token for token in banned if token < len(mask) * WORD_BITS)
        mask = with_tokens(mask, within, allowed=False)
        return own._replace(tokens=mask) if mask.any() else own

    def allows(self, tokens: Sequence[int]) -> bool:
        return self._inner is None or self._inner.allows(tokens)

    def advance(self, token: int) -> None:
        self._output.append(token)
        if self._inner:
            self._inner.advance(token)

    def fixed_tokens(self) -> list[int]:
        return self._inner.fixed_tokens() if self._inner else []

    def _banned(self) -> list[int]:
        count = len(self._output)
        starts = (tuple(self._output[count - one :]) for one in self._start_lengths if one <= count)
        banned = [token for start in starts for token in self._last_tokens.get(start, ())]
        return banned + self._endings * (count < self._min_tokens)
