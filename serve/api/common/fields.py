"""Request fields that several protocols share, including our extensions to them."""

import dataclasses
from collections.abc import Collection, Iterator
from typing import Annotated, Any

from pydantic import AfterValidator, AliasChoices, Field, field_validator, model_validator

from callwright.sampling.params import SamplingParams
from callwright.serve.api.common.structured_outputs import AnswerFields, JsonFormat
from callwright.serve.api.common.thinking import ThinkingFields
from callwright.serve.api.common.wire import DictOf, Fields, Json, ListOf, limited, or_text
from callwright.serve.chat.conversation import Message
from callwright.serve.chat.turn import ReplyOptions
from callwright.serve.engine.engine import Engine
from callwright.serve.engine.request import Request, Steering
from callwright.serve.errors import RequestError
from callwright.serve.limits import check_limit, check_prompt_text

_Phrase = Annotated[str, limited("stop_characters")]
_DROP_EMPTY = AfterValidator(lambda strings: list(filter(None, strings)))
StopStrings = Annotated[ListOf[_Phrase], limited("stop_strings"), _DROP_EMPTY, or_text(str)]
ToolList = Annotated[ListOf[Json], limited("tools")]
MAX_TOKENS_NAMES = ("max_tokens", "max_output_tokens", "max_new_tokens", "n_predict")

# Other servers take these values to mean that the field is not set.
_UNSET_VALUES = {
    **dict.fromkeys(("grammar", "guided_json", "json_schema"), ""),
    **dict.fromkeys(("thinking_token_budget", "thinking_budget_tokens", "reasoning_budget"), -1),
    "n_predict": -1,
}


class SteeringFields(Fields):
    layer: int = Field(ge=0)
    vector: ListOf[float]


