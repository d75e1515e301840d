"""Guesses a reply's next tokens from its own context, since agents copy paths and code."""

from collections.abc import Sequence

_GUESS_FOR_MATCH = {3: 3, 6: 7, 12: 15}  # with the token before it, a guess fills a bucket
_SEARCHED_TOKENS = 1 << 16


class Lookup:
    """One request's tokens as a string, which Python searches quickly."""

    def __init__(self) -> None:
        self._text, self._seen = "", 0

    def guess(self, tokens: Sequence[int]) -> list[int]:
        """What last followed the end of these tokens. They may only have grown since last time."""
        new = tokens[max(self._seen, len(tokens) - _SEARCHED_TOKENS) :]
        self._text = text = (self._text + "".join(map(chr, new)))[-_SEARCHED_TOKENS:]
        self._seen, following = len(tokens), ""
        for match, length in _GUESS_FOR_MATCH.items():
            if (start := text.rfind(text[-match:], 0, -1)) < 0:
                break
            # What follows may run into the end, and is then a pattern that repeats.
            following = (text[start + match :][:length] * length)[:length]
        return list(map(ord, following))
