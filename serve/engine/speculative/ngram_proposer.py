"""Guesses a reply's next tokens from its own context, since agents copy paths and code."""

import itertools
import operator
from collections.abc import Sequence

_GUESS_FOR_MATCH = {3: 3, 6: 7, 12: 15}  # with the token before it, a guess fills a bucket
_FARTHEST = 32  # two whole guesses, each with the token after it
_SEARCHED_TOKENS = 1 << 16


class NgramProposer:
    """One request's tokens as a string, which Python searches quickly."""

    def __init__(self) -> None:
        self._text, self._seen = "", 0

    def guess(self, tokens: Sequence[int], unverified: Sequence[int] | None = None) -> list[int]:
        """What last followed the end of these tokens. They may only have grown since last time.

        With the `unverified` guess of a step that is still running, it is for the step after that.
        """
        new = tokens[max(self._seen, len(tokens) - _SEARCHED_TOKENS) :]
        self._text = text = (self._text + "".join(map(chr, new)))[-_SEARCHED_TOKENS:]
        self._seen, source, length = len(tokens), "", 0
        for match, count in _GUESS_FOR_MATCH.items():
            if (start := text.rfind(text[-match:], 0, -1)) < 0:
                break
            source, length = text[start + match :][:_FARTHEST], count
        # What follows may run into the end, and is then a pattern that repeats.
        following = [*map(ord, itertools.islice(itertools.cycle(source), _FARTHEST))]
        if unverified is not None:
            agreed = itertools.takewhile(bool, map(operator.eq, unverified, following))
            following = following[sum(agreed) + 1 :]
        return following[:length]