class SamplingFields(AnswerFields):
    """The fields of every route that generates."""

    model: Any = None  # an adapter's name; anything else means the model itself

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = Field(
        None, validation_alias=AliasChoices("repetition_penalty", "repeat_penalty")
    )
    logit_bias: DictOf[int, float] | None = None
    seed: int | None = None
    processors: DictOf[str, Json] | None = None
    stop: StopStrings = Field([], validation_alias=AliasChoices("stop", "stop_sequences"))
    stop_token_ids: Annotated[ListOf[int], limited("stop_strings")] = Field([])
    min_tokens: int = Field(0, ge=0, validation_alias=AliasChoices("min_tokens", "min_new_tokens"))
    bad_words: Annotated[ListOf[_Phrase], limited("bad_words")] = Field([])
    cache_salt: Annotated[str, limited("cache_salt_characters")] = ""
    priority: Any = 0
    ignore_eos: bool = False
    stream: bool = False
    return_token_ids: bool = False
    return_routed_experts: bool = False
    steering: SteeringFields | None = None
    coupled_prompts: Annotated[ListOf[str | ListOf[int]], limited("choices")] = Field([])

    @model_validator(mode="before")
    @classmethod
    def _drop_unset(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {name: value for name, value in fields.items() if value != _UNSET_VALUES.get(name)}

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _from_pairs(cls, value: Any) -> Any:
        """llama.cpp takes a list of [token, bias], in which a bias of false bans the token."""
        if not isinstance(value, list) or not all(map(_is_bias_pair, value)):
            return value
        return {token: -100 if bias is False else bias for token, bias in value}

    @field_validator("priority")
    @classmethod
    def _whole_float_as_int(cls, value: Any) -> Any:
        return int(value) if isinstance(value, float) and value.is_integer() else value

    def overridden_fields(self) -> Iterator[tuple[str, str]]:
        yield from super().overridden_fields()
        if type(self.priority) is not int:
            yield "priority", "it is not an integer"

    def sampling_params(self, defaults: SamplingParams, n: int = 1) -> list[SamplingParams]:
        """One for each of `n` choices. Choice `i` gets the seed `seed + i`."""
        names = {field.name for field in dataclasses.fields(SamplingParams)}
        given = {key: one for key, one in vars(self).items() if key in names and one is not None}
        params = dataclasses.replace(defaults, **given)
        if self.seed is None:
            return [params] * n
        return [dataclasses.replace(params, seed=self.seed + i) for i in range(n)]

    def adapter(self, engine: Engine) -> str | None:
        """A dropped adapter's name is refused later, or the model would answer in its place."""
        is_adapter = isinstance(self.model, str) and engine.knows_adapter(self.model)
        return self.model if is_adapter else None

    def request_fields(self, engine: Engine, client: str, max_tokens: int | None) -> Json:
        """Fields of the engine's `Request` that are the same for every choice."""
        size, encode = engine.config.vocabulary_size, engine.tokenizer.encode
        # A word has other tokens after a space than at the start of a line, so ban both forms.
        words = filter(None, (word.lstrip(" ") for word in self.bad_words))
        forms = {tuple(encode(space + word)) for word in words for space in ("", " ")}
        shared: Json = {"adapter": self.adapter(engine), "cache_salt": self.cache_salt}
        check_prompt_text(sum(map(len, self.coupled_prompts)), "coupled_prompts")
        coupled = (
            encode(one, max_context=engine.limits.max_context) if isinstance(one, str) else one
            for one in self.coupled_prompts
        )
        return shared | {
            "coupled": [Request(one, **shared) for one in coupled],
            "steering": self.steering and Steering(self.steering.layer, self.steering.vector),
            "returns": ["routed_experts"] * self.return_routed_experts,
            "client": client,
            "priority": self.priority if type(self.priority) is int else 0,
            "max_tokens": max_tokens,
            "min_tokens": self.min_tokens,
            "stop": self.stop,
            # Clients may list the end tokens of several models. This one cannot write the others.
            "stop_token_ids": [token for token in self.stop_token_ids if 0 <= token < size],
            "bad_words": sorted(forms),
            "ignore_eos": self.ignore_eos,
        }

    def score_fields(self, top_logprobs: int | None) -> Json:
        """`top_logprobs` is None if the protocol's own log-probabilities are not wanted."""
        is_scored = top_logprobs is not None or self.return_token_ids
        return {"logprobs": is_scored, "top_logprobs": top_logprobs or 0}

    def reply_options(
        self,
        engine: Engine,
        client: str,
        streamed_tools: Collection[str],
        max_tokens: int | None,
        *,
        n: int = 1,
        top_logprobs: int | None = None,
    ) -> ReplyOptions:
        return ReplyOptions(
            samplings=self.sampling_params(engine.default_sampling, n),
            previewed=streamed_tools if self.stream else (),
            request_fields=self.request_fields(engine, client, max_tokens)
            | self.score_fields(top_logprobs),
        )


class ConversationFields(ThinkingFields):
    """The fields of the three chat protocols."""

    auto_constraint: bool | None = None
    stream_arguments: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    tools: ToolList = Field([])
    past_token_ids: ListOf[int] = Field([])

    def conversation_fields(self, last: Message, *, continues_by_default: bool = True) -> Json:
        """`last` is the last message. The model may continue it, if it is the assistant's."""
        can_continue = last.role == "assistant" and not last.calls
        continues = self.continue_final_message
        if continues and not can_continue:
            error = "continue_final_message needs a last message from the assistant, with no calls"
            raise RequestError(error, param="continue_final_message")
        if continues is None:
            is_wanted = continues_by_default or bool(self.past_token_ids)
            continues = can_continue and is_wanted and self.add_generation_prompt is None
        return {
            "auto_constraint": self.auto_constraint,
            "continue_last": continues,
            "past_tokens": self.past_token_ids,
            "add_generation_prompt": continues or self.add_generation_prompt is not False,
        }


class StreamOptions(Fields):
    include_usage: bool | None = None


class CompletionFields(SamplingFields):
    """The fields of both Chat Completions and Completions."""

    n: int = Field(1, ge=1, validation_alias=AliasChoices("n", "n_cmpl"))
    stream_options: StreamOptions = StreamOptions()
    response_format: JsonFormat | None = None

    @field_validator("n")
    @classmethod
    def _within_limit(cls, count: int) -> int:
        check_limit("choices", count, "the number of choices")
        return count

    def json_format(self) -> tuple[str, JsonFormat | None]:
        return "response_format", self.response_format


def _is_bias_pair(item: Any) -> bool:
    return isinstance(item, list) and len(item) == 2 and isinstance(item[0], int)
