"""Guesses a reply's next tokens from its own context, for as long as guessing saves time.

Agents copy paths and code. A guess is never output: the sampler draws each token as it would have,
and while the draws agree with the guess, the logits for the next one are at hand.
"""

from collections.abc import Sequence

from callwright.serve.engine.scheduler import Chunk

_GUESS_FOR_MATCH = {3: 3, 6: 7, 12: 15}  # with the token before it, a guess fills a bucket
_SEARCHED_TOKENS = 1 << 16
_ALLOWANCE = 0.03
_MOST_CREDIT_STEPS = 10
_SMOOTHING = 0.2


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


class Ledger:
    """The seconds that guessing has saved or lost. It may lose 3% of the time of plain steps."""

    def __init__(self) -> None:
        self.guessed = self.accepted = 0
        self._plain_seconds: dict[int, float] = {}  # by the number of requests in the step
        self._credit = 0.0

    def allows(self, requests: int) -> bool:
        return self._credit > 0 and requests in self._plain_seconds

    def record(self, chunks: Sequence[Chunk], accepted: int, seconds: float) -> None:
        """For a step in which every request was decoding."""
        requests = len(chunks)
        usual = self._plain_seconds.get(requests, seconds)
        if all(chunk.size == 1 for chunk in chunks):
            # A step that the system held up would make every guess look good.
            self._plain_seconds[requests] = usual + _SMOOTHING * (min(seconds, 2 * usual) - usual)
            saved = _ALLOWANCE * usual
        else:
            self.guessed += sum(len(chunk.guess) for chunk in chunks)
            self.accepted += accepted
            saved = usual * (1 + accepted / requests) - seconds
        most = _MOST_CREDIT_STEPS * usual
        self._credit = max(-most, min(most, self._credit + saved))
