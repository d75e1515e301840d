"""Keeps speculative decoding on for as long as its accepted tokens save more time than it costs."""

from collections.abc import Sequence

from callwright.serve.engine.scheduler.scheduler import Chunk

_ALLOWANCE = 0.03
_MAX_CREDIT_STEPS = 10
_SMOOTHING = 0.2


class SpeculationPolicy:
    """Holds a credit of the seconds that speculation has saved, and allows it while that lasts.

    Each plain step adds 3% of its time to the credit, so speculation is retried now and then.
    """

    def __init__(self) -> None:
        self.drafted = self.accepted = 0
        self._plain_seconds: dict[int, float] = {}  # by the number of requests in the step
        self._credit = 0.0

    def allows(self, requests: int) -> bool:
        return self._credit > 0 and requests in self._plain_seconds

    def record(self, chunks: Sequence[Chunk], accepted: int, seconds: float) -> None:
        """Account for a decode step."""
        requests = len(chunks)
        usual = self._plain_seconds.get(requests, seconds)
        if all(chunk.size == 1 for chunk in chunks):
            # Capped, or one step that the system held up would make speculation look good.
            self._plain_seconds[requests] = usual + _SMOOTHING * (min(seconds, 2 * usual) - usual)
            saved = _ALLOWANCE * usual
        else:
            self.drafted += sum(len(chunk.drafts) for chunk in chunks)
            self.accepted += accepted
            saved = usual * (1 + accepted / requests) - seconds
        limit = _MAX_CREDIT_STEPS * usual
        self._credit = max(-limit, min(limit, self._credit + saved))

    def charge(self, seconds: float) -> None:
        """Account for drafting that took place outside a step."""
        self._credit -= seconds
