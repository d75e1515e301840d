"""Grammars for the parts of a turn: reasoning, a call's head, its arguments, and a JSON answer."""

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
from callwright.toolcalls.schema.shapes import Relaxation, Shape, Shapes

# Bytes, so that a span can close the reasoning even in the middle of a character. To
# llguidance, 0xFF begins a control token.
REASONING = rf"""%llguidance {{"allow_invalid_utf8": true}}
start: thought
thought[lazy]: /(?-u:[^\xFF]*)/ {literal(THINK_CLOSE)}"""

_SECONDS = 10
_NAME = "PLACEHOLDER"
_COMMON_OPENER = "<tool_call>"
_ANNOTATIONS = {"description", "title", "$schema", "$defs", "definitions", "default", "examples"}


class UnenforceableError(ValueError):
    """No part of a schema can be enforced."""


class SchemaGrammar(NamedTuple):
    text: str
    relaxed: list[Relaxation]


@dataclass(frozen=True)
class Layout:
    """The fixed text around names and arguments, found by having the dialect write calls."""

    dialect: Dialect
    before_name: str
    after_name: str
    ending: str
    """From the last argument to the end of the block."""
    link: str
    """In a list of calls, what stands in place of the ending when another follows."""
    next_head: str
    """From the ending or the link to the next call's name."""

    @classmethod
    def of(cls, dialect: Dialect) -> "Layout":
        begun, call = dialect.begin_call(_NAME), Call(_NAME, {})
        before_name, _, after_name = begun.partition(_NAME)

        def after_arguments(calls: list[Call]) -> str:
            return dialect.write(calls).removeprefix(begun).lstrip().removeprefix("{}")

        ending, between = after_arguments([call]), after_arguments([call] * 2).partition(_NAME)[0]
        link = "" if between.startswith(ending) else between.partition(" ")[0]
        return cls(dialect, before_name, after_name, ending, link, between[len(link or ending) :])

    @property
    def closers(self) -> list[str]:
        """What can be left of a call, at each place where the model could choose to stop."""
        if self.dialect.body == "xml":
            return ["\n" + self.ending, self.ending]
        return ["}" + self.ending, self.ending, self.ending[1:]]

    @property
    def heads(self) -> dict[str, str]:
        """Each way that models open a call, and the text from there up to the name."""
        rest = self.before_name.removeprefix(self.dialect.opener)
        heads = {opener: opener + rest for opener in (self.dialect.opener, _COMMON_OPENER)}
        return heads | {OPEN_FUNCTION: OPEN_FUNCTION} if self.dialect.body == "xml" else heads

    def around_text(self, parameter: str) -> tuple[str, str]:
        """What precedes and follows the text of a call's only parameter, after the head."""
        written = self.dialect.write([Call("f", {parameter: _NAME})])
        before, _, after = written.removeprefix(self.dialect.begin_call("f")).partition(_NAME)
        return before, after

    def named(self, name: str) -> str:
        """From the name to the arguments."""
        return self.dialect.begin_call(name).removeprefix(self.before_name)


def forced_head(layout: Layout, lead: str, names: Iterable[str]) -> str:
    return f"start: {literal(lead)} NAME\nNAME: {either(literal(layout.named(n)) for n in names)}"


def free_head(layout: Layout, leads: Iterable[str]) -> str:
    """Any name passes: masking an invented one would turn it into some other tool."""
    edge, inner = r"""[^<>"'\\\x00-\x20]""", r'[^<>"\\\x00-\x1F]'
    name = f"/{edge}({inner}{{0,200}}{edge})?/ {literal(layout.after_name)}"
    return f"start: {either(map(literal, leads))} NAME\nNAME: {name}"


def prose_after(openers: Iterable[str]) -> str:
    """A sentence that is about an opener: what follows it could begin no call."""
    follows = r'/([^\sA-Za-z0-9<{\["=]| [^\s<{\[]|<\/)(?s:.*)/'
    return f"start: {either(map(literal, openers))} {follows}"


def arguments_grammar(layout: Layout, schema: Any, *, may_link: bool) -> SchemaGrammar:
    """From a call's head to its ending or link."""
    rules, shapes = Rules(), Shapes(Schema(schema))
    values = JsonValues(rules, shapes)
    with _within_bounds(shapes.schema):
        roots = [one for shape in shapes.of([schema]) for one in _as_objects(shapes, shape)]
        for root in roots:
            values.note_unsupported(root)
        if layout.dialect.body == "xml":
            lead, forms = "", list(map(XmlParameters(rules, shapes, values, roots).of, roots))
        else:
            lead, forms = '" "', [values.object(root, is_arguments=True) for root in roots]
    if not any(forms):
        raise UnenforceableError(_why_impossible(values, roots))
    endings = [layout.ending, *[layout.link] * (may_link and bool(layout.link))]
    start = f"{lead} {either(filter(None, forms))} {either(map(literal, endings))}"
    return SchemaGrammar(rules.text(start), list(shapes.relaxed.values()))


def answer_grammar(schema: Any) -> SchemaGrammar:
    rules, shapes = Rules(), Shapes(Schema(schema))
    values = JsonValues(rules, shapes, is_answer=True)
    with _within_bounds(shapes.schema):
        start = values.value([schema])
    if start is None:
        raise UnenforceableError(_why_impossible(values, []))
    return SchemaGrammar(rules.text(start), list(shapes.relaxed.values()))


def _as_objects(shapes: Shapes, shape: Shape) -> Iterator[Shape]:
    """Arguments that are listed whole are restated a parameter at a time."""
    if (choices := shapes.choices(shape)) is None:
        yield from [shape] * ("object" in shape.types)
    for choice in choices or []:
        if isinstance(choice, dict):
            properties = {name: {"const": value} for name, value in choice.items()}
            yield Shape(({"properties": properties, "required": list(choice)},))


def _why_impossible(values: JsonValues, roots: list[Shape]) -> str:
    parts = [part for shape in [*values.impossible, *roots][:1] for part in shape.parts]
    keywords = dict.fromkeys(key for part in parts for key in part if key not in _ANNOTATIONS)
    return "no value fits " + ", ".join(f'"{keyword}"' for keyword in keywords or ["type"])


@contextlib.contextmanager
def _within_bounds(schema: Schema) -> Iterator[None]:
    try:
        with time_limit(_SECONDS):
            yield
        if schema.is_too_slow:  # values were let through unjudged
            raise TimeoutError
    except TimeoutError as error:
        raise UnenforceableError("the schema takes too long to read") from error
    except RecursionError as error:
        raise UnenforceableError("the schema is too deeply nested") from error
    except TooLargeError as error:
        raise UnenforceableError(str(error)) from error
