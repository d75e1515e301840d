"""The fields of a Completions request."""

from typing import Any, Literal

from pydantic import AliasChoices, Field, ValidationInfo, field_validator

from callwright.sampling.logprobs import MAX_TOP_LOGPROBS
from callwright.serve.api.common.fields import MAX_TOKENS_NAMES, CompletionFields


class CompletionBody(CompletionFields):
    prompt: list[str | list[int]]
    max_tokens: int = Field(16, ge=0, validation_alias=AliasChoices(*MAX_TOKENS_NAMES))
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    suffix: Literal[""] = ""
    best_of: int = 1
    add_special_tokens: bool = True

    @field_validator("prompt", mode="plain")
    @classmethod
    def _as_prompts(cls, value: Any) -> Any:
        prompts = [value] if _is_prompt(value) else value
        if not isinstance(prompts, list) or not all(map(_is_prompt, prompts)):
            raise ValueError("must be text, a list of token ids, or a list of either")
        return [one if isinstance(one, str) else list(map(int, one)) for one in prompts]

    @field_validator("best_of")
    @classmethod
    def _ranks_nothing(cls, count: int, info: ValidationInfo) -> int:
        if count not in (1, info.data.get("n")):
            raise ValueError("must be 1 or equal to n, since this server does not rank choices")
        return count


def _is_prompt(item: Any) -> bool:
    if isinstance(item, list):
        return all(type(token) in (int, float) and token == int(token) for token in item)
    return isinstance(item, str)
