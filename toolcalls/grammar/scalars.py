"""Rules for strings and numbers. A limit that llguidance cannot enforce is reported as relaxed."""

import json
import math
from collections.abc import Callable, Iterator
from decimal import Decimal
from fractions import Fraction
from typing import Any

from callwright.toolcalls.grammar.numbers import fractions_for, inclusive, number
from callwright.toolcalls.grammar.patterns import check_length, unanchored
from callwright.toolcalls.grammar.rules import Rules, grammar_error
from callwright.toolcalls.schema.formats import format_pattern
from callwright.toolcalls.schema.variants import Variant, Variants, read

Limits = list[tuple[str, Any]]

_STRING_KEYWORDS = ("minLength", "maxLength", "pattern", "format")
_WIDEST = 9 * 10**18  # llguidance's integers are 64-bit
_LARGEST_STEP = 2**20  # its time grows with the step, and it cannot be interrupted
_OPTIONS = {"whitespace_flexible": False, "json_allow_general_unicode_escapes": True}


def string_limits(
    variants: Variants, variant: Variant, *grammars: Callable[[Limits], str]
) -> Limits | None:
    """The limits that each of these grammars compiles with. None if no value is within them."""

    def fault(limits: Limits) -> str | None:
        return next(filter(None, (grammar_error(grammar(limits)) for grammar in grammars)), None)

    stated = list(_stated_limits(variants, variant))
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
            variants.relax(part, keyword, f"llguidance refuses {json.dumps(part[keyword])[:100]}")
    return kept


def _stated_limits(
    variants: Variants, variant: Variant
) -> Iterator[tuple[Any, str, tuple[str, Any]]]:
    """Yields (subschema, keyword, limit) for each limit on a string."""
    for part in variant.parts:
        for keyword in _STRING_KEYWORDS:
            if (value := read(part, keyword)) is None:
                continue
            if keyword == "pattern":
                check_length(value)
            if keyword != "format":
                yield part, keyword, (keyword, int(value) if "Length" in keyword else value)
            elif pattern := format_pattern(value):
                yield part, keyword, ("pattern", pattern)


def json_string(limits: Limits) -> str:
    return _json("string", limits)


def raw_text(limits: Limits) -> str:
    """A terminal for a string's own characters, with no quotes or escapes."""
    fewest = max([0, *(value for keyword, value in limits if keyword == "minLength")])
    most = min((value for keyword, value in limits if keyword == "maxLength"), default="")
    patterns = [unanchored(value) for keyword, value in limits if keyword == "pattern"]
    return " & ".join([f"/(?s:.{{{fewest},{most}}})/", *patterns])


def number_rule(rules: Rules, variants: Variants, variant: Variant) -> str | None:
    """None if no number fits."""
    step = _step(variants, variant)
    is_integer = step is not None and step.denominator == 1
    low, high = (_bound(variant, is_upper, is_integer) for is_upper in (False, True))
    if step is not None and step > 1:
        body = _multiples(step, low, high)
        return None if grammar_error(f"start: {body}") else rules.rule(body)
    fraction = None if step is None else fractions_for(step) if "number" in variant.types else ""
    terminal = number(low, high, fraction)
    if terminal is None or (step and not is_integer and grammar_error(f"start: N\nN: {terminal}")):
        return None
    return rules.terminal(terminal)


def _step(variants: Variants, variant: Variant) -> Fraction | None:
    """What every value is a multiple of, if anything."""
    step = None if "number" in variant.types else Fraction(1)
    for part in variant.parts:
        if (value := read(part, "multipleOf")) is None:
            continue
        own = Fraction(Decimal(repr(value)))
        joint = own if step is None else _common_multiple(step, own)
        if own > 0 and _is_enforceable(joint):
            step = joint
        else:
            variants.relax(part, "multipleOf", "it is not a small whole number, or one over one")
    return step


def _is_enforceable(step: Fraction) -> bool:
    if fractions_for(step):
        return True
    if step.denominator != 1 or step > _LARGEST_STEP:
        return False
    return not grammar_error(f"start: {_multiples(step, None, None)}")


def _bound(variant: Variant, is_upper: bool, is_integer: bool) -> Decimal | None:
    keywords = ("maximum", "exclusiveMaximum") if is_upper else ("minimum", "exclusiveMinimum")
    bounds = [
        inclusive(value, is_upper=is_upper, is_exclusive=is_exclusive, is_integer=is_integer)
        for is_exclusive, keyword in zip((False, True), keywords, strict=True)
        for value in variant.all(keyword)
    ]
    return (min if is_upper else max)(bounds) if bounds else None


def _multiples(step: Fraction, low: Decimal | None, high: Decimal | None) -> str:
    least = -_WIDEST if low is None else max(int(low), -_WIDEST)
    most = _WIDEST if high is None else min(int(high), _WIDEST)
    return _json("integer", [("multipleOf", int(step)), ("minimum", least), ("maximum", most)])


def _common_multiple(one: Fraction, other: Fraction) -> Fraction:
    numerator = math.lcm(one.numerator, other.numerator)
    return Fraction(numerator, math.gcd(one.denominator, other.denominator))


def _json(kind: str, limits: Limits) -> str:
    parts = [{"type": kind}, *({keyword: value} for keyword, value in limits)]
    return "%json " + json.dumps({"x-guidance": _OPTIONS, "allOf": parts})
