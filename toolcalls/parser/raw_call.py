"""A call as the model wrote it, before it is validated against its tool's schema."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from callwright.toolcalls.events import Call, Code, Content, Diagnostic, Event
from callwright.toolcalls.toolbox import Toolbox


@dataclass
class RawCall:
    text: str = ""
    name: str | None = None
    """None if the text could not be read as a call."""
    arguments: dict[str, Any] = field(default_factory=dict)
    is_closed: bool = False
    """Whether the model finished it. If not, it counts only when the model chose to stop."""
    is_cut_short: bool = False
    repairs: dict[Code, str] = field(default_factory=dict)
    typed_arguments: Callable[[], dict[str, Any]] | None = None
    """Replaces `arguments` when choosing their types needs validation, which can be slow."""

    def note(self, code: Code, message: str) -> None:
        self.repairs.setdefault(code, message)

    def rejection(self, tools: Toolbox) -> list[Event]:
        """Empty if this is a call. Otherwise its text, unless that was cut off, and the reason."""
        if self.is_cut_short:
            message = "the output was cut off before the call was complete"
            return [Diagnostic(Code.TRUNCATED_CALL, message, self.text)]
        if self.name is None:
            message = "this looks like a call, but cannot be read as one"
            return [Content(self.text), Diagnostic(Code.MALFORMED_CALL, message, self.text)]
        if tools.resolve(self.name) is None:
            message = f"{self.name[:200]!r} is not a tool that may be called"
            return [Content(self.text), Diagnostic(Code.UNKNOWN_TOOL, message, self.text)]
        return []

    def events(self, tools: Toolbox) -> list[Event]:
        """The call and its diagnostics. It must have no `rejection`."""
        name, notes = tools.resolve(self.name or "") or "", dict(self.repairs)
        call = Call(name, self.typed_arguments() if self.typed_arguments else self.arguments)
        if name != self.name:
            notes[Code.PREFIXED_NAME] = f"read {self.name!r} as {name!r}"
        if breach := tools.breach(call):
            notes[Code.SCHEMA_BREACH] = f"the arguments do not fit the schema of {name}: {breach}"
        return [call, *(Diagnostic(code, message, self.text) for code, message in notes.items())]


RawEvent = Event | RawCall
