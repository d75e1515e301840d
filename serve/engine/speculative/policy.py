"""Keeps speculation going for as long as it saves time."""

from collections.abc import Sequence

from callwright.serve.engine.scheduler.scheduler import Chunk

_ALLOWANCE = 0.03
_MOST_CREDIT_STEPS = 10
_SMOOTHING = 0.2


class SpeculationPolicy:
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

    def charge(self, seconds: float) -> None:
        """For making guesses outside a step."""
        self._credit -= seconds
