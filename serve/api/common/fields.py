"""Request fields that several protocols share, including our extensions to them."""

import dataclasses
from collections.abc import Collection
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, field_validator, model_validator

from callwright.sampling.params import SamplingParams
from callwright.serve.api.common.wire import (
    DictOf,
    Fields,
    Json,
    ListOf,
    limited,
    or_text,
    without_nulls,
)
from callwright.serve.chat.conversation import Grammar, JsonAnswer
from callwright.serve.chat.turn import ReplyOptions
from callwright.serve.errors import RequestError
from callwright.serve.limits import check_limit

_Stop = Annotated[str, limited("stop_characters")]
_DROP_EMPTY = AfterValidator(lambda strings: list(filter(None, strings)))
StopStrings = Annotated[ListOf[_Stop], limited("stop_strings"), _DROP_EMPTY]
ToolList = Annotated[ListOf[Json], limited("tools")]


class GrammarField(Fields):
    definition: str = Field(min_length=1)
    syntax: Literal["lark", "gbnf", "regex"] = "gbnf"  # the GBNF reader also accepts Lark
    scope: Literal["answer", "output"] = "answer"

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, value: Any) -> Any:
        return {"definition": value} if isinstance(value, str) else value


class JsonFormat(Fields):
    """Structured output: `response_format`, `text.format` or `output_config.format`."""

    type: Literal["text", "json_object", "json_schema"]
    name: str = "answer"
    json_schema: Json | None = None  # Chat Completions nests `schema` and `strict` in here
    flat_schema: Json | None = Field(default=None, alias="schema")
    strict: bool | None = None


class SamplingFields(Fields):
    """The fields of every route that generates. `model` is ignored, since there is only one."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: DictOf[int, float] | None = None
    seed: int | None = None
    processors: DictOf[str, Json] | None = None
    grammar: GrammarField | None = None
    cache_salt: Annotated[str, limited("cache_salt_characters")] = ""
    ignore_eos: bool = False
    stream: bool = False

    def sampling_params(self, defaults: SamplingParams, n: int = 1) -> list[SamplingParams]:
        """One for each of `n` choices. Choice `i` gets the seed `seed + i`."""
        names = {field.name for field in dataclasses.fields(SamplingParams)}
        given = {name: value for name, value in self if name in names and value is not None}
        try:
            params = dataclasses.replace(defaults, **given)
        except ValueError as error:
            raise RequestError(str(error), param=str(error).split()[0]) from error
        if self.seed is None:
            return [params] * n
        return [dataclasses.replace(params, seed=self.seed + i) for i in range(n)]

    def reply_options(
        self, defaults: SamplingParams, streamed_tools: Collection[str], n: int = 1, **more: Any
    ) -> ReplyOptions:
        """`more` holds the options, such as `max_tokens`, that each protocol spells its own way."""
        return ReplyOptions(
            samplings=self.sampling_params(defaults, n),
            ignore_eos=self.ignore_eos,
            cache_salt=self.cache_salt,
            previewed=streamed_tools if self.stream else (),
            **more,
        )

    def answer_format(self, form: JsonFormat | None, field: str) -> JsonAnswer | Grammar | None:
        """What constrains the answer: `grammar`, or `form`, which the request has in `field`."""
        if form is None or form.type == "text":
            return Grammar(**self.grammar.model_dump()) if self.grammar else None
        nested = without_nulls(form.json_schema or {})
        schema = nested.get("schema", form.flat_schema)
        if schema is None and form.type == "json_object":
            schema = {"type": "object"}
        if not isinstance(schema, dict):
            raise RequestError(f"{field} of type json_schema needs a schema object", param=field)
        if self.grammar:
            message = f"grammar and {field} cannot both govern the answer"
            raise RequestError(message, param="grammar")
        return JsonAnswer(schema, strict=nested.get("strict", form.strict) is True, field=field)


class ConversationFields(Fields):
    """The fields of the three chat protocols."""

    thinking_budget: int | None = Field(None, ge=0)
    auto_constraint: bool | None = None
    stream_arguments: bool = False
    chat_template_kwargs: Json = Field({})
    tools: ToolList = Field([])

    def conversation_fields(self) -> Json:
        return {
            "thinking_budget": self.thinking_budget,
            "auto_constraint": self.auto_constraint,
            "template_arguments": without_nulls(self.chat_template_kwargs),
        }


class StreamOptions(Fields):
    include_usage: bool | None = None


class CompletionFields(SamplingFields):
    """The fields of both Chat Completions and Completions."""

    stop: Annotated[StopStrings, or_text(str)] = Field([])
    n: int = Field(1, ge=1)
    stream_options: StreamOptions = StreamOptions()
    response_format: JsonFormat | None = None

    @field_validator("n")
    @classmethod
    def _within_limit(cls, count: int) -> int:
        check_limit("choices", count, "the number of choices")
        return count
