"""One request's progress: what it has produced, and whether it is done."""

import dataclasses
import math
import secrets
from collections.abc import Collection

from callwright.serve.engine.request import FinishReason, Output, Request, ScoredToken
from callwright.serve.engine.scheduler import Job
from callwright.serve.engine.text_stream import TextStream
from callwright.serve.tokenizer import Tokenizer


class Generation:
    def __init__(
        self,
        request_id: int,
        request: Request,
        max_context: int,
        tokenizer: Tokenizer,
        end_tokens: Collection[int],
    ) -> None:
        self.request = request
        self.job = Job(request_id, list(request.prompt), 0 if request.prompt_logprobs else None)
        self.seed = secrets.randbits(64) if request.sampling.seed is None else request.sampling.seed
        self.cached_tokens: int | None = None
        self._prompt_scores: list[ScoredToken] = []
        room = max_context - len(request.prompt)
        self._max_tokens = room if request.max_tokens is None else min(request.max_tokens, room)
        self._end_tokens = () if request.ignore_eos else end_tokens
        self._tokenizer = tokenizer
        self._text = TextStream(request.stop)

    @property
    def output(self) -> list[int]:
        return self.job.tokens[len(self.request.prompt) :]

    def add_prompt_scores(self, scores: list[ScoredToken]) -> None:
        self._prompt_scores += scores
        is_complete = len(self._prompt_scores) == len(self.request.prompt) - 1
        self.job.reuse_limit = None if is_complete else len(self._prompt_scores)

    def accept(self, sampled: ScoredToken) -> Output:
        produced = len(self.job.tokens) - len(self.request.prompt)
        first = Output(
            request_id=self.job.id,
            prompt_scores=() if produced else tuple(self._prompt_scores),
            cached_tokens=self.cached_tokens or 0,
        )
        if math.isnan(sampled.logprob):
            error = "the model's logits are not finite; its weights may be damaged"
            return Output(request_id=self.job.id, finish_reason="error", error=error)
        if self._max_tokens == 0:
            return dataclasses.replace(first, finish_reason="length")

        self.job.tokens.append(sampled.token)
        is_end = sampled.token in self._end_tokens
        is_full = produced + 1 == self._max_tokens
        data = b"" if is_end else self._tokenizer.token_bytes(sampled.token)
        text = self._text.push(data, final=is_end or is_full)
        reason: FinishReason | None = None
        if is_end or self._text.stop_string:
            reason = "stop"
        elif is_full:
            reason = "length"
        scored = dataclasses.replace(sampled, top=sampled.top[: self.request.top_logprobs])
        return dataclasses.replace(
            first,
            text=text,
            tokens=(scored,),
            finish_reason=reason,
            stop_string=self._text.stop_string,
        )
