"""Request fields that every protocol takes, whether or not its own makers define them."""

import dataclasses
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from callwright.sampling.params import SamplingParams
from callwright.serve.api.common.wire import Fields, Json, Many, Table, limited, without_nulls
from callwright.serve.chat.conversation import Grammar, JsonAnswer
from callwright.serve.errors import RequestError

StopStrings = Annotated[Many[Annotated[str, limited("stop_characters")]], limited("stop_strings")]


class GrammarField(Fields):
    definition: str = Field(min_length=1)
    syntax: Literal["lark", "gbnf", "regex"] = "gbnf"  # whose reader also recognizes Lark
    scope: Literal["answer", "output"] = "answer"

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, value: Any) -> Any:
        return {"definition": value} if isinstance(value, str) else value


class SamplingFields(Fields):
    """Unknown fields are ignored. So is `model`: every name reaches the one that is served."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Table[int, float] | None = None
    seed: int | None = None
    processors: Table[str, Json] | None = None
    grammar: GrammarField | None = None
    cache_salt: Annotated[str, limited("cache_salt_characters")] = ""
    ignore_eos: bool = False
    stream: bool = False

    def samplings(self, defaults: SamplingParams, count: int = 1) -> list[SamplingParams]:
        """The settings for each of several replies, whose seeds follow on from `seed`."""
        names = {field.name for field in dataclasses.fields(SamplingParams)}
        given = {name: value for name, value in self if name in names and value is not None}
        try:
            params = dataclasses.replace(defaults, **given)
        except ValueError as error:
            raise RequestError(str(error), param=str(error).split()[0]) from error
        if self.seed is None:
            return [params] * count
        return [dataclasses.replace(params, seed=self.seed + i) for i in range(count)]

    def answer_form(self, as_json: JsonAnswer | None) -> JsonAnswer | Grammar | None:
        if self.grammar is None:
            return as_json
        if as_json is not None:
            message = f"grammar and {as_json.field} cannot both govern the answer"
            raise RequestError(message, param="grammar")
        return Grammar(self.grammar.definition, self.grammar.syntax, self.grammar.scope)


class TurnFields(Fields):
    thinking_budget: int | None = Field(None, ge=0)
    auto_constraint: bool | None = None
    stream_arguments: bool = False
    chat_template_kwargs: dict[str, Any] = Field({})

    def conversation_fields(self) -> dict[str, Any]:
        return {
            "thinking_budget": self.thinking_budget,
            "auto_constraint": self.auto_constraint,
            "template_arguments": without_nulls(self.chat_template_kwargs),
        }


class JsonFormat(Fields):
    """`response_format`, or its like in another protocol. Chat Completions nests the schema."""

    type: Literal["text", "json_object", "json_schema"]
    name: str = "answer"
    json_schema: dict[str, Any] | None = None
    flat_schema: dict[str, Any] | None = Field(None, alias="schema")
    strict: bool | None = None

    def to_answer(self, field: str) -> JsonAnswer | None:
        if self.type == "text":
            return None
        nested = without_nulls(self.json_schema or {})
        schema = nested.get("schema", self.flat_schema)
        if schema is None and self.type == "json_object":
            schema = {"type": "object"}
        if not isinstance(schema, dict):
            raise RequestError(f"{field} of type json_schema needs a schema object", param=field)
        return JsonAnswer(schema, strict=nested.get("strict", self.strict) is True, field=field)


PLAIN_TEXT = JsonFormat.model_validate({"type": "text"})
