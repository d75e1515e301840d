"""Expands `$ref`, `allOf`, `anyOf` and `oneOf` into variants: a disjunctive normal form."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from callwright.toolcalls.schema.deadline import seconds_left
from callwright.toolcalls.schema.document import ALL_TYPES, Schema, own_types
from callwright.toolcalls.schema.formats import format_pattern
from callwright.toolcalls.schema.patterns import matches

_COMBINATORS = ("$ref", "allOf", "anyOf", "oneOf", "nullable")
_NULL = {"type": "null"}
_ANYTHING = {"additionalProperties": True}
_MOST_VARIANTS = 256
_BEYOND_ANY_CONTEXT = 10**7
_NUMBER = (int, float)
_SCHEMA = (dict, bool)
_KINDS: dict[str, type | tuple[type, ...]] = {
    **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"), _NUMBER),
    **dict.fromkeys(("minLength", "maxLength", "minItems", "maxItems", "multipleOf"), _NUMBER),
    **dict.fromkeys(("minProperties", "maxProperties"), _NUMBER),
    **dict.fromkeys(("additionalProperties", "additionalItems", "propertyNames"), _SCHEMA),
    **dict.fromkeys(("required", "prefixItems", "enum", "allOf", "anyOf", "oneOf"), list),
    **dict.fromkeys(("properties", "patternProperties"), dict),
    **dict.fromkeys(("pattern", "format", "$ref"), str),
    "items": (*_SCHEMA, list),
    "uniqueItems": bool,
}


@dataclass(frozen=True)
class Relaxation:
    """A part of a schema that a grammar does not enforce."""

    keyword: str
    place: str
    reason: str

    def __str__(self) -> str:
        return f'"{self.keyword}" at {self.place} cannot be enforced: {self.reason}'


@dataclass(frozen=True, eq=False)
class Variant:
    """One way to satisfy a schema: a value must fit all the parts, ignoring their combinators."""

    parts: tuple[dict[str, Any], ...]

    def all(self, keyword: str) -> list[Any]:
        return [value for part in self.parts if (value := read(part, keyword)) is not None]

    @property
    def types(self) -> frozenset[str]:
        stated = (own_types(part) for part in self.parts if "type" in part)
        # A type that JSON Schema does not know limits nothing.
        return ALL_TYPES.intersection(*(one for one in stated if one and one & ALL_TYPES))

    @property
    def choices(self) -> list[Any] | None:
        """The values that an `enum` or `const` lists, before other keywords filter them."""
        constants = [[part["const"]] for part in self.parts if "const" in part]
        return next(iter(constants + self.all("enum")), None)

    @property
    def required(self) -> list[str]:
        names = (name for names in self.all("required") for name in names)
        return list(dict.fromkeys(name for name in names if isinstance(name, str)))

    @property
    def names(self) -> list[str]:
        declared = (name for properties in self.all("properties") for name in properties)
        return list(dict.fromkeys([*declared, *self.required]))

    @property
    def own_rules(self) -> list[dict[str, Any]]:
        return [{k: v for k, v in part.items() if k not in _COMBINATORS} for part in self.parts]

    @property
    def is_any_text(self) -> bool:
        has_format = any(map(format_pattern, self.all("format")))
        is_limited = self.all("pattern") or self.all("maxLength") or has_format
        is_short = max(self.all("minLength"), default=0) <= 1
        return "string" in self.types and self.choices is None and not is_limited and is_short

    def member(self, name: str) -> list[Any]:
        """The schemas that the property of this name must fit."""
        schemas = []
        for part in self.parts:
            patterns = read(part, "patternProperties") or {}
            own = [schema for pattern, schema in patterns.items() if matches(pattern, name)]
            if name in (properties := read(part, "properties") or {}):
                own.append(properties[name])
            schemas += own or [read(part, "additionalProperties")]
        return schemas

    def item(self, index: int) -> list[Any]:
        """The schemas that an array's item at this index must fit."""
        layouts = map(item_schemas, self.parts)
        return [first[index] if index < len(first) else rest for first, rest in layouts]


