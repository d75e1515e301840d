"""Turns a request's tokens into the pieces of `Output` that the engine returns."""

import dataclasses
from collections.abc import Collection

from callwright.serve.engine.detokenizer import Detokenizer
from callwright.serve.engine.request import FinishReason, Output, Request, ScoredToken
from callwright.serve.tokenizer import Tokenizer


class OutputProcessor:
    def __init__(
        self, request_id: int, request: Request, tokenizer: Tokenizer, end_tokens: Collection[int]
    ) -> None:
        self._id, self._prompt_length, self._top = (
            request_id,
            len(request.prompt),
            request.top_logprobs,
        )
        self._tokenizer, self._end_tokens = tokenizer, end_tokens
        self._detokenizer = Detokenizer(request.stop)
        self._prompt_scores: list[ScoredToken] = []
        self._tokens: list[ScoredToken] = []
        self._reported = 0

    def append(self, token: ScoredToken) -> None:
        if len(token.top) > self._top:  # another request in the batch asked for more
            token = dataclasses.replace(token, top=token.top[: self._top])
        self._tokens.append(token)

    def set_score(self, position: int, score: ScoredToken) -> None:
        """For a token that was not sampled: one of the prompt, or an injected one."""
        if (index := position - self._prompt_length) < 0:
            self._prompt_scores.append(score)
        else:
            self._tokens[index] = dataclasses.replace(score, is_forced=True)

    def take(self, position: int, cached_tokens: int, is_final: bool) -> Output:
        """What is new before this position. `is_final` says that no token will be appended."""
        first, detokenizer = self._reported, self._detokenizer
        text, last = "", len(self._tokens) if is_final else None
        while self._reported < position - self._prompt_length and not detokenizer.stop_string:
            token = self._tokens[self._reported].token
            self._reported += 1
            data = b"" if token in self._end_tokens else self._tokenizer.token_bytes(token)
            text += detokenizer.push(data, final=self._reported == last)
        has_ended = detokenizer.stop_string or self._reported == last
        return Output(
            request_id=self._id,
            text=text,
            tokens=tuple(self._tokens[first : self._reported]),
            prompt_scores=() if first else tuple(self._prompt_scores),
            cached_tokens=cached_tokens,
            finish_reason=self._finish_reason() if has_ended else None,
            stop_string=detokenizer.stop_string,
        )

    def _finish_reason(self) -> FinishReason:
        has_end_token = self._tokens and self._tokens[-1].token in self._end_tokens
        return "stop" if self._detokenizer.stop_string or has_end_token else "length"
