"""The limits on a string or a number, less those that llguidance cannot enforce."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from callwright.toolcalls.grammar.patterns import format_pattern
from callwright.toolcalls.grammar.rules import fault_in
from callwright.toolcalls.shapes import Shape, Shapes, read

Limits = list[tuple[str, Any]]

STRING_KEYWORDS = ("minLength", "maxLength", "pattern", "format")
NUMBER_KEYWORDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_WIDEST = 10**18  # llguidance's ranges are 64-bit
_OPTIONS = {"whitespace_flexible": False, "json_allow_general_unicode_escapes": True}


def enforceable(
    shapes: Shapes, shape: Shape, keywords: Sequence[str], *grammars: Callable[[Limits], str]
) -> Limits | None:
    """The limits that each of these grammars compiles with. None if no value is within them."""

    def fault(limits: Limits) -> str | None:
        return next(filter(None, (fault_in(grammar(limits)) for grammar in grammars)), None)

    stated = []
    for part in shape.parts:
        for keyword in keywords:
            if (value := read(part, keyword)) is None:
                continue
            if keyword != "format":
                stated.append(
                    (part, keyword, (keyword, int(value) if "Length" in keyword else value))
                )
            elif pattern := format_pattern(value):
                stated.append((part, keyword, ("pattern", pattern)))
            else:
                shapes.relax(part, keyword, f"{value[:50]!r} is not a known format")
    everything = [limit for _, _, limit in stated]
    if not stated or not fault(everything):
        return everything

    kept: Limits = []
    for part, keyword, limit in stated:
        if not (message := fault([*kept, limit])):
            kept.append(limit)
        elif "nsatisfiable" in message:
            return None
        else:
            shapes.relax(part, keyword, f"llguidance refuses {json.dumps(part[keyword])[:100]}")
    return kept


def json_scalar(kind: str, limits: Limits) -> str:
    """The body of a rule for one JSON string or number."""
    if kind != "string":
        # Without an end to its range, a number could grow until it is no longer finite.
        limits = [(k, v) for k, v in limits if k == "multipleOf" or not _is_beyond_reach(k, v)]
        limits += [("minimum", -_WIDEST), ("maximum", _WIDEST)]
    parts = [{"type": kind}, *({keyword: value} for keyword, value in limits)]
    return "%json " + json.dumps({"x-guidance": _OPTIONS, "allOf": parts})


def _is_beyond_reach(keyword: str, bound: float) -> bool:
    return bound > _WIDEST if "aximum" in keyword else bound < -_WIDEST
