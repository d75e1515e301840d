"""Which members an object may have, in whatever syntax it is written."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from callwright.toolcalls.grammar.patterns import unanchored
from callwright.toolcalls.grammar.rules import PARAMETER_BITS, Member, Rules, either, grammar_error
from callwright.toolcalls.schema.variants import Variant, Variants, read

_KEY_KEYWORDS = {"type", "pattern", "minLength", "maxLength", "description", "title"}


class ObjectSyntax(NamedTuple):
    declared: Callable[[str, Sequence[Any], bool], Member | None]
    """(name, schemas, may_be_blank) -> the member, unless it can have no value."""
    undeclared: Callable[[Sequence[str], Sequence[str], Sequence[Any]], str | None]
    """(terminals that the key must match, names that it must not be, schemas) -> a rule."""
    separator: str
    in_order: bool


class ObjectBody(NamedTuple):
    rule: str | None  # for one or more members, if there can be any
    may_be_empty: bool
    unfinished: Callable[[], str] = lambda: ""
    """Makes a rule for any number of the members, whether or not a required one is missing."""


def object_body(
    rules: Rules, variants: Variants, variant: Variant, syntax: ObjectSyntax, *, is_arguments: bool
) -> ObjectBody:
    key_schemas, required = variant.all("propertyNames"), variant.required
    members = []
    for name in variant.names:
        is_legal = variants.schema.fits(name, key_schemas)
        may_be_blank = name not in required and not any(variant.all("minProperties"))
        member = syntax.declared(name, variant.member(name), may_be_blank) if is_legal else None
        if member is not None:
            members.append(member._replace(is_required=name in required))
        elif name in required:
            return ObjectBody(None, False)

    extras: list[str] = []
    if _takes_extras(variant, is_arguments):
        limits = list(_key_limits(variants, variant))
        for key, schemas in _undeclared(variants, variant):
            extras += filter(None, [syntax.undeclared([*limits, *key], variant.names, schemas)])

    for part in variant.parts:
        if (read(part, "minProperties") or 0) > max(1, len(required)):
            variants.relax(part, "minProperties", "members are not counted")
        if (most := read(part, "maxProperties")) is not None and (extras or most < len(members)):
            variants.relax(part, "maxProperties", "members are not counted")
    may_be_empty = not required and not any(variant.all("minProperties"))
    if not members and not extras:
        return ObjectBody(None, may_be_empty)
    extra = either(extras) if extras else None

    def unfinished() -> str:
        if len(members) > PARAMETER_BITS:  # in a fixed order, a required one could be passed over
            return ""
        optional = [Member(member.rule) for member in members]
        return rules.members(optional, extra, syntax.separator, in_order=False) + "?"

    rule = rules.members(members, extra, syntax.separator, in_order=syntax.in_order)
    return ObjectBody(rule, may_be_empty, unfinished)


def _takes_extras(variant: Variant, is_arguments: bool) -> bool:
    """JSON Schema allows undeclared keys by default, but from a model they are mostly mistakes."""
    if any(one is not False for one in variant.all("additionalProperties")):
        return True
    if any(variant.all("patternProperties")):
        return True
    if is_arguments:
        return not variant.all("properties") and any("type" in part for part in variant.parts)
    return not any(variant.all("properties"))


def _undeclared(variants: Variants, variant: Variant) -> Iterator[tuple[list[str], list[Any]]]:
    """Terminals and schemas for each kind of undeclared key. None may match two patterns."""
    keys, owners = [], []
    for part in variant.parts:
        for pattern, schema in (read(part, "patternProperties") or {}).items():
            if grammar_error(f"start: KEY\nKEY: {unanchored(pattern)}"):
                variants.relax(part, "patternProperties", f"llguidance refuses {pattern[:100]!r}")
                yield [], []
                return
            keys.append(unanchored(pattern))
            owners.append((part, schema))
    for index, (owner, schema) in enumerate(owners):
        others = [read(part, "additionalProperties") for part in variant.parts if part is not owner]
        yield [key if i == index else f"~{key}" for i, key in enumerate(keys)], [schema, *others]
    yield [f"~{key}" for key in keys], variant.all("additionalProperties")


def _key_limits(variants: Variants, variant: Variant) -> Iterator[str]:
    for part in variant.parts:
        if (schema := read(part, "propertyNames")) in (None, True):
            continue
        if schema is False or not schema.keys() <= _KEY_KEYWORDS:
            variants.relax(part, "propertyNames", "only a pattern and lengths are enforced")
            continue
        most = read(schema, "maxLength")
        lengths = f"{int(read(schema, 'minLength') or 0)},{'' if most is None else int(most)}"
        limits = [f"/(?s:.{{{lengths}}})/"] if lengths != "0," else []
        limits += map(unanchored, filter(None, [read(schema, "pattern")]))
        if limits and grammar_error(f"start: KEY\nKEY: {' & '.join(limits)}"):
            variants.relax(part, "propertyNames", "llguidance refuses it")
        else:
            yield from limits
