"""Turns a request's bytes into text that is safe to send."""

import codecs
from collections.abc import Iterator, Sequence


class Detokenizer:
    """Holds back half a character, and any tail that could still become a stop string."""

    def __init__(self, stop: Sequence[str]) -> None:
        self.stop_string: str | None = None
        self._stop = stop
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""

    def push(self, data: bytes, *, final: bool = False) -> str:
        """The text that is now certain. It ends before a stop string, and notes which."""
        text = self._held + self._decoder.decode(data, final)
        if not self._stop:
            return text
        matches = [(start, stop) for stop in self._stop if (start := text.find(stop)) >= 0]
        if matches:
            start, self.stop_string = min(matches)
            return text[:start]
        certain = len(text) if final else min(self._partial_starts(text))
        self._held = text[certain:]
        return text[:certain]

    def _partial_starts(self, text: str) -> Iterator[int]:
        """Where a tail starts that could grow into a stop string. The empty tail always could."""
        yield len(text)
        for stop in self._stop:
            start = text.find(stop[0], max(0, len(text) - len(stop)))
            while start >= 0 and not stop.startswith(text[start:]):
                start = text.find(stop[0], start + 1)
            if start >= 0:
                yield start
