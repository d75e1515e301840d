"""The fields of a Completions request."""

from typing import Any, Literal

from pydantic import Field, field_validator

from callwright.sampling.logprobs import MAX_TOP_LOGPROBS
from callwright.serve.api.common.fields import CompletionFields


class CompletionBody(CompletionFields):
    prompt: list[str | list[int]]
    max_tokens: int = Field(16, ge=0)
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    suffix: Literal[""] = ""
    best_of: Literal[1] = 1

    @field_validator("prompt", mode="plain")
    @classmethod
    def _as_prompts(cls, value: Any) -> Any:
        prompts = [value] if _is_prompt(value) else value
        if not isinstance(prompts, list) or not all(map(_is_prompt, prompts)):
            raise ValueError("must be text, a list of token ids, or a list of either")
        return [one if isinstance(one, str) else list(map(int, one)) for one in prompts]


def _is_prompt(item: Any) -> bool:
    if isinstance(item, list):
        return all(type(token) in (int, float) and token == int(token) for token in item)
    return isinstance(item, str)
