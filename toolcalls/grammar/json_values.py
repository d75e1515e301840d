"""Rules for the JSON values that fit a schema.

llguidance's own JSON compiler fixes the order of an object's keys, so a model that writes them in
another order loses the optional ones. So it is used only for scalars.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

from callwright.toolcalls.grammar.objects import ObjectSyntax, object_body
from callwright.toolcalls.grammar.rules import Member, Rules, either, grammar_error, literal
from callwright.toolcalls.grammar.scalars import json_string, number_rule, raw_text, string_limits
from callwright.toolcalls.json_text import write_json
from callwright.toolcalls.schema.document import ALL_TYPES
from callwright.toolcalls.schema.validation import BLANKS
from callwright.toolcalls.schema.variants import Variant, Variants, item_schemas, read

_UNSUPPORTED = {
    "not": ALL_TYPES,
    "if": ALL_TYPES,
    "$dynamicRef": ALL_TYPES,
    "$recursiveRef": ALL_TYPES,
    "contains": {"array"},
    "unevaluatedItems": {"array"},
    "dependencies": {"object"},
    "dependentRequired": {"object"},
    "dependentSchemas": {"object"},
    "unevaluatedProperties": {"object"},
}
_PLAIN_KEY = r'/[^"\\\x00-\x1F]*/'
_ANY_KEY = r'/([^"\\\x00-\x1F]|\\["\\bfnrt])*/'
_TWICE_ESCAPED = r'/([^"\\\x00-\x1F]|\\\\([bfnrt]|\\["\\]))*/'


class JsonValues:
    def __init__(
        self,
        rules: Rules,
        variants: Variants,
        *,
        is_answer: bool = False,
        takes_blanks: bool = False,
        is_quoted: bool = False,
    ) -> None:
        """An answer may be indented. Its keys keep the schema's order, as no prompt shows them.

        With `takes_blanks`, an optional member may be null, and the parser then leaves it out.
        `is_quoted` makes rules for JSON that is written, escaped, inside a string.
        """
        self._rules, self._variants = rules, variants
        self.takes_blanks, self._is_quoted = takes_blanks, is_quoted
        self._gap = rules.terminal(r"/ |\n[ \t]{0,24}/") + "?" if is_answer else ""
        self._quote = literal('\\"' if is_quoted else '"')
        self._colon = rules.terminal("/: ?/")
        self._comma = f'"," {self._gap}' if is_answer else rules.terminal("/, ?/")
        self._syntax = ObjectSyntax(self._declared, self._undeclared, self._comma, is_answer)
        self._names: dict[frozenset[int], str | None] = {}
        self._reentered: set[str | None] = set()
        self.impossible: list[Variant] = []

    def value(self, schemas: Sequence[Any]) -> str | None:
        """The name of a rule, or None if no value fits all the schemas."""
        key = frozenset(id(one) for one in schemas if one is False or isinstance(one, dict))
        if key in self._names:
            self._reentered.add(self._names[key])
            return self._names[key]
        self._names[key] = name = self._rules.reserve()
        variants = self._variants.of(schemas)
        if options := [option for variant in variants for option in self.options(variant)]:
            self._rules.define(name, either(dict.fromkeys(options)))
            return name
        self._names[key] = None
        if name in self._reentered:  # a recursive rule already refers to this name
            self._rules.define(name, '"null"')
            self._variants.relax(variants[0].parts[0], "$ref", "no value fits this recursion")
        return None

    def options(self, variant: Variant, types: frozenset[str] = ALL_TYPES) -> list[str]:
        """A rule for each kind of value that fits."""
        if (choices := self._variants.choices(variant)) is not None:
            options = self._rules.any_of(map(self._written, choices))
        else:
            self.note_unsupported(variant)
            options = list(filter(None, self._by_type(variant, variant.types & types)))
        if not options:
            self.impossible.append(variant)
        return options

    def object(self, variant: Variant) -> str | None:
        body = object_body(self._rules, self._variants, variant, self._syntax, is_arguments=False)
        return self._enclosed("{", body.rule, "}", body.may_be_empty)

    def arguments(self, variant: Variant) -> tuple[str | None, str]:
        """Rules for a call's arguments, and for their start up to the end of any member."""
        syntax = self._syntax._replace(declared=self._argument)
        body = object_body(self._rules, self._variants, variant, syntax, is_arguments=True)
        whole = self._enclosed("{", body.rule, "}", body.may_be_empty)
        return whole, f'"{{" {body.unfinished()}'

    def note_unsupported(self, variant: Variant) -> None:
        for part in variant.parts:
            for keyword in part.keys() & _UNSUPPORTED.keys():
                if variant.types & _UNSUPPORTED[keyword]:
                    self._variants.relax(part, keyword, "a grammar cannot express it")

    def _by_type(self, variant: Variant, types: frozenset[str]) -> Iterator[str | None]:
        if "null" in types:
            yield '"null"'
        if "boolean" in types:
            yield '"true" | "false"'
        if "integer" in types:
            yield number_rule(self._rules, self._variants, variant)
        if "string" in types:
            yield self._string(variant)
        if "array" in types:
            yield self._array(variant)
        if "object" in types:
            yield self.object(variant)

    def _string(self, variant: Variant) -> str | None:
        limits = string_limits(self._variants, variant, lambda some: f"start: {json_string(some)}")
        if limits is None or not self._is_quoted:
            return None if limits is None else self._rules.rule(json_string(limits))
        text = f"{_PLAIN_KEY} & {raw_text(limits)}" if limits else _TWICE_ESCAPED
        string = f"{self._quote} ({text}) {self._quote}"
        return None if grammar_error(f"start: S\nS: {string}") else self._rules.terminal(string)

    def _written(self, value: Any) -> str:
        return write_json(write_json(value))[1:-1] if self._is_quoted else write_json(value)

    def _array(self, variant: Variant) -> str | None:
        fewest = max(0, int(max(variant.all("minItems"), default=0)))
        most = min(map(int, variant.all("maxItems")), default=None)
        for part in variant.parts:
            if read(part, "uniqueItems") and (most is None or most > 1):
                self._variants.relax(part, "uniqueItems", "a grammar cannot express it")

        placed = max((len(item_schemas(part)[0]) for part in variant.parts), default=0)
        items: list[str] = []  # one rule a position; the last also covers all later positions
        for index in range(placed + 1):
            item = self.value(variant.item(index))
            if item is None or index == most:
                most = index if most is None else min(most, index)
                break
            items.append(item)
        if most is not None and fewest > most:
            return None

        body = None
        for index, item in reversed(list(enumerate(items))):
            if index == placed:
                repeats = f"{max(fewest - index - 1, 0)},{'' if most is None else most - index - 1}"
                rest = f"({self._comma} {item}){{{repeats}}}" if repeats != "0,0" else ""
            else:
                rest = f"({self._comma} {body}){'?' * (index + 1 >= fewest)}" if body else ""
            body = self._rules.rule(f"{item} {rest}")
        return self._enclosed("[", body, "]", fewest == 0)

    def _enclosed(self, left: str, body: str | None, right: str, may_be_empty: bool) -> str | None:
        if body is None:
            return f'"{left}" "{right}"' if may_be_empty else None
        inside = f"({self._gap} {body} {self._gap}){'?' * may_be_empty}"
        return self._rules.rule(f'"{left}" {inside} "{right}"')

    def _declared(self, name: str, schemas: Sequence[Any], may_be_blank: bool) -> Member | None:
        if (value := self.value(schemas)) is None:
            return None
        if may_be_blank and self.takes_blanks:
            value = f'({value} | "null" | "None")'
        return Member(f"{literal(self._written(name))} {self._colon} {value}")

    def _argument(self, name: str, schemas: Sequence[Any], may_be_blank: bool) -> Member | None:
        """Like `_declared`, but a blank may be a string too."""
        member = self._declared(name, schemas, may_be_blank)
        if member is None or not (may_be_blank and self.takes_blanks):
            return member
        options = self._rules.any_of(map(write_json, BLANKS))
        # A model that opens a quote may be about to write its value inside it. If only "" could
        # follow, that value would be lost.
        is_text = any("string" in one.types for one in self._variants.of(schemas))
        if not is_text and (quoted := self._quoted.value(schemas)):
            options.append(rf'"\"" {quoted} "\""')
        return Member(
            either([member.rule, f"{literal(write_json(name))} {self._colon} {either(options)}"])
        )

    @functools.cached_property
    def _quoted(self) -> "JsonValues":
        return JsonValues(self._rules, self._variants, takes_blanks=True, is_quoted=True)

    def _undeclared(
        self, limits: Sequence[str], taken: Sequence[str], schemas: Sequence[Any]
    ) -> str | None:
        others = [f"~{literal(write_json(name)[1:-1])}" for name in taken]
        text = " & ".join([_PLAIN_KEY if limits or self._is_quoted else _ANY_KEY, *limits, *others])
        key = f"{self._quote} ({text}) {self._quote}"
        if (value := self.value(schemas)) is None or (
            limits and grammar_error(f"start: K\nK: {key}")
        ):
            return None
        return f"{self._rules.terminal(key)} {self._colon} {value}"
