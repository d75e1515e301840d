"""Rules for the parameters of an XML call, in the syntax that `xml_exact` reads."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

from callwright.toolcalls.grammar.json_values import JsonValues
from callwright.toolcalls.grammar.objects import ObjectSyntax, object_body
from callwright.toolcalls.grammar.rules import (
    ANY_TEXT,
    Member,
    Rules,
    either,
    grammar_error,
    literal,
)
from callwright.toolcalls.grammar.scalars import Limits, json_string, raw_text, string_limits
from callwright.toolcalls.json_text import write_json
from callwright.toolcalls.parser.readers.xml_exact import (
    CLOSE_PARAMETER,
    OPEN_PARAMETER,
    OPENING_LINE,
    is_free_text,
)
from callwright.toolcalls.schema.validation import BLANKS
from callwright.toolcalls.schema.variants import Variant, Variants

_END = "\n" + CLOSE_PARAMETER
_BLANKS = [CLOSE_PARAMETER, *(blank + _END for blank in BLANKS)]
_AS_JSON = frozenset({"integer", "number", "array", "object"})
_WORDS: dict[str, list[Any]] = {"null": [None], "boolean": [True, False]}


class XmlParameters:
    def __init__(
        self, rules: Rules, variants: Variants, values: JsonValues, roots: Sequence[Variant]
    ) -> None:
        self._rules, self._variants, self._values, self._roots = rules, variants, values, roots
        self._syntax = ObjectSyntax(self._declared, self._undeclared, "", in_order=False)

    def arguments(self, root: Variant) -> tuple[str | None, str]:
        """Rules for a call's parameters, and for their start up to the end of any parameter."""
        body = object_body(self._rules, self._variants, root, self._syntax, is_arguments=True)
        if body.rule is None:
            return '""' if body.may_be_empty else None, ""
        return body.rule + "?" * body.may_be_empty, body.unfinished()

    def _declared(self, name: str, schemas: Sequence[Any], may_be_blank: bool) -> Member | None:
        opener, variants = literal(f"{OPEN_PARAMETER}{name}>\n"), self._variants.of(schemas)
        may_be_blank &= self._values.takes_blanks
        if not variants or "\n" in name:
            return None
        if not is_free_text(self._variants, self._roots, name):
            value, blanks = self._limited(variants), self._rules.any_of(_BLANKS * may_be_blank)
            return Member(f"{opener} {either([value, *blanks])}") if value else None
        for variant in variants:
            self._values.note_unsupported(variant)
        may_be_empty = any(one.is_any_text and not any(one.all("minLength")) for one in variants)
        firm, loose = self._free_text(may_be_empty or may_be_blank)
        return Member(f"{opener} {firm}", f"{opener} {loose}")

    def _undeclared(
        self, limits: Sequence[str], _taken: Sequence[str], schemas: Sequence[Any]
    ) -> str | None:
        # The reader treats a name as declared if any form of the arguments declares it.
        others = [f"~{literal(name)}" for root in self._roots for name in root.names]
        text = " & ".join([r"/[^<>\n]+/", *limits, *others])
        key = rf'"{OPEN_PARAMETER}" ({text}) ">\n"'
        value = self._limited(self._variants.of(schemas))
        if value is None or (limits and grammar_error(f"start: K\nK: {key}")):
            return None
        return f"{self._rules.terminal(key)} {value}"

    def _free_text(self, may_be_empty: bool) -> tuple[str, str]:
        """Two rules for a string. The first ends at a closing line; the second may go on past it.

        The second is allowed only once no required parameter is missing. Otherwise a model whose
        `</function>` is masked would write more of this value, and not the missing parameter.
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
        """Rules for a line that does not start with a tag, one that has a tag, and any line."""
        # Terminals that run from one `<` to the next let llguidance allow most tokens in bulk.
        rules = self._rules
        to_line_end, within_line = rules.terminal(r"/[^<]*\n/"), rules.terminal(r"/[^<]*[^<\n]/")
        opener, closer = rules.terminal(f"/{OPENING_LINE}/"), literal(CLOSE_PARAMETER)
        other_tag = rules.terminal(rf"/<[^\n]*\n/ & ~({opener} | {closer})")
        inline = rules.rule(f'{within_line} "<" ({within_line}? "<")* {to_line_end}')
        line = rules.reserve()
        tagged = rules.rule(f"{inline} | {other_tag} | {opener} {line}* {closer}")
        rules.define(line, f"{to_line_end} | {tagged}")
        return f"({to_line_end} | {inline})", tagged, line

    def _limited(self, variants: Sequence[Variant]) -> str | None:
        """A rule for a value that is not free text, and so ends at the first closing line."""
        options = [option for variant in variants for option in self._options(variant)]
        return self._rules.rule(either(dict.fromkeys(options))) if options else None

    def _options(self, variant: Variant) -> Iterator[str]:
        if (choices := self._variants.choices(variant)) is None:
            choices = [word for kind in sorted(variant.types) for word in _WORDS.get(kind, [])]
            for option in self._values.options(variant, _AS_JSON):
                yield f"{option} {literal(_END)}"
            if "string" in variant.types:
                yield from self._string(variant)
        texts = [write_json(choice) for choice in choices if not isinstance(choice, str)]
        # Some templates write Python's True, False and None, so their models do too.
        texts += [str(choice) for choice in choices if isinstance(choice, str | bool | None)]
        yield from self._rules.any_of(text + _END for text in texts if _END not in f"\n{text}\n")

    def _string(self, variant: Variant) -> Iterator[str]:
        limits = string_limits(
            self._variants,
            variant,
            lambda some: f"start: {json_string(some)}",
            lambda some: f"start: text\ntext[lazy]: {_raw_string(some)}",
        )
        if limits is not None:
            yield self._rules.lazy(_raw_string(limits))


def _raw_string(limits: Limits) -> str:
    """The parser ends a value at the first closing line, so none may come before the text fits."""
    fewest = max((value for keyword, value in limits if keyword == "minLength"), default=0)
    text, end, closer = raw_text(limits), literal(_END), literal(CLOSE_PARAMETER)
    if any(keyword == "pattern" for keyword, _ in limits):
        return f"({text}) {end} & ~({ANY_TEXT} {end} /(?s:.+)/) & ~({closer} {ANY_TEXT})"
    if fewest > 0:
        too_soon = f"(/(?s:.{{0,{fewest - 1}}})/ {end} | {closer})"
        return f"{text} {end} & ~({too_soon} {ANY_TEXT})"
    return f"{text} {end} | {closer}"