class Variants:
    """Expands the subschemas of one schema. `relaxed` records the keywords left unenforced."""

    def __init__(self, schema: Schema, *, checks_overlap: bool = True) -> None:
        """Checking whether a oneOf's branches overlap is slow, and changes only `relaxed`."""
        self.schema, self._checks_overlap = schema, checks_overlap
        self.relaxed: dict[tuple[int, str], Relaxation] = {}

    def of(self, schemas: Sequence[Any], path: tuple[int, ...] = ()) -> list[Variant]:
        """The ways to satisfy all the schemas at once. A non-schema allows any value."""
        seconds_left()
        if any(schema is False for schema in schemas):
            return []
        variants = [Variant(())]
        for part in schemas:
            if not isinstance(part, dict) or id(part) in path:
                continue
            own = [Variant(())]
            for keyword, options in self._options(part, (*path, id(part))):
                own = self._product(own, options, part, keyword)
            own += [Variant((_NULL,))] * (part.get("nullable") is True)
            variants = self._product(variants, own, part, "anyOf")
        return variants

    def choices(self, variant: Variant) -> list[Any] | None:
        """The `enum` or `const` values that fit the other keywords too, or None if it has none."""
        if variant.choices is None:
            return None
        return [value for value in variant.choices if self.schema.fits(value, variant.own_rules)]

    def relax(self, part: dict[str, Any], keyword: str, reason: str) -> None:
        if (id(part), keyword) not in self.relaxed:
            seconds_left()
            place = next(_places(self.schema.root, part, "#"), "#")
            self.relaxed[id(part), keyword] = Relaxation(keyword, place, reason)

    def _options(
        self, part: dict[str, Any], path: tuple[int, ...]
    ) -> Iterator[tuple[str, list[Variant]]]:
        yield "type", [Variant((part,))]
        for keyword in part.keys() & _KINDS.keys():
            if part[keyword] is not None and not _is_well_formed(part, keyword):
                self.relax(part, keyword, "its value is of the wrong kind")
        if "type" in part and not (own_types(part) or ALL_TYPES) <= ALL_TYPES:
            self.relax(part, "type", "JSON Schema has no such type")
        if (target := self.schema.target(part)) is not None:
            yield "$ref", self.of([target], path)
        elif (reference := read(part, "$ref")) is not None:
            self.relax(part, "$ref", f"{reference!r:.200} points to nothing in this schema")
            yield "$ref", [Variant((_ANYTHING,))]
        if parts := read(part, "allOf"):
            yield "allOf", self.of(parts, path)
        for keyword in ("anyOf", "oneOf"):
            if branches := [self.of([one], path) for one in read(part, keyword) or []]:
                is_checked = keyword == "oneOf" and self._checks_overlap
                if is_checked and not self._are_exclusive(Variant((part,)), branches):
                    self.relax(part, keyword, "its branches may overlap, so it is read as anyOf")
                yield keyword, [variant for branch in branches for variant in branch]

    def _product(
        self, variants: list[Variant], options: list[Variant], part: dict[str, Any], keyword: str
    ) -> list[Variant]:
        if len(variants) * len(options) > _MOST_VARIANTS and min(len(variants), len(options)) > 1:
            self.relax(part, keyword, "it has too many alternatives")
            return variants
        seconds_left()
        joined = (_join(*pair) for pair in itertools.product(variants, options))
        return [variant for variant in joined if variant.types]

    def _are_exclusive(self, outer: Variant, branches: list[list[Variant]]) -> bool:
        """Whether the branches provably share no value. It looks one level deep into objects."""
        plain = Variants(self.schema, checks_overlap=False)
        listed = functools.cache(lambda variant: _as_set(plain.choices(variant)))
        members = functools.cache(lambda variant, name: plain.of(variant.member(name)))

        def are_disjoint(one: Variant, other: Variant, depth: int) -> bool:
            seconds_left()
            if listed(one) is not None and listed(other) is not None:
                return not listed(one) & listed(other)
            for some, rest in ((one, other), (other, one)):
                if (choices := plain.choices(some)) is not None:
                    return not any(self.schema.fits(value, rest.own_rules) for value in choices)
            both = _join(one, other) if depth else _join(_join(one, other), outer)
            if depth or both.types != {"object"}:
                return not both.types
            pairs = (itertools.product(members(one, n), members(other, n)) for n in both.required)
            return any(all(are_disjoint(*pair, 1) for pair in member) for member in pairs)

        return all(
            are_disjoint(*pair, 0)
            for two in itertools.combinations(branches, 2)
            for pair in itertools.product(*two)
        )


def read(part: dict[str, Any], keyword: str) -> Any:
    """A keyword's value, or None if it is absent, of the wrong kind, or too vast to matter."""
    if not _is_well_formed(part, keyword):
        return None
    is_vast = keyword in ("maxLength", "maxItems") and part[keyword] > _BEYOND_ANY_CONTEXT
    return None if is_vast else part[keyword]


def item_schemas(part: dict[str, Any]) -> tuple[list[Any], Any]:
    """The schemas of the first items, and that of the others. Older drafts spell this otherwise."""
    if isinstance(items := read(part, "items"), list):
        return items, read(part, "additionalItems")
    return read(part, "prefixItems") or [], items


def _is_well_formed(part: dict[str, Any], keyword: str) -> bool:
    value, kind = part.get(keyword), _KINDS[keyword]
    return isinstance(value, kind) and not (isinstance(value, bool) and kind is _NUMBER)


def _as_set(values: list[Any] | None) -> Any:
    """Values that JSON Schema calls equal, such as 1 and 1.0, get one key."""

    def key(value: Any) -> Any:
        if isinstance(value, dict):
            return frozenset((name, key(member)) for name, member in value.items())
        if isinstance(value, list):
            return tuple(map(key, value))
        return value is True, value is False, value

    return None if values is None else set(map(key, values))


def _join(one: Variant, other: Variant) -> Variant:
    return Variant(tuple({id(part): part for part in (*one.parts, *other.parts)}.values()))


def _places(node: Any, wanted: Any, place: str) -> Iterator[str]:
    if node is wanted:
        yield place
    elif isinstance(node, dict | list):
        for key, child in node.items() if isinstance(node, dict) else enumerate(node):
            yield from _places(child, wanted, f"{place}/{key}")
