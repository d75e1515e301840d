"""Looking for markers in text that arrives in pieces."""

from collections.abc import Iterable


def partial_marker_start(text: str, markers: Iterable[str]) -> int:
    """Where the longest tail that could grow into a marker starts; `len(text)` if none does."""
    earliest = len(text)
    for marker in markers:
        start = text.find(marker[0], max(0, len(text) - len(marker) + 1), earliest)
        while start >= 0 and not marker.startswith(text[start:]):
            start = text.find(marker[0], start + 1, earliest)
        if start >= 0:
            earliest = start
    return earliest
