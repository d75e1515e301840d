"""Collects the parser's events, and decides what the whitespace around markers belongs to."""

from callwright.toolcalls.events import Content, Reasoning
from callwright.toolcalls.parser.raw_call import RawCall, RawEvent


class EventBuffer:
    """Whitespace next to a marker is markup. All other text is kept exactly."""

    def __init__(self) -> None:
        self.has_answer = False
        """Whether there has been content or a call."""
        self.has_call = self.follows_call = False
        self._events: list[RawEvent] = []
        self._space: list[str] = []
        self._at_section_start = False
        self._to_skip = 0

    def write(self, kind: type[Content] | type[Reasoning], text: str) -> None:
        text, self._to_skip = text[self._to_skip :], max(0, self._to_skip - len(text))
        visible = text.rstrip()
        if visible:
            whole = "".join([*self._space, visible])
            if self._at_section_start:
                whole = whole.lstrip("\r\n") if "\n" in whole[:2] else whole.lstrip()
            self._events.append(kind(whole))
            self._space.clear()
            self._at_section_start = self.follows_call = False
            self.has_answer |= kind is Content
        self._space.append(text[len(visible) :])

    def add(self, event: RawEvent) -> None:
        if isinstance(event, Content):
            self.write(Content, event.text)
            return
        self._events.append(event)
        if isinstance(event, RawCall):
            self._at_section_start |= not self.has_answer
            self.has_answer = self.has_call = self.follows_call = True
            self._to_skip = 0

    def begin_section(self, *, keeps_space: bool = False) -> None:
        self._space.clear()
        self._at_section_start, self._to_skip = not keeps_space, 0

    def end(self, kind: type[Content] | type[Reasoning]) -> None:
        space = "".join(self._space)
        if space and not self.follows_call and not self._at_section_start:
            self._events.append(kind(space))

    def drain(self) -> list[RawEvent]:
        events, self._events = self._events, []
        return events

    def discard_text(self, still_held: int) -> None:
        """Drop a prefill's text, including the `still_held` characters that are not read yet."""
        self._to_skip = still_held
        self._space.clear()
        self._events = [one for one in self._events if not isinstance(one, Content | Reasoning)]
