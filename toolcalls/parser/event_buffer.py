"""Collects the parser's events, and decides what the whitespace around markers belongs to."""

from callwright.toolcalls.events import Content, Reasoning
from callwright.toolcalls.parser.raw_call import RawCall, RawEvent
from callwright.toolcalls.parser.stops import StopFilter


class EventBuffer:
    """Whitespace next to a marker is markup. All other text is kept exactly."""

    def __init__(self) -> None:
        self.has_answer = False
        """Whether the model has written content or a call."""
        self.has_call = self.follows_call = False
        self.at_section_start = False
        self.content: list[str] = []
        """The answer's text, as far as it has been emitted."""
        self.stops: StopFilter | None = None
        self._events: list[RawEvent] = []
        self._space: list[str] = []
        self._to_skip = 0

    @property
    def is_stopped(self) -> bool:
        return bool(self.stops and self.stops.found)

    def write(self, kind: type[Content] | type[Reasoning], text: str) -> None:
        text, self._to_skip = text[self._to_skip :], max(0, self._to_skip - len(text))
        visible = text.rstrip()
        if visible:
            kept = whole = "".join([*self._space, visible])
            if self.at_section_start:
                kept = whole.lstrip("\r\n") if "\n" in whole[:2] else whole.lstrip()
                if self.stops and kind is Content:
                    self.stops.push_markup(whole.removesuffix(kept))
            self._emit(kind, kept)
            self._space.clear()
            self.at_section_start = self.follows_call = False
            self.has_answer |= kind is Content
        self._space.append(text[len(visible) :])

    def add(self, event: RawEvent) -> None:
        if isinstance(event, Content):
            self.write(Content, event.text)
            return
        self._emit(Content, "", final=True)
        self._events.append(event)
        if isinstance(event, RawCall):
            self.at_section_start |= not self.has_answer
            self.has_answer = self.has_call = self.follows_call = True
            self._to_skip = 0

    def begin_section(self, *, keeps_space: bool = False) -> None:
        self._space.clear()
        self.at_section_start, self._to_skip = not keeps_space, 0

    def drop_space(self) -> None:
        """The whitespace that is held stood before a marker that has been dropped."""
        self._space.clear()
        self.at_section_start |= not self.has_answer

    def end(self, kind: type[Content] | type[Reasoning]) -> None:
        is_markup = self.follows_call or self.at_section_start
        self._emit(kind, "" if is_markup else "".join(self._space), final=True)

    def drain(self) -> list[RawEvent]:
        events, self._events = self._events, []
        return events

    def discard_text(self, still_held: int) -> None:
        """Drop a prefill's text, including the `still_held` characters that are not read yet."""
        self._to_skip = still_held
        self._space.clear()
        self._events = [one for one in self._events if not isinstance(one, Content | Reasoning)]

    def _emit(self, kind: type[Content] | type[Reasoning], text: str, final: bool = False) -> None:
        if self.stops and kind is Content:
            text = self.stops.push(text, final=final)
        if text:
            self._events.append(kind(text))
            self.content += [text] * (kind is Content)
