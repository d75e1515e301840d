"""The request fields that constrain the answer: JSON schemas, grammars, patterns and choices."""

import json
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from callwright.serve.api.common.wire import Fields, Json, ListOf, ReportedFields, without_nulls
from callwright.serve.chat.conversation import Grammar, JsonAnswer
from callwright.serve.errors import RequestError
from callwright.serve.limits import check_limit
from callwright.toolcalls.json_text import read_strict_json, write_json

AnswerFormat = JsonAnswer | Grammar


def _from_json_text(value: Any) -> Any:
    """vLLM and SGLang also take a schema as a string of JSON."""
    if not isinstance(value, str):
        return value
    check_limit("schema_characters", len(value), "its length")
    return read_strict_json(value)


_Schema = Annotated[Json, BeforeValidator(_from_json_text)]
_Choice = Annotated[
    str, BeforeValidator(lambda one: write_json(one) if isinstance(one, int | float) else one)
]


class GrammarField(Fields):
    definition: str = Field(min_length=1)
    syntax: Literal["lark", "gbnf", "regex"] = "gbnf"  # the GBNF reader also accepts Lark
    scope: Literal["answer", "output"] = "answer"

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, value: Any) -> Any:
        return {"definition": value} if isinstance(value, str) else value


class JsonFormat(Fields):
    """`response_format`, `text.format` or `output_config.format`."""

    type: Literal["text", "json_object", "json_schema"]
    name: str = "answer"
    json_schema: Json | None = None  # Chat Completions nests `schema` and `strict` in here
    flat_schema: Json | None = Field(default=None, alias="schema")
    strict: bool | None = None

    def as_answer(self, field: str) -> JsonAnswer:
        nested = without_nulls(self.json_schema or {})
        schema = nested.get("schema", self.flat_schema)
        if schema is None and self.type == "json_object":
            schema = {"type": "object"}
        if not isinstance(schema, dict):
            raise RequestError(f"{field} of type json_schema needs a schema object", param=field)
        return JsonAnswer(schema, strict=nested.get("strict", self.strict) is True, field=field)


class StructuredOutputs(ReportedFields):
    """vLLM's `structured_outputs`."""

    json_schema: _Schema | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str = ""
    choice: ListOf[_Choice] = Field(default=[])
    grammar: str = ""


class AnswerFields(ReportedFields):
    grammar: GrammarField | None = None
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: _Schema | None = None  # older versions of vLLM have these four
    guided_regex: str = ""
    guided_choice: ListOf[_Choice] = Field([])
    guided_grammar: str = ""
    json_schema: _Schema | None = None  # SGLang has these three, and llama.cpp the first
    regex: str = ""
    ebnf: str = ""

    def json_format(self) -> tuple[str, JsonFormat | None]:
        """The name and the value of the protocol's own field for structured output."""
        raise NotImplementedError

    def answer_format(self) -> AnswerFormat | None:
        return next(self._answer_formats(), None)

    def answer_fields(self) -> Json:
        """The fields of a Conversation that constrain its answer."""
        answer = self.answer_format()
        # The servers that these other spellings come from apply them after a prefill.
        is_foreign = answer is not None and answer.field not in ("grammar", self.json_format()[0])
        return {"answer": answer, "answer_follows_prefill": is_foreign}

    def overridden_fields(self) -> Iterator[tuple[str, str]]:
        yield from super().overridden_fields()
        fields = [form.field for form in self._answer_formats()]
        yield from ((field, f"{fields[0]} already governs the answer") for field in fields[1:])

    def _answer_formats(self) -> Iterator[AnswerFormat]:
        """Every format that the request gives, in order of precedence."""
        field, form = self.json_format()
        if form and form.type != "text":
            if self.grammar:
                message = f"grammar and {field} cannot both govern the answer"
                raise RequestError(message, param="grammar")
            yield form.as_answer(field)
        if self.grammar:
            yield Grammar(**self.grammar.model_dump())
        nested = self.structured_outputs
        for field, schema in {
            "structured_outputs.json": nested.json_schema,
            "structured_outputs.json_object": {"type": "object"} if nested.json_object else None,
            "guided_json": self.guided_json,
            "json_schema": self.json_schema,
        }.items():
            if schema is not None:
                yield JsonAnswer(schema, field=field)
        grammars: dict[str, tuple[str, Literal["lark", "gbnf", "regex"]]] = {
            "structured_outputs.regex": (nested.regex, "regex"),
            "structured_outputs.choice": (_one_of(nested.choice), "lark"),
            "structured_outputs.grammar": (nested.grammar, "gbnf"),
            "guided_regex": (self.guided_regex, "regex"),
            "guided_choice": (_one_of(self.guided_choice), "lark"),
            "guided_grammar": (self.guided_grammar, "gbnf"),
            "regex": (self.regex, "regex"),
            "ebnf": (self.ebnf, "gbnf"),
        }
        for field, (definition, syntax) in grammars.items():
            if definition:
                yield Grammar(definition, syntax, field=field)


def _one_of(choices: list[str]) -> str:
    """A Lark grammar that admits exactly these strings, or "" if there are none."""
    literals = (json.dumps(choice, ensure_ascii=False) for choice in choices)
    return f"start: CHOICE\nCHOICE: {' | '.join(literals)}" if choices else ""
