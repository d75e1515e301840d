"""How the engine follows a request's constraint, whatever that is made of."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future
from typing import NamedTuple, Protocol

import numpy as np

from callwright.sampling.spans import Span

_SLOW_SECONDS = 0.02


class Allowed(NamedTuple):
    tokens: np.ndarray | None
    """A packed mask, or None for every token."""
    spans: Sequence[bool]


class Guide(Protocol):
    """One reply's place in its constraint. An exception from it fails that request alone."""

    spans: Sequence[Span]

    def allowed(self) -> Allowed:
        """Which tokens, and which of its own spans, may come next."""

    def allows(self, tokens: Sequence[int]) -> bool: ...

    def advance(self, token: int) -> None: ...

    def fixed_tokens(self) -> list[int]:
        """What must come next, if anything must."""


Constraint = Callable[[int], Guide]
"""Starts a guide for a reply of at most so many tokens."""


class Steering:
    """A guide together with the request's own spans, which must obey it too."""

    def __init__(self, guide: Guide | None, own_spans: Sequence[Span]) -> None:
        self.guide = guide
        self.spans = [*(guide.spans if guide else ()), *own_spans]
        self._own_spans = own_spans
        self.is_slow = False
        self._ahead: Future[Allowed] | None = None

    @property
    def unfinished(self) -> Future[Allowed] | None:
        return self._ahead if self._ahead and not self._ahead.done() else None

    def allowed(self) -> Allowed:
        ahead, self._ahead = self._ahead, None
        return ahead.result() if ahead else self._compute()

    def work_ahead(self, executor: Executor) -> None:
        """After a slow mask, the next is made on another thread, so that no one else waits."""
        if self.is_slow:
            self._ahead = executor.submit(self._compute)

    def _compute(self) -> Allowed:
        if self.guide is None:
            return Allowed(None, [True] * len(self.spans))
        start = time.thread_time()
        tokens, spans = self.guide.allowed()
        own = [self.guide.allows(span.tokens) for span in self._own_spans]
        self.is_slow = time.thread_time() - start > _SLOW_SECONDS
        return Allowed(tokens, [*spans, *own])
