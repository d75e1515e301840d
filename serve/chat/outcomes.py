"""Classifies each tool call that a model began, for the metrics and the log."""

from collections.abc import Iterable
from typing import Literal

from callwright.toolcalls.events import Call, Code, Diagnostic, Event

Outcome = Literal["clean", "forced", "repaired", "failed"]

LOST = {
    Code.UNKNOWN_TOOL,
    Code.MALFORMED_CALL,
    Code.TRUNCATED_CALL,
    Code.UNCLOSED_FENCE,
    Code.QUOTED_CALL,
}
FAILURES = {*LOST, Code.SCHEMA_BREACH}
REPAIRS = {
    Code.DRIFTED_TAG,
    Code.MISSING_WRAPPER,
    Code.MISSING_CLOSER,
    Code.FOREIGN_DIALECT,
    Code.PREFIXED_NAME,
    Code.REPAIRED_JSON,
    Code.DUPLICATE_PARAMETER,
    Code.EMPTY_PARAMETER,
    Code.RETYPED_ARGUMENT,
    Code.CALL_IN_REASONING,
}


def call_outcomes(events: Iterable[Event], *, is_forced: bool) -> list[Outcome]:
    """The parser gives a call's diagnostics straight after it. The worst one is the outcome."""
    outcomes: list[Outcome] = []
    call: Call | None = None  # the one whose diagnostics are being read
    for event in events:
        if isinstance(event, Call):
            outcomes.append("forced" if is_forced else "clean")
            call = event
        elif not isinstance(event, Diagnostic):
            call = None
        elif call and event.code in REPAIRS:
            outcomes[-1] = "repaired"
        elif (
            call
            and event.code in (Code.SCHEMA_BREACH, Code.UNKNOWN_TOOL)
            and _is_about(event, call)
        ):
            outcomes[-1], call = "failed", None
        else:
            outcomes += ["failed"] if event.code in LOST else []
            call = None
    return outcomes


def _is_about(diagnostic: Diagnostic, call: Call) -> bool:
    """An undeclared tool may be reported with its call, or on its own."""
    return diagnostic.code == Code.SCHEMA_BREACH or repr(call.name) in diagnostic.message
