"""Groups a reply's events into content blocks. Each begins, grows and ends before the next."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from callwright.toolcalls.events import Call, Content, PartialCall, Reasoning
from callwright.toolcalls.json_text import read_strict_json, write_json

Kind = Literal["reasoning", "text", "call"]


@dataclass(eq=False)
class Block:
    kind: Kind
    name: str = ""
    """For a call, the tool."""
    call: Call | None = None
    """Set when the block ends. It stays None for a streamed call that was never completed."""
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """For a call, its arguments as JSON."""
        return "".join(self.pieces)


class Change(NamedTuple):
    stage: Literal["begin", "grow", "end"]
    block: Block
    text: str = ""


class BlockBuilder:
    def __init__(self) -> None:
        self.all: list[Block] = []
        self._open: Block | None = None

    def add(self, event: Content | Reasoning | PartialCall | Call) -> Iterator[Change]:
        if isinstance(event, Call):
            yield from self._complete(event)
        elif isinstance(event, PartialCall):
            yield from self._grow("call", event.text, event.name)
        elif event.text:
            yield from self._grow("text" if isinstance(event, Content) else "reasoning", event.text)

    def end(self) -> Iterator[Change]:
        if block := self._open:
            self._open = None
            yield Change("end", block)

    def _grow(
        self, kind: Kind, text: str, name: str = "", call: Call | None = None
    ) -> Iterator[Change]:
        if self._open is None or (self._open.kind, self._open.name) != (kind, name):
            yield from self.end()
            self._open = Block(kind, name, call)
            self.all.append(self._open)
            yield Change("begin", self._open)
        self._open.call = call
        if text:
            self._open.pieces.append(text)
            yield Change("grow", self._open, text)

    def _complete(self, call: Call) -> Iterator[Change]:
        shown = self._open.text if self._open and self._open.name == call.name else ""
        rest = _rest_of(shown, call)
        if rest is None:  # a repair changed what was streamed, so the call is sent again
            yield from self.end()
            rest = write_json(call.arguments)
        yield from self._grow("call", rest, call.name, call)
        yield from self.end()


def _rest_of(shown: str, call: Call) -> str | None:
    """The JSON that completes the streamed arguments, or None if they differ from the call's."""
    if (whole := write_json(call.arguments)).startswith(shown):
        return whole[len(shown) :]
    with contextlib.suppress(ValueError):
        return "" if read_strict_json(shown) == call.arguments else None
    return None
