"""Rules for the JSON values that fit a schema.

llguidance's own JSON compiler fixes the order of an object's keys, so a model that writes them in
another order loses the optional ones. So it is used only for scalars.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from callwright.toolcalls.grammar.objects import ObjectSyntax, object_body
from callwright.toolcalls.grammar.rules import Member, Rules, either, grammar_error, literal
from callwright.toolcalls.grammar.scalars import json_string, number_rule, string_limits
from callwright.toolcalls.json_text import write_json
from callwright.toolcalls.schema.variants import ALL_TYPES, Variant, Variants, read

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


class JsonValues:
    def __init__(self, rules: Rules, variants: Variants, *, is_answer: bool = False) -> None:
        """An answer may be indented. Its keys keep the schema's order, as no prompt shows them."""
        self._rules, self._variants = rules, variants
        self._gap = rules.terminal(r"/ |\n[ \t]{0,24}/") + "?" if is_answer else ""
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
            options = self._rules.any_of(map(write_json, choices))
        else:
            self.note_unsupported(variant)
            options = list(filter(None, self._by_type(variant, variant.types & types)))
        if not options:
            self.impossible.append(variant)
        return options

    def object(self, variant: Variant, *, is_arguments: bool = False) -> str | None:
        body, may_be_empty = object_body(
            self._rules, self._variants, variant, self._syntax, is_arguments=is_arguments
        )
        return self._enclosed("{", body, "}", may_be_empty)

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
        return None if limits is None else self._rules.rule(json_string(limits))

    def _array(self, variant: Variant) -> str | None:
        fewest = max(0, int(max(variant.all("minItems"), default=0)))
        most = min(map(int, variant.all("maxItems")), default=None)
        for part in variant.parts:
            if read(part, "uniqueItems") and (most is None or most > 1):
                self._variants.relax(part, "uniqueItems", "a grammar cannot express it")

        layouts = [_item_schemas(part) for part in variant.parts]
        placed = max((len(prefix) for prefix, _ in layouts), default=0)
        items: list[str] = []  # one rule a position; the last also covers all later positions
        for index in range(placed + 1):
            item = self.value([p[index] if index < len(p) else rest for p, rest in layouts])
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

    def _declared(self, name: str, schemas: Sequence[Any], is_required: bool) -> Member | None:
        if (value := self.value(schemas)) is None:
            return None
        return Member(f"{literal(write_json(name))} {self._colon} {value}", is_required)

    def _undeclared(
        self, limits: Sequence[str], taken: Sequence[str], schemas: Sequence[Any]
    ) -> str | None:
        others = [f"~{literal(write_json(name)[1:-1])}" for name in taken]
        text = " & ".join([_PLAIN_KEY if limits else _ANY_KEY, *limits, *others])
        key = rf'"\"" ({text}) "\""'
        if (value := self.value(schemas)) is None or (
            limits and grammar_error(f"start: K\nK: {key}")
        ):
            return None
        return f"{self._rules.terminal(key)} {self._colon} {value}"


def _item_schemas(part: dict[str, Any]) -> tuple[list[Any], Any]:
    """The schemas of the first items, and that of the others. Older drafts spell this otherwise."""
    if isinstance(items := read(part, "items"), list):
        return items, read(part, "additionalItems")
    return read(part, "prefixItems") or [], items
