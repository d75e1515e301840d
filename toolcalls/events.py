"""What the parser finds in a model's output."""

import enum
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any


class Code(enum.StrEnum):
    """The kinds of diagnostic. Clients match on these, so a value never changes."""

    DRIFTED_TAG = "drifted_tag"
    MISSING_WRAPPER = "missing_wrapper"
    MISSING_CLOSER = "missing_closer"
    STRAY_MARKER = "stray_marker"
    FOREIGN_DIALECT = "foreign_dialect"
    PREFIXED_NAME = "prefixed_name"
    REPAIRED_JSON = "repaired_json"
    DUPLICATE_PARAMETER = "duplicate_parameter"
    EMPTY_PARAMETER = "empty_parameter"
    RETYPED_ARGUMENT = "retyped_argument"
    CALL_IN_REASONING = "call_in_reasoning"
    REHEARSED_CALL = "rehearsed_call"
    UNKNOWN_TOOL = "unknown_tool"
    MALFORMED_CALL = "malformed_call"
    TRUNCATED_CALL = "truncated_call"
    ABANDONED_CALL = "abandoned_call"
    SURPLUS_CALL = "surplus_call"
    UNCLOSED_FENCE = "unclosed_fence"
    QUOTED_CALL = "quoted_call"
    NO_ANSWER = "no_answer"
    SCHEMA_BREACH = "schema_breach"
    RELAXED_SCHEMA = "relaxed_schema"
    TOOL_LEFT_OUT = "tool_left_out"
    CONTENT_LEFT_OUT = "content_left_out"
    FIELD_IGNORED = "field_ignored"
    HISTORY_REPAIRED = "history_repaired"


@dataclass(frozen=True)
class Content:
    text: str


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class PartialCall:
    """More of a call's arguments, as JSON text. Only the `Call` that follows is certain."""

    name: str
    text: str


@dataclass(frozen=True)
class Diagnostic:
    code: Code
    message: str
    text: str
    """The model's own text that this is about."""


Event = Content | Reasoning | PartialCall | Call | Diagnostic


def as_json(diagnostics: Iterable[Diagnostic]) -> list[dict[str, str]]:
    return [asdict(diagnostic) for diagnostic in diagnostics]


@dataclass(frozen=True)
class Parsed:
    """The events of a whole turn, gathered by kind."""

    content: str
    reasoning: str
    calls: list[Call]
    diagnostics: list[Diagnostic]

    @classmethod
    def of(cls, events: Iterable[Event]) -> "Parsed":
        events = list(events)
        return cls(
            "".join(event.text for event in events if isinstance(event, Content)),
            "".join(event.text for event in events if isinstance(event, Reasoning)),
            [event for event in events if isinstance(event, Call)],
            [event for event in events if isinstance(event, Diagnostic)],
        )
