"""What goes into the engine, and what comes out."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from callwright.sampling.params import SamplingParams
from callwright.serve.errors import RequestError

FinishReason = Literal["stop", "length", "error"]


@dataclass(frozen=True)
class Request:
    prompt: Sequence[int]
    sampling: SamplingParams = field(default_factory=SamplingParams, kw_only=True)
    max_tokens: int | None = field(default=None, kw_only=True)
    """None, or more than fits, runs to the end of the context. 0 only reads the prompt."""
    stop: Sequence[str] = field(default=(), kw_only=True)
    ignore_eos: bool = field(default=False, kw_only=True)
    top_logprobs: int = field(default=0, kw_only=True)
    """How many of the likeliest tokens to report at each position."""
    prompt_logprobs: bool = field(default=False, kw_only=True)
    """Also score the prompt. All of it then runs through the model, cached or not."""

    def __post_init__(self) -> None:
        if len(self.prompt) == 0:
            raise RequestError("the prompt is empty", param="prompt")
        if self.max_tokens is not None and self.max_tokens < 0:
            raise RequestError("max_tokens must not be negative", param="max_tokens")
        if isinstance(self.stop, str) or "" in self.stop:
            raise RequestError("stop must be a list of strings, none of them empty", param="stop")


@dataclass(frozen=True)
class ScoredToken:
    token: int
    logprob: float
    top: tuple[tuple[int, float], ...] = ()
    """The likeliest tokens at this position, with their log-probabilities."""


@dataclass(frozen=True, kw_only=True)
class Output:
    """A piece of one request's result. `fold` joins the pieces into the whole."""

    request_id: int
    text: str = ""
    tokens: tuple[ScoredToken, ...] = ()
    prompt_scores: tuple[ScoredToken, ...] = ()
    """With `prompt_logprobs`, the first piece scores every prompt token but the first."""
    cached_tokens: int = 0
    finish_reason: FinishReason | None = None
    stop_string: str | None = None
    """The stop string that ended the text, if one did."""
    error: str | None = None


def fold(pieces: Sequence[Output]) -> Output:
    return Output(
        request_id=pieces[0].request_id,
        text="".join(piece.text for piece in pieces),
        tokens=tuple(token for piece in pieces for token in piece.tokens),
        prompt_scores=pieces[0].prompt_scores,
        cached_tokens=pieces[0].cached_tokens,
        finish_reason=pieces[-1].finish_reason,
        stop_string=pieces[-1].stop_string,
        error=pieces[-1].error,
    )
