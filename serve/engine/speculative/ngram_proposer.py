"""Prompt lookup: draft tokens from a request's own context, since agents copy paths and code."""

import itertools
import operator
from collections.abc import Sequence

# A longer match earns more draft tokens. With the sampled token, each count fills a bucket.
_DRAFTS_FOR_MATCH = {3: 3, 6: 7, 12: 15}
_LOOKAHEAD = 32  # two steps' draft tokens, and the token sampled after each
_SEARCHED_TOKENS = 1 << 16


class NgramProposer:
    """It keeps one request's tokens as the characters of a string, which Python searches fast."""

    def __init__(self) -> None:
        self._text, self._seen = "", 0

    def propose(self, tokens: Sequence[int], in_flight: Sequence[int] | None = None) -> list[int]:
        """What followed the last n-gram when it last appeared. `tokens` may only grow.

        Given the draft tokens of a step that is still running, it proposes for the step after.
        """
        new = tokens[max(self._seen, len(tokens) - _SEARCHED_TOKENS) :]
        self._text = text = (self._text + "".join(map(chr, new)))[-_SEARCHED_TOKENS:]
        self._seen, source, length = len(tokens), "", 0
        for match, count in _DRAFTS_FOR_MATCH.items():
            if (start := text.rfind(text[-match:], 0, -1)) < 0:
                break
            source, length = text[start + match :][:_LOOKAHEAD], count
        # A continuation that runs into the end of the text is a repeating pattern.
        following = [*map(ord, itertools.islice(itertools.cycle(source), _LOOKAHEAD))]
        if in_flight is not None:
            agreed = itertools.takewhile(bool, map(operator.eq, in_flight, following))
            following = following[sum(agreed) + 1 :]
        return following[:length]
