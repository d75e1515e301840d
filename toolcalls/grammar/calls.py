"""Lark grammars for reasoning, a call's header (its opener and name), arguments and answers."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from callwright.toolcalls.dialects import Dialect
from callwright.toolcalls.events import Call
from callwright.toolcalls.grammar.json_values import JsonValues
from callwright.toolcalls.grammar.rules import Rules, TooLargeError, either, literal
from callwright.toolcalls.grammar.xml_parameters import XmlParameters
from callwright.toolcalls.parser.readers.xml_exact import OPEN_FUNCTION
from callwright.toolcalls.parser.tags import THINK_CLOSE
from callwright.toolcalls.schema.deadline import time_limit
from callwright.toolcalls.schema.document import Schema
from callwright.toolcalls.schema.variants import Relaxation, Variant, Variants

# This matches bytes, so that an injected span can close the reasoning even in the middle of a
# character. It excludes 0xFF, with which llguidance marks a control token.
REASONING = rf"""%llguidance {{"allow_invalid_utf8": true}}
start: thought
thought[lazy]: /(?-u:[^\xFF]*)/ {literal(THINK_CLOSE)}"""

_SECONDS = 10
_NAME = "PLACEHOLDER"
_COMMON_OPENER = "<tool_call>"
_ANNOTATIONS = {"description", "title", "$schema", "$defs", "definitions", "default", "examples"}


class UnenforceableError(ValueError):
    """No part of a schema can be enforced."""


class CallForm(NamedTuple):
    is_strict: bool = True
    """If not, an optional parameter may be blank, and the parser then leaves it out."""
    may_link: bool = False
    """Whether another call may follow in the same list."""
    restart_token: int | None = None
    """The opener's token, if the model may write it between two parameters to start again."""


class SchemaGrammar(NamedTuple):
    text: str
    relaxed: list[Relaxation]


@dataclass(frozen=True)
class CallSyntax:
    """A dialect's fixed text around names and arguments, found by having it write sample calls."""

    dialect: Dialect
    before_name: str
    after_name: str
    ending: str
    """From the last argument to the end of the block."""
    link: str
    """In a dialect that lists its calls, what replaces the ending when another call follows."""
    next_header: str
    """From the ending or the link to the next call's name."""

    @classmethod
    def of(cls, dialect: Dialect) -> "CallSyntax":
        begun, call = dialect.begin_call(_NAME), Call(_NAME, {})
        before_name, _, after_name = begun.partition(_NAME)

        def after_arguments(calls: list[Call]) -> str:
            return dialect.write(calls).removeprefix(begun).lstrip().removeprefix("{}")

        ending, between = after_arguments([call]), after_arguments([call] * 2).partition(_NAME)[0]
        link = "" if between.startswith(ending) else between.partition(" ")[0]
        return cls(dialect, before_name, after_name, ending, link, between[len(link or ending) :])

    @property
    def closers(self) -> list[str]:
        """The text that completes a call, from each place where a model may stop too early."""
        if self.dialect.body == "xml":
            return ["\n" + self.ending, self.ending]
        return ["}" + self.ending, self.ending, self.ending[1:]]

    @property
    def headers(self) -> dict[str, str]:
        """Each way that models open a call, and the text from there up to the name."""
        rest = self.before_name.removeprefix(self.dialect.opener)
        headers = {opener: opener + rest for opener in (self.dialect.opener, _COMMON_OPENER)}
        return headers | {OPEN_FUNCTION: OPEN_FUNCTION} if self.dialect.body == "xml" else headers

    def around_text(self, parameter: str) -> tuple[str, str]:
        """What precedes and follows the text of a call's only parameter, after the header."""
        written = self.dialect.write([Call("f", {parameter: _NAME})])
        before, _, after = written.removeprefix(self.dialect.begin_call("f")).partition(_NAME)
        return before, after

    def named(self, name: str) -> str:
        """From the name to the arguments."""
        return self.dialect.begin_call(name).removeprefix(self.before_name)


def forced_header(syntax: CallSyntax, lead: str, names: Iterable[str]) -> str:
    return f"start: {literal(lead)} NAME\nNAME: {either(literal(syntax.named(n)) for n in names)}"


