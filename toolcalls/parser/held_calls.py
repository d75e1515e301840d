"""Calls that wait for what follows them, since that decides whether the model meant them."""

from callwright.toolcalls.events import Code, Content, Diagnostic
from callwright.toolcalls.parser.event_buffer import EventBuffer
from callwright.toolcalls.parser.raw_call import RawCall
from callwright.toolcalls.toolbox import Toolbox


class HeldCalls:
    def __init__(self, tools: Toolbox, events: EventBuffer) -> None:
        self.unclosed: RawCall | None = None
        self.in_reasoning: list[RawCall] = []
        self._tools, self._events = tools, events

    def add(self, call: RawCall, *, is_closed: bool) -> None:
        """A call in the answer. Unless it is closed, it is held in case the model starts again."""
        if (last := self.unclosed) and last.is_abandoned_for(call, self._tools):
            message = "the model abandoned this call and began another"
            if call.rejection(self._tools) and not call.is_cut_short:  # no call takes its place
                self._events.add(Content(last.text))
            self._events.add(Diagnostic(Code.ABANDONED_CALL, message, last.text))
        else:
            self.release_unclosed()
        self.unclosed = call
        if is_closed:
            self.release_unclosed()

    def release_unclosed(self) -> None:
        call, self.unclosed = self.unclosed, None
        if call and (rejection := call.rejection(self._tools)):
            for event in rejection:
                self._events.add(event)
        elif call:
            self._events.add(call)

    def release_reasoning(self, *, is_cut_short: bool) -> None:
        """Calls inside the reasoning count only if the model then stopped without an answer."""
        events = self._events
        were_meant = not (events.content or events.has_call or is_cut_short)
        made: set[str] = set()
        for call in self.in_reasoning:
            call.note(Code.CALL_IN_REASONING, "the call was written inside the reasoning")
            key = repr((self._tools.resolve(call.name or ""), call.arguments))
            if rejection := call.rejection(self._tools):
                events.add(rejection[-1])  # the text is part of the reasoning already
            elif were_meant and key not in made:
                made.add(key)
                events.add(call)
            else:
                message = "a call inside the reasoning was taken as a rehearsal"
                events.add(Diagnostic(Code.REHEARSED_CALL, message, call.text))
