"""Rules for the parameters of an XML call, in the syntax that `xml_exact` reads."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

from callwright.toolcalls.grammar.json_values import JsonValues
from callwright.toolcalls.grammar.objects import ObjectSyntax, object_body
from callwright.toolcalls.grammar.patterns import searched
from callwright.toolcalls.grammar.rules import ANY_TEXT, Member, Rules, either, fault_in, literal
from callwright.toolcalls.grammar.scalars import Limits, json_string, string_limits
from callwright.toolcalls.json_text import write_json
from callwright.toolcalls.parser.readers.xml_exact import (
    CLOSE_PARAMETER,
    OPEN_PARAMETER,
    OPENING_LINE,
    is_free_text,
)
from callwright.toolcalls.schema.shapes import Shape, Shapes

_END = "\n" + CLOSE_PARAMETER
_AS_JSON = frozenset({"integer", "number", "array", "object"})
_WORDS: dict[str, list[Any]] = {"null": [None], "boolean": [True, False]}


class XmlParameters:
    def __init__(
        self, rules: Rules, shapes: Shapes, values: JsonValues, roots: Sequence[Shape]
    ) -> None:
        self._rules, self._shapes, self._values, self._roots = rules, shapes, values, roots
        self._syntax = ObjectSyntax(self._declared, self._undeclared, "", in_order=False)

    def of(self, root: Shape) -> str | None:
        body, may_be_empty = object_body(
            self._rules, self._shapes, root, self._syntax, is_arguments=True
        )
        if body is None:
            return '""' if may_be_empty else None
        return body + "?" * may_be_empty

    def _declared(self, name: str, schemas: Sequence[Any], is_required: bool) -> Member | None:
        opener, shapes = literal(f"{OPEN_PARAMETER}{name}>\n"), self._shapes.of(schemas)
        if not shapes or "\n" in name:
            return None
        if not is_free_text(self._shapes, self._roots, name):
            value = self._limited(shapes)
            return Member(f"{opener} {value}", is_required) if value else None
        for shape in shapes:
            self._values.note_unsupported(shape)
        may_be_empty = any(one.is_any_text and not any(one.all("minLength")) for one in shapes)
        firm, loose = self._free_text(may_be_empty)
        return Member(f"{opener} {firm}", is_required, f"{opener} {loose}")

    def _undeclared(
        self, limits: Sequence[str], _taken: Sequence[str], schemas: Sequence[Any]
    ) -> str | None:
        # The reader treats a name as declared if any form of the arguments declares it.
        others = [f"~{literal(name)}" for root in self._roots for name in root.names]
        text = " & ".join([r"/[^<>\n]+/", *limits, *others])
        key = rf'"{OPEN_PARAMETER}" ({text}) ">\n"'
        value = self._limited(self._shapes.of(schemas))
        if value is None or (limits and fault_in(f"start: K\nK: {key}")):
            return None
        return f"{self._rules.terminal(key)} {value}"

    def _free_text(self, may_be_empty: bool) -> tuple[str, str]:
        """Lines up to a closing line; and the same, where text may also follow a closing line.

        The second waits until no required parameter is missing. A model that is refused its
        closers must go on with a parameter, and not with more of this value.
        """
        plain, tagged, line = self._lines
        closer = literal(CLOSE_PARAMETER)
        filled = self._rules.terminal(r"/[^<]+\n/")
        lines = f"{line}*" if may_be_empty else f'({filled} | "\\n"? {tagged}) {line}*'
        return (
            self._rules.rule(f"{lines} {closer}"),
            self._rules.rule(f"{lines} ({closer} {plain} {line}*)+ {closer}"),
        )

    @functools.cached_property
    def _lines(self) -> tuple[str, str, str]:
        """Whole lines: that do not start with a tag, that have a tag, and of either kind."""
        # Terminals that run from one `<` to the next let llguidance allow most tokens wholesale.
        rules = self._rules
        to_line_end, within_line = rules.terminal(r"/[^<]*\n/"), rules.terminal(r"/[^<]*[^<\n]/")
        opener, closer = rules.terminal(f"/{OPENING_LINE}/"), literal(CLOSE_PARAMETER)
        other_tag = rules.terminal(rf"/<[^\n]*\n/ & ~({opener} | {closer})")
        inline = rules.rule(f'{within_line} "<" ({within_line}? "<")* {to_line_end}')
        line = rules.reserve()
        tagged = rules.rule(f"{inline} | {other_tag} | {opener} {line}* {closer}")
        rules.define(line, f"{to_line_end} | {tagged}")
        return f"({to_line_end} | {inline})", tagged, line

    def _limited(self, shapes: Sequence[Shape]) -> str | None:
        """A value and its closing line, where the first such line ends it."""
        options = [option for shape in shapes for option in self._options(shape)]
        return self._rules.rule(either(dict.fromkeys(options))) if options else None

    def _options(self, shape: Shape) -> Iterator[str]:
        if (choices := self._shapes.choices(shape)) is None:
            choices = [word for kind in sorted(shape.types) for word in _WORDS.get(kind, [])]
            for option in self._values.options(shape, _AS_JSON):
                yield f"{option} {literal(_END)}"
            if "string" in shape.types:
                yield from self._string(shape)
        texts = [write_json(choice) for choice in choices if not isinstance(choice, str)]
        # Some templates write Python's True, False and None, so their models do too.
        texts += [str(choice) for choice in choices if isinstance(choice, str | bool | None)]
        yield from self._rules.any_of(text + _END for text in texts if _END not in text + "\n")

    def _string(self, shape: Shape) -> Iterator[str]:
        limits = string_limits(
            self._shapes,
            shape,
            lambda some: f"start: {json_string(some)}",
            lambda some: f"start: text\ntext[lazy]: {_raw_string(some)}",
        )
        if limits is not None:
            yield self._rules.shortest(_raw_string(limits))


def _raw_string(limits: Limits) -> str:
    fewest = max((value for keyword, value in limits if keyword == "minLength"), default=0)
    most = min((value for keyword, value in limits if keyword == "maxLength"), default="")
    patterns = [searched(value) for keyword, value in limits if keyword == "pattern"]
    text, end = " & ".join([f"/(?s:.{{{max(fewest, 0)},{most}}})/", *patterns]), literal(_END)
    # A closing line that comes while the text does not fit yet would still end it for the reader.
    if patterns:
        return f"({text}) {end} & ~({ANY_TEXT} {end} /(?s:.+)/)"
    if fewest > 0:
        return f"{text} {end} & ~(/(?s:.{{0,{fewest - 1}}})/ {end} {ANY_TEXT})"
    return f"{text} {end}"
