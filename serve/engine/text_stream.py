"""Turns a request's bytes into text that is safe to send."""

import codecs
from collections.abc import Sequence

from callwright.toolcalls.markers import partial_marker_start


class TextStream:
    """Holds back half a character, and any tail that could still become a stop string."""

    def __init__(self, stop: Sequence[str]) -> None:
        self.stopped = False
        self._stop = stop
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""

    def push(self, data: bytes, *, final: bool = False) -> str:
        """The text that is now certain. It ends before a stop string, which sets `stopped`."""
        text = self._held + self._decoder.decode(data, final)
        matches = [start for stop in self._stop if (start := text.find(stop)) >= 0]
        if matches:
            self.stopped = True
            return text[: min(matches)]
        certain = len(text) if final else partial_marker_start(text, self._stop)
        self._held = text[certain:]
        return text[:certain]