def free_header(syntax: CallSyntax, leads: Iterable[str]) -> str:
    """Allows any name, because masking an invented name would turn it into another tool's."""
    edge, inner = r"""[^<>"'\\\x00-\x20]""", r'[^<>"\\\x00-\x1F]'
    name = f"/{edge}({inner}{{0,200}}{edge})?/ {literal(syntax.after_name)}"
    return f"start: {either(map(literal, leads))} NAME\nNAME: {name}"


def stop_after_call(stops: Iterable[str]) -> str:
    """Lets a forced turn end with a stop string, where otherwise only another call could follow."""
    return f"start: stop\nstop[lazy]: /\\s{{0,2}}/ {either(map(literal, stops))}"


def prose_after(openers: Iterable[str]) -> str:
    """A sentence that starts with an opener, followed by text that cannot begin a call."""
    follows = r'/([^\sA-Za-z0-9<{\["=]| [^\s<{\[]|<\/)(?s:.*)/'
    return f"start: {either(map(literal, openers))} {follows}"


def arguments_grammar(syntax: CallSyntax, schema: Any, form: CallForm) -> SchemaGrammar:
    """From a call's header to its ending or link."""
    rules, variants = Rules(), Variants(Schema(schema))
    values = JsonValues(rules, variants, takes_blanks=not form.is_strict)
    is_xml = syntax.dialect.body == "xml"
    with _within_limits(variants.schema):
        roots = [one for variant in variants.of([schema]) for one in _as_objects(variants, variant)]
        for root in roots:
            values.note_unsupported(root)
        writer = XmlParameters(rules, variants, values, roots) if is_xml else values
        forms = {whole: begun for whole, begun in map(writer.arguments, roots) if whole}
    if not forms:
        raise UnenforceableError(_why_impossible(values, roots))
    endings = [syntax.ending, *[syntax.link] * (form.may_link and bool(syntax.link))]
    options = [f"{either(forms)} {either(map(literal, endings))}"]
    if form.restart_token is not None and syntax.dialect.closer:
        options += [f"{begun} <[{form.restart_token}]>" for begun in forms.values()]
    start = either(options) if is_xml else f'" " {either(options)}'
    return SchemaGrammar(rules.text(start), list(variants.relaxed.values()))


def answer_grammar(schema: Any) -> SchemaGrammar:
    rules, variants = Rules(), Variants(Schema(schema))
    values = JsonValues(rules, variants, is_answer=True)
    with _within_limits(variants.schema):
        start = values.value([schema])
    if start is None:
        raise UnenforceableError(_why_impossible(values, []))
    return SchemaGrammar(rules.text(start), list(variants.relaxed.values()))


def _as_objects(variants: Variants, variant: Variant) -> Iterator[Variant]:
    """The variant if it allows objects. An `enum` of objects becomes one variant for each."""
    if (choices := variants.choices(variant)) is None:
        yield from [variant] * ("object" in variant.types)
    for choice in choices or []:
        if isinstance(choice, dict):
            properties = {name: {"const": value} for name, value in choice.items()}
            yield Variant(({"properties": properties, "required": list(choice)},))


def _why_impossible(values: JsonValues, roots: list[Variant]) -> str:
    parts = [part for variant in [*values.impossible, *roots][:1] for part in variant.parts]
    keywords = dict.fromkeys(key for part in parts for key in part if key not in _ANNOTATIONS)
    return "no value fits " + ", ".join(f'"{keyword}"' for keyword in keywords or ["type"])


@contextlib.contextmanager
def _within_limits(schema: Schema) -> Iterator[None]:
    try:
        with time_limit(_SECONDS):
            yield
        if schema.is_too_slow:  # validation timed out, so some values were not checked
            raise TimeoutError
    except TimeoutError as error:
        raise UnenforceableError("the schema takes too long to read") from error
    except RecursionError as error:
        raise UnenforceableError("the schema is too deeply nested") from error
    except TooLargeError as error:
        raise UnenforceableError(str(error)) from error
