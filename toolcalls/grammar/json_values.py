"""Rules for the JSON values that fit a schema.

llguidance's own JSON compiler fixes the order of an object's keys, so a model that writes them in
another order loses the optional ones. It is given little more than the strings.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from callwright.toolcalls.grammar.objects import ObjectSyntax, object_body
from callwright.toolcalls.grammar.rules import Member, Rules, either, fault_in, literal
from callwright.toolcalls.grammar.scalars import json_string, number_rule, string_limits
from callwright.toolcalls.json_text import write_json
from callwright.toolcalls.schema.shapes import ALL_TYPES, Shape, Shapes, read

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
    def __init__(self, rules: Rules, shapes: Shapes, *, is_answer: bool = False) -> None:
        """An answer may be indented, and keeps the schema's order, which the model never sees."""
        self._rules, self._shapes = rules, shapes
        self._gap = rules.terminal(r"/ |\n[ \t]{0,24}/") + "?" if is_answer else ""
        self._colon = rules.terminal("/: ?/")
        self._comma = f'"," {self._gap}' if is_answer else rules.terminal("/, ?/")
        self._syntax = ObjectSyntax(self._declared, self._undeclared, self._comma, is_answer)
        self._names: dict[frozenset[int], str | None] = {}
        self._reentered: set[str | None] = set()
        self.impossible: list[Shape] = []

    def value(self, schemas: Sequence[Any]) -> str | None:
        """The name of a rule, or None if no value fits all the schemas."""
        key = frozenset(id(one) for one in schemas if one is False or isinstance(one, dict))
        if key in self._names:
            self._reentered.add(self._names[key])
            return self._names[key]
        self._names[key] = name = self._rules.reserve()
        shapes = self._shapes.of(schemas)
        if options := [option for shape in shapes for option in self.options(shape)]:
            self._rules.define(name, either(dict.fromkeys(options)))
            return name
        self._names[key] = None
        if name in self._reentered:  # rules that were made meanwhile count on it
            self._rules.define(name, '"null"')
            self._shapes.relax(shapes[0].parts[0], "$ref", "no value fits this recursion")
        return None

    def options(self, shape: Shape, types: frozenset[str] = ALL_TYPES) -> list[str]:
        """A rule for each kind of value that fits."""
        if (choices := self._shapes.choices(shape)) is not None:
            options = self._rules.any_of(map(write_json, choices))
        else:
            self.note_unsupported(shape)
            options = list(filter(None, self._by_type(shape, shape.types & types)))
        if not options:
            self.impossible.append(shape)
        return options

    def object(self, shape: Shape, *, is_arguments: bool = False) -> str | None:
        body, may_be_empty = object_body(
            self._rules, self._shapes, shape, self._syntax, is_arguments=is_arguments
        )
        return self._enclosed("{", body, "}", may_be_empty)

    def note_unsupported(self, shape: Shape) -> None:
        for part in shape.parts:
            for keyword in part.keys() & _UNSUPPORTED.keys():
                if shape.types & _UNSUPPORTED[keyword]:
                    self._shapes.relax(part, keyword, "a grammar cannot express it")

    def _by_type(self, shape: Shape, types: frozenset[str]) -> Iterator[str | None]:
        if "null" in types:
            yield '"null"'
        if "boolean" in types:
            yield '"true" | "false"'
        if "integer" in types:
            yield number_rule(self._rules, self._shapes, shape)
        if "string" in types:
            yield self._string(shape)
        if "array" in types:
            yield self._array(shape)
        if "object" in types:
            yield self.object(shape)

    def _string(self, shape: Shape) -> str | None:
        limits = string_limits(self._shapes, shape, lambda some: f"start: {json_string(some)}")
        return None if limits is None else self._rules.rule(json_string(limits))

    def _array(self, shape: Shape) -> str | None:
        fewest = max(0, int(max(shape.all("minItems"), default=0)))
        most = min(map(int, shape.all("maxItems")), default=None)
        for part in shape.parts:
            if read(part, "uniqueItems") and (most is None or most > 1):
                self._shapes.relax(part, "uniqueItems", "a grammar cannot express it")

        layouts = [_item_schemas(part) for part in shape.parts]
        placed = max((len(prefix) for prefix, _ in layouts), default=0)
        items: list[str] = []  # the last stands for all that follow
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
        if (value := self.value(schemas)) is None or (limits and fault_in(f"start: K\nK: {key}")):
            return None
        return f"{self._rules.terminal(key)} {self._colon} {value}"


def _item_schemas(part: dict[str, Any]) -> tuple[list[Any], Any]:
    """The schemas of the first items, and that of the others. Older drafts spell this otherwise."""
    if isinstance(items := read(part, "items"), list):
        return items, read(part, "additionalItems")
    return read(part, "prefixItems") or [], items
