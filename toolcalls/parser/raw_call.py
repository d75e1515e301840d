"""A call as the model wrote it, before it is validated against its tool's schema."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from callwright.toolcalls.events import Call, Code, Content, Diagnostic, Event
from callwright.toolcalls.schema.repair import ArgumentRepair, Repaired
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
    ends_in_value: bool = False
    """Whether its last value has no closer, and so may be unfinished."""
    is_constrained: bool = False
    may_be_undeclared: bool = False
    """Whether it counts as a call even if no tool has its name."""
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
        is_passed_on = self.may_be_undeclared and tools.is_undeclared(self.name)
        if tools.resolve(self.name) is None and not is_passed_on:
            message = f"{self.name[:200]!r} is not a tool that may be called"
            return [Content(self.text), Diagnostic(Code.UNKNOWN_TOOL, message, self.text)]
        return []

    def events(self, tools: Toolbox) -> list[Event]:
        """The call and its diagnostics. It must have no `rejection`."""
        name, notes = tools.resolve(self.name or ""), dict(self.repairs)
        arguments, left_out, unquoted = self._repaired(tools)
        call = Call(name or self.name or "", arguments)
        if name is None:
            notes = {Code.UNKNOWN_TOOL: f"{self.name!r} is not a declared tool", **notes}
        elif name != self.name:
            notes[Code.PREFIXED_NAME] = f"read {self.name!r} as {name!r}"
        if left_out:
            notes[Code.EMPTY_PARAMETER] = f"left out the blank {', '.join(left_out):.500}"
        if unquoted:
            notes[Code.RETYPED_ARGUMENT] = f"read the string at {', '.join(unquoted):.500} as JSON"
        if breach := tools.breach(call):
            notes[Code.SCHEMA_BREACH] = f"the arguments do not fit the schema of {name}: {breach}"
        return [call, *(Diagnostic(code, message, self.text) for code, message in notes.items())]

    def is_abandoned_for(self, later: "RawCall", tools: Toolbox) -> bool:
        """Whether this unclosed call was given up, or merely lost its closers before the next."""
        if self.name is None:
            return later.name is not None and later.name in self.text
        if self.ends_in_value and self.name == later.name:
            return True
        name, own = tools.resolve(self.name), self._repaired(tools).value
        is_repeated = (
            self.name == later.name and own.items() <= later._repaired(tools).value.items()
        )
        return is_repeated or bool(name and tools.breach(Call(name, own)))

    def _repaired(self, tools: Toolbox) -> Repaired:
        name = tools.resolve(self.name or "")
        # A grammar admits a quoted number, because it must admit the quote that begins "".
        repair = ArgumentRepair(
            tools.schema(name),
            drops_blanks=name not in tools.strict,
            unquotes_scalars=self.is_constrained,
        )
        return repair.of(self.typed_arguments() if self.typed_arguments else self.arguments)


RawEvent = Event | RawCall
