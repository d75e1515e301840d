"""The request fields and reply parts that OpenAI's two completion routes have in common."""

import time
from typing import Annotated

from pydantic import Field, field_validator

from callwright.serve.api.common.extensions import (
    PLAIN_TEXT,
    JsonFormat,
    SamplingFields,
    StopStrings,
)
from callwright.serve.api.common.wire import Fields, Json, new_id, or_text
from callwright.serve.chat.conversation import Grammar, JsonAnswer
from callwright.serve.chat.usage import Usage
from callwright.serve.limits import check_limit
from callwright.serve.tokenizer import Tokenizer

_LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for -inf, which JSON lacks


class StreamOptions(Fields):
    include_usage: bool | None = None


class GenerationFields(SamplingFields):
    stop: Annotated[StopStrings, or_text(str)] = Field([])
    n: int = Field(1, ge=1)
    stream_options: StreamOptions = StreamOptions()
    response_format: JsonFormat = PLAIN_TEXT

    @field_validator("n")
    @classmethod
    def _within_limit(cls, count: int) -> int:
        check_limit("choices", count, "the number of choices")
        return count

    @property
    def answer(self) -> JsonAnswer | Grammar | None:
        return self.answer_form(self.response_format.to_answer("response_format"))


def usage_json(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.output_tokens,
        "total_tokens": usage.total_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }


def reply_header(prefix: str, kind: str, model: str) -> Json:
    return {"id": new_id(prefix), "object": kind, "created": int(time.time()), "model": model}


def token_label(tokenizer: Tokenizer, token: int) -> str:
    """A token's text. One that has none, or only part of a character, still gets its own label."""
    data = tokenizer.token_bytes(token)
    try:
        return data.decode() or f"token_id:{token}"
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def finite(logprob: float) -> float:
    return logprob if logprob > _LOWEST_LOGPROB else _LOWEST_LOGPROB
