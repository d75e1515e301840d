"""The interface through which the engine gets token masks from a request's grammar matcher."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np

from callwright.sampling.spans import Span


class Allowed(NamedTuple):
    tokens: np.ndarray | None
    """A packed mask, or None for every token."""
    spans: Sequence[bool]
    """Empty for every span."""
    only_if_top: int = -1
    """One of the tokens, which may be drawn only if it would be the likeliest with no mask."""


_ANYTHING = Allowed(None, ())


class GrammarMatcher(Protocol):
    """One reply's place in its constraint. An exception from it fails that request alone."""

    spans: Sequence[Span]

    def allowed(self) -> Allowed:
        """Which tokens, and which of its own spans, may come next."""

    def allows(self, tokens: Sequence[int]) -> bool: ...

    def advance(self, token: int) -> None: ...

    def fixed_tokens(self) -> list[int]:
        """What must come next, if anything must."""


Constraint = Callable[[int], GrammarMatcher]
"""Starts a matcher for a reply of at most so many tokens."""


@runtime_checkable
class LookaheadMatcher(GrammarMatcher, Protocol):
    """A matcher that supports speculative decoding. With any other, no draft is accepted."""

    def preview(self, tokens: Sequence[int]) -> list[Allowed]:
        """What `allowed` would say after each token, for as long as no text would be fixed.

        It may stop sooner, and it changes nothing.
        """


class ConstraintState:
    """A matcher together with the request's own spans, which must obey it too."""

    def __init__(self, matcher: GrammarMatcher | None, own_spans: Sequence[Span]) -> None:
        self.matcher = matcher
        self.spans = [*(matcher.spans if matcher else ()), *own_spans]
        self.pending: Future[list[Allowed]] | None = None
        """`allowed_along`, on another thread. Until it is done, only that may use the matcher."""
        self._own_spans = own_spans
        self._previewer = (
            matcher if isinstance(matcher, LookaheadMatcher) and not own_spans else None
        )

    @property
    def is_ready(self) -> bool:
        return self.pending is None or self.pending.done()

    @property
    def takes_drafts(self) -> bool:
        return self.matcher is None or self._previewer is not None

    def allowed_along(self, drafts: Sequence[int]) -> list[Allowed]:
        """The mask for the next token, and for after each draft token that can be previewed."""
        if self.matcher is None:
            return [_ANYTHING] * (1 + len(drafts))
        first = self.matcher.allowed()
        own = [self.matcher.allows(span.tokens) for span in self._own_spans]
        later = self._previewer.preview(drafts) if drafts and self._previewer else []
        return [first._replace(spans=[*first.spans, *own]), *later]

    def take_masks(self, drafts: Sequence[int]) -> list[Allowed]:
        pending, self.pending = self.pending, None
        return pending.result() if pending else self.allowed_along(drafts)
