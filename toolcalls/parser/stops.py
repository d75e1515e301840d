"""Stop strings, which apply to the answer's text and never to reasoning or a call."""

from collections.abc import Sequence
from typing import Protocol


class StopFilter(Protocol):
    """What the parser needs of the engine's `StopStrings`."""

    strings: Sequence[str]
    found: str | None
    is_active: bool

    def push(self, text: str, *, final: bool = False) -> str: ...

    def push_markup(self, text: str) -> None: ...
