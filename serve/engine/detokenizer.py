"""Turns a request's bytes into text that is safe to send."""

import codecs
from collections.abc import Iterator, Sequence


class StopStrings:
    """Cuts text off before the first stop string, and holds back a tail that could become one."""

    def __init__(self, strings: Sequence[str]) -> None:
        self.strings = strings
        self.found: str | None = None
        self.is_active = True  # False until the reply has `min_tokens`
        self._held = ""
        self._markup = 0  # how many of the held characters are not to be sent

    def push(self, text: str, *, final: bool = False) -> str:
        """The text that is now certain. `final` releases what is held."""
        if self.found or not self.strings:
            return "" if self.found else text
        text, markup = self._held + text, self._markup
        starts = ((text.find(stop, max(0, markup + 1 - len(stop))), stop) for stop in self.strings)
        if self.is_active and (matches := [match for match in starts if match[0] >= 0]):
            start, self.found = min(matches)
            return text[markup:start]
        certain = len(text) if final else min(self._partial_starts(text))
        self._held, self._markup = text[certain:], max(0, markup - certain)
        return text[markup:certain]

    def push_markup(self, text: str) -> None:
        """Text before the answer, which is not sent. A stop string may begin in it, but not end."""
        self._held, self._markup = text, len(text)

    def _partial_starts(self, text: str) -> Iterator[int]:
        """Where a tail starts that could grow into a stop string. The empty tail always could."""
        yield len(text)
        for stop in self.strings:
            start = text.find(stop[0], max(0, len(text) + 1 - len(stop)))
            while start >= 0 and not stop.startswith(text[start:]):
                start = text.find(stop[0], start + 1)
            if start >= 0:
                yield start


class Detokenizer:
    """Holds back half a character, and any tail that could still become a stop string."""

    def __init__(self, stop: Sequence[str]) -> None:
        self.stops = StopStrings(stop)
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def push(self, data: bytes, *, final: bool = False) -> str:
        return self.stops.push(self._decoder.decode(data, final), final=final)
