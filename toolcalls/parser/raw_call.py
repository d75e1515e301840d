"""A call as it was written, before it is checked against the declared tools."""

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

    def note(self, code: Code, message: str) -> None:
        self.repairs.setdefault(code, message)

    def events(self, tools: Toolbox) -> list[Event]:
        """Its call and diagnostics. Text that gives no call is returned too, unless it was cut."""
        if self.is_cut_short:
            message = "the output was cut off before the call was complete"
            return [Diagnostic(Code.TRUNCATED_CALL, message, self.text)]
        if self.name is None:
            message = "this looks like a call, but cannot be read as one"
            return [Content(self.text), Diagnostic(Code.MALFORMED_CALL, message, self.text)]
        if (name := tools.resolve(self.name)) is None:
            message = f"{self.name[:200]!r} is not a tool that may be called"
            return [Content(self.text), Diagnostic(Code.UNKNOWN_TOOL, message, self.text)]
        call, notes = Call(name, self.arguments), dict(self.repairs)
        if name != self.name:
            notes[Code.PREFIXED_NAME] = f"read {self.name!r} as {name!r}"
        if breach := tools.breach(call):
            notes[Code.SCHEMA_BREACH] = f"the arguments do not fit the schema of {name}: {breach}"
        return [call, *(Diagnostic(code, message, self.text) for code, message in notes.items())]
