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
        elif call and _is_fault_of(call, event):
            outcomes[-1], call = "failed", None
        elif event.code != Code.STRAY_MARKER:  # that one may come among a call's own
            outcomes += ["failed"] if event.code in LOST else []
            call = None
    return outcomes


def _is_fault_of(call: Call, diagnostic: Diagnostic) -> bool:
    """An undeclared tool may be reported with its call, or on its own."""
    is_unknown = diagnostic.code == Code.UNKNOWN_TOOL and repr(call.name) in diagnostic.message
    return is_unknown or diagnostic.code == Code.SCHEMA_BREACH
