"""POST /v1/completions: text or token ids in, text out, with no template."""

import asyncio
import codecs
import contextlib
import functools
from collections.abc import AsyncGenerator
from typing import Any, Literal

from pydantic import Field, field_validator

from callwright.sampling.logprobs import MAX_TOP_LOGPROBS
from callwright.serve.api.common.generation_fields import (
    GenerationFields,
    finite,
    reply_header,
    token_label,
    usage_json,
)
from callwright.serve.api.common.replies import OpenAiCompletion
from callwright.serve.api.common.wire import Json, validated
from callwright.serve.api.service import Service
from callwright.serve.chat.usage import Usage
from callwright.serve.engine.request import Output, Request, ScoredToken, fold
from callwright.serve.limits import check_limit, check_prompt_text
from callwright.serve.tokenizer import Tokenizer
from callwright.toolcalls.events import as_json


class CompletionBody(GenerationFields):
    prompt: list[str | list[int]]
    max_tokens: int = Field(16, ge=0)
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    suffix: Literal[""] = ""
    best_of: Literal[1] = 1

    @field_validator("prompt", mode="plain")
    @classmethod
    def _as_prompts(cls, value: Any) -> Any:
        def is_prompt(item: Any) -> bool:
            return all(map(is_whole, item)) if isinstance(item, list) else isinstance(item, str)

        def is_whole(token: Any) -> bool:
            return type(token) in (int, float) and token == int(token)

        prompts = [value] if is_prompt(value) else value
        if not isinstance(prompts, list) or not all(map(is_prompt, prompts)):
            raise ValueError("must be text, a list of token ids, or a list of either")
        return [one if isinstance(one, str) else list(map(int, one)) for one in prompts]


class Completion(OpenAiCompletion):
    def __init__(self, service: Service, fields: Json) -> None:
        engine, body = service.engine, validated(CompletionBody, fields)
        self.is_streamed = body.stream
        check_limit("choices", len(body.prompt) * body.n, "n for every prompt", "prompt")
        check_prompt_text(sum(len(one) for one in body.prompt if isinstance(one, str)), "prompt")
        prompts = [
            engine.tokenizer.encode(one, add_special_tokens=True) if isinstance(one, str) else one
            for one in body.prompt
        ]
        constraint, diagnostics = (
            service.prompts.constrain(body.answer) if body.answer else (None, [])
        )
        self._diagnostics = as_json(diagnostics)
        self._requests = [
            Request(
                prompt,
                sampling=sampling,
                max_tokens=body.max_tokens,
                stop=list(filter(None, body.stop)),
                ignore_eos=body.ignore_eos,
                constraint=constraint,
                cache_salt=body.cache_salt,
                logprobs=body.logprobs is not None,
                top_logprobs=body.logprobs or 0,
                prompt_logprobs=body.echo and body.logprobs is not None,
            )
            for prompt in prompts
            for sampling in body.samplings(engine.default_sampling, body.n)
        ]
        for request in self._requests[:: body.n]:
            engine.check(request)
        self._body = body
        self._header = reply_header("cmpl-", "text_completion", service.model_name)
        self._generate = functools.partial(
            service.generate, self._header["id"], self._requests, body.n
        )
        self._usage = Usage(sum(map(len, prompts)), body.n)
        texts = [
            one if isinstance(one, str) else engine.tokenizer.decode(one) for one in body.prompt
        ]
        self._choices = [
            _Choice(index, texts[index // body.n], request.prompt[0], body, engine.tokenizer)
            for index, request in enumerate(self._requests)
        ]

    async def events(self) -> AsyncGenerator[Json]:
        async with contextlib.aclosing(self._generate()) as outputs:
            async for index, output in outputs:
                self._usage.add(index, output)
                encode = functools.partial(self._choices[index].encode, output)
                choice = await asyncio.to_thread(encode) if output.prompt_scores else encode()
                chunk = {**self._header, "choices": [choice]}
                yield chunk | {"diagnostics": self._diagnostics} if output.finish_reason else chunk
        if self._body.stream_options.include_usage:
            yield {**self._header, "choices": [], "usage": usage_json(self._usage)}

    async def whole(self) -> Json:
        pieces: list[list[Output]] = [[] for _ in self._requests]
        async for index, output in self._generate():
            self._usage.add(index, output)
            pieces[index].append(output)
        choices = (one.encode(fold(own)) for one, own in zip(self._choices, pieces, strict=True))
        return {
            **self._header,
            "choices": await asyncio.to_thread(lambda: list(choices)),
            "usage": usage_json(self._usage),
            "diagnostics": self._diagnostics,
        }

    def keep_alive(self) -> Json:
        return {**self._header, "choices": [{"index": 0, "text": "", "finish_reason": None}]}


class _Choice:
    """Encodes one choice's outputs in order, keeping count of the characters so far."""

    def __init__(
        self, index: int, prompt: str, first_token: int, body: CompletionBody, tokenizer: Tokenizer
    ) -> None:
        self._index, self._tokenizer = index, tokenizer
        self._wants_logprobs = body.logprobs is not None
        self._echo = (prompt, first_token) if body.echo else None
        self._offset = 0 if body.echo else len(prompt)
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def encode(self, output: Output) -> Json:
        text, scores = output.text, [*output.prompt_scores, *output.tokens]
        unscored = []
        if self._echo:
            text, unscored = self._echo[0] + text, [self._echo[1]]
            self._echo = None
        return {
            "index": self._index,
            "text": text,
            "logprobs": self._logprobs(unscored, scores) if self._wants_logprobs else None,
            "finish_reason": output.finish_reason,
        }

    def _logprobs(self, unscored: list[int], scores: list[ScoredToken]) -> Json:
        """Nothing predicts a prompt's first token, so it has nulls."""
        tokens, nulls = unscored + [score.token for score in scores], [None] * len(unscored)
        offsets = []
        for token in tokens:
            offsets.append(self._offset)
            self._offset += len(self._decoder.decode(self._tokenizer.token_bytes(token)))
        return {
            "tokens": [token_label(self._tokenizer, token) for token in tokens],
            "token_logprobs": [*nulls, *(finite(score.logprob) for score in scores)],
            "top_logprobs": [*nulls, *map(self._alternatives, scores)],
            "text_offset": offsets,
            "forced": [*(False for _ in unscored), *(score.is_forced for score in scores)],
        }

    def _alternatives(self, score: ScoredToken) -> dict[str, float]:
        """As on OpenAI's route, the chosen token is listed even when it is not among the top."""
        entries = (*score.top, (score.token, score.logprob))
        return {token_label(self._tokenizer, token): finite(value) for token, value in entries}
