"""Builds a Lark grammar, in llguidance's syntax, a rule at a time."""

import functools
import json
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import llguidance

from callwright.toolcalls.schema.deadline import seconds_left

ANY_TEXT = "/(?s:.*)/"
PARAMETER_BITS = 64  # a parametric rule has this many bits to record which members it has seen
_MOST_RULES = 20_000


class TooLargeError(ValueError):
    pass


class Member(NamedTuple):
    """A key with its value."""

    rule: str
    when_last: str | None = None
    """An alternative rule, allowed only once no other required member is missing."""
    is_required: bool = False


class Rules:
    def __init__(self) -> None:
        self._lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._count = 0

    def text(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def reserve(self, prefix: str = "rule") -> str:
        self._count += 1
        if self._count > _MOST_RULES:
            raise TooLargeError(f"it needs more than {_MOST_RULES} rules")
        return f"{prefix}_{self._count}"

    def define(self, head: str, body: str) -> None:
        self._lines.append(f"{head}: {body}")

    def rule(self, body: str) -> str:
        return self._add("rule", body)

    def terminal(self, body: str) -> str:
        """Matched as one regular expression, which is much faster than a rule."""
        return self._add("TERMINAL", body)

    def any_of(self, texts: Iterable[str]) -> list[str]:
        """One terminal for all the texts, however many; or none if there are none."""
        literals = list(map(literal, texts))
        return [self.terminal(either(literals))] if literals else []

    def lazy(self, body: str) -> str:
        """A terminal that ends as soon as it can."""
        return self._add("lazy", body, "[lazy]")

    def members(
        self, members: Sequence[Member], extra: str | None, separator: str, *, in_order: bool
    ) -> str:
        """One or more members: each required one, none twice, and any number of extras."""
        if in_order or not 0 < len(members) <= PARAMETER_BITS:
            return self._in_order(members, extra, separator)
        members = sorted(members, key=lambda member: not member.is_required)
        required = sum(member.is_required for member in members)
        some, rest = self.reserve(), self.reserve()
        is_complete = f"is_ones([0:{required}])" if required else "true"
        options = [f"{extra} {rest}::_"] if extra else []
        for bit, member in enumerate(members):
            then, is_new = f"{rest}::set_bit({bit})", f"bit_clear({bit})"
            options.append(f"{member.rule} {then} %if {is_new}")
            if member.when_last:
                nearly = f"bit_count_eq([0:{required}], {required - 1})"
                is_last = nearly if member.is_required else is_complete
                options.append(f"{member.when_last} {then} %if and({is_new}, {is_last})")
        has_more = "true" if extra else f"not(is_ones([0:{len(members)}]))"
        self.define(f"{some}::_", " | ".join(options))
        self.define(f"{rest}::_", f'"" %if {is_complete} | {separator} {some}::_ %if {has_more}')
        return self.rule(f"{some}::0x0")

    def _in_order(self, members: Sequence[Member], extra: str | None, separator: str) -> str:
        some = self.rule(f"{extra} ({separator} {extra})*") if extra else None
        may_end = True
        for member in reversed(members):
            rest = f"({separator} {some}){'?' * may_end}" if some else ""
            without = [some] if some and not member.is_required else []
            some = self.rule(" | ".join([f"{member.rule} {rest}", *without]))
            may_end &= not member.is_required
        assert some is not None
        return some

    def _add(self, prefix: str, body: str, options: str = "") -> str:
        if (prefix, body) not in self._names:
            self._names[prefix, body] = name = self.reserve(prefix)
            self.define(name + options, body)
        return self._names[prefix, body]


def literal(text: str) -> str:
    # Half of a surrogate pair has no UTF-8, so no model can write it.
    text = text.encode(errors="replace").decode()
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"


@functools.lru_cache(4096)
def grammar_error(grammar: str) -> str | None:
    """llguidance's error for a small grammar, or None if it compiles."""
    seconds_left()
    limits = llguidance.LLParserLimits(verbose_errors=False)
    matcher = llguidance.LLMatcher(_bytes(), grammar, log_level=0, limits=limits)
    matcher.compute_bitmask()
    return matcher.get_error() or None


@functools.cache
def _bytes() -> llguidance.LLTokenizer:
    return llguidance.LLTokenizer("byte")
