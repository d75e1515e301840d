"""Which members an object may have, in whatever syntax it is written."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from callwright.toolcalls.grammar.patterns import searched
from callwright.toolcalls.grammar.rules import Member, Rules, either, fault_in
from callwright.toolcalls.schema.shapes import Shape, Shapes, read

_KEY_KEYWORDS = {"type", "pattern", "minLength", "maxLength", "description", "title"}


class ObjectSyntax(NamedTuple):
    declared: Callable[[str, Sequence[Any], bool], Member | None]
    """(name, schemas, is_required) -> the member, unless it can have no value."""
    undeclared: Callable[[Sequence[str], Sequence[str], Sequence[Any]], str | None]
    """(terminals that the key must match, names that it must not be, schemas) -> a rule."""
    separator: str
    in_order: bool


def object_body(
    rules: Rules, shapes: Shapes, shape: Shape, syntax: ObjectSyntax, *, is_arguments: bool
) -> tuple[str | None, bool]:
    """A rule for one or more members, if there can be any; and whether there may be none."""
    key_schemas, required = shape.all("propertyNames"), shape.required
    members = []
    for name in shape.names:
        is_legal = shapes.schema.fits(name, key_schemas)
        member = syntax.declared(name, shape.member(name), name in required) if is_legal else None
        if member is not None:
            members.append(member)
        elif name in required:
            return None, False

    extras: list[str] = []
    if _takes_extras(shape, is_arguments):
        limits = list(_key_limits(shapes, shape))
        for key, schemas in _undeclared(shapes, shape):
            extras += filter(None, [syntax.undeclared([*limits, *key], shape.names, schemas)])

    for part in shape.parts:
        if (read(part, "minProperties") or 0) > max(1, len(required)):
            shapes.relax(part, "minProperties", "members are not counted")
        if (most := read(part, "maxProperties")) is not None and (extras or most < len(members)):
            shapes.relax(part, "maxProperties", "members are not counted")
    may_be_empty = not required and not any(shape.all("minProperties"))
    if not members and not extras:
        return None, may_be_empty
    extra = either(extras) if extras else None
    return rules.members(members, extra, syntax.separator, in_order=syntax.in_order), may_be_empty


def _takes_extras(shape: Shape, is_arguments: bool) -> bool:
    """JSON Schema allows any key unless told not to, but a key that nobody asked for is a slip."""
    if any(one is not False for one in shape.all("additionalProperties")):
        return True
    if any(shape.all("patternProperties")):
        return True
    if is_arguments:
        return not shape.all("properties") and any("type" in part for part in shape.parts)
    return not any(shape.all("properties"))


def _undeclared(shapes: Shapes, shape: Shape) -> Iterator[tuple[list[str], list[Any]]]:
    """A key matches one pattern or none. One that would match several is not offered."""
    keys, owners = [], []
    for part in shape.parts:
        for pattern, schema in (read(part, "patternProperties") or {}).items():
            if fault_in(f"start: KEY\nKEY: {searched(pattern)}"):
                shapes.relax(part, "patternProperties", f"llguidance refuses {pattern[:100]!r}")
                yield [], []
                return
            keys.append(searched(pattern))
            owners.append((part, schema))
    for index, (owner, schema) in enumerate(owners):
        others = [read(part, "additionalProperties") for part in shape.parts if part is not owner]
        yield [key if i == index else f"~{key}" for i, key in enumerate(keys)], [schema, *others]
    yield [f"~{key}" for key in keys], shape.all("additionalProperties")


def _key_limits(shapes: Shapes, shape: Shape) -> Iterator[str]:
    for part in shape.parts:
        if (schema := read(part, "propertyNames")) in (None, True):
            continue
        if schema is False or not schema.keys() <= _KEY_KEYWORDS:
            shapes.relax(part, "propertyNames", "only a pattern and lengths are enforced")
            continue
        most = read(schema, "maxLength")
        lengths = f"{int(read(schema, 'minLength') or 0)},{'' if most is None else int(most)}"
        limits = [f"/(?s:.{{{lengths}}})/"] if lengths != "0," else []
        limits += map(searched, filter(None, [read(schema, "pattern")]))
        if limits and fault_in(f"start: KEY\nKEY: {' & '.join(limits)}"):
            shapes.relax(part, "propertyNames", "llguidance refuses it")
        else:
            yield from limits
