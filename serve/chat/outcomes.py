"""Classifies each tool call that a model began, for the metrics and the log."""

from collections.abc import Iterable
from typing import Literal

from callwright.toolcalls.events import Call, Code, Diagnostic, Event

Outcome = Literal["clean", "forced", "repaired", "failed"]

LOST = {Code.UNKNOWN_TOOL, Code.MALFORMED_CALL, Code.TRUNCATED_CALL, Code.UNCLOSED_FENCE}
REPAIRS = {
    Code.DRIFTED_TAG,
    Code.MISSING_WRAPPER,
    Code.MISSING_CLOSER,
    Code.FOREIGN_DIALECT,
    Code.PREFIXED_NAME,
    Code.REPAIRED_JSON,
    Code.DUPLICATE_PARAMETER,
    Code.CALL_IN_REASONING,
}


def call_outcomes(events: Iterable[Event], *, is_forced: bool) -> list[Outcome]:
    """The parser gives a call's diagnostics straight after it. The worst one is the outcome."""
    outcomes: list[Outcome] = []
    follows_call = False
    for event in events:
        code = event.code if isinstance(event, Diagnostic) else None
        if isinstance(event, Call):
            outcomes.append("forced" if is_forced else "clean")
            follows_call = True
        elif code in REPAIRS and follows_call:
            outcomes[-1] = "repaired"
        else:
            if code == Code.SCHEMA_BREACH and follows_call:
                outcomes[-1] = "failed"
            elif code in LOST:
                outcomes.append("failed")
            follows_call = False
    return outcomes
