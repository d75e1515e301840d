"""The request fields and reply parts that OpenAI's two completion routes have in common."""

import dataclasses
import time
import uuid
from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field

from callwright.sampling.params import SamplingParams
from callwright.serve.api.wire import Json
from callwright.serve.engine.request import Output
from callwright.serve.errors import RequestError
from callwright.serve.tokenizer import Tokenizer

MAX_CHOICES = 128
_LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for -inf, which JSON lacks


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class GenerationFields(BaseModel):
    """Unknown fields are ignored. So is `model`: every name reaches the one that is served."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    seed: int | None = None
    stop: Annotated[list[str], BeforeValidator(_as_list)] = []
    ignore_eos: bool = False
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    def sampling(self, defaults: SamplingParams) -> list[SamplingParams]:
        """The settings for each of the `n` choices, whose seeds follow on from `seed`."""
        names = {field.name for field in dataclasses.fields(SamplingParams)}
        try:
            params = dataclasses.replace(
                defaults, **self.model_dump(include=names, exclude_none=True)
            )
        except ValueError as error:
            raise RequestError(str(error), param=str(error).split()[0]) from error
        if self.seed is None:
            return [params] * self.n
        return [dataclasses.replace(params, seed=self.seed + i) for i in range(self.n)]

    @property
    def stop_strings(self) -> list[str]:
        return [stop for stop in self.stop if stop]


class Usage:
    """Counts tokens as outputs arrive. A prompt counts once, however many choices it has."""

    def __init__(self, prompts: Sequence[Sequence[int]], choices_per_prompt: int) -> None:
        self._prompt_tokens = sum(map(len, prompts))
        self._choices_per_prompt = choices_per_prompt
        self._completion_tokens = 0
        self._cached_tokens = 0

    def add(self, choice: int, output: Output) -> None:
        self._completion_tokens += len(output.tokens)
        if output.finish_reason and choice % self._choices_per_prompt == 0:
            self._cached_tokens += output.cached_tokens

    def to_json(self) -> Json:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
        }


def new_id(prefix: str) -> str:
    return f"{prefix}{uuid.uuid4().hex}"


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
