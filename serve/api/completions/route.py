"""POST /v1/completions: continues text or token ids, with no chat template."""

import codecs
import contextlib
import functools
from collections.abc import AsyncGenerator, Sequence

from callwright.serve.api.common.completions import (
    BaseCompletionHandler,
    finite,
    reply_header,
    usage_json,
)
from callwright.serve.api.common.ignored_fields import ignored_field_diagnostics
from callwright.serve.api.common.rollout import prompt_fields, token_fields
from callwright.serve.api.common.wire import Json, validated
from callwright.serve.api.completions.request import CompletionBody
from callwright.serve.api.service import Service
from callwright.serve.chat.usage import Usage
from callwright.serve.engine.request import Output, Request, ScoredToken, fold
from callwright.serve.limits import check_limit, check_prompt_text
from callwright.serve.offload import offload, yielding
from callwright.serve.telemetry.request_stats import RequestStats
from callwright.serve.tokenizer import Tokenizer
from callwright.toolcalls.events import as_json


class CompletionHandler(BaseCompletionHandler):
    def __init__(self, service: Service, stats: RequestStats, fields: Json) -> None:
        self._body = body = validated(CompletionBody, fields)
        engine, tokenizer = service.engine, service.engine.tokenizer
        check_limit("choices", len(body.prompt) * body.n, "n for every prompt", "prompt")
        check_prompt_text(sum(len(one) for one in body.prompt if isinstance(one, str)), "prompt")
        encode = functools.partial(
            tokenizer.encode,
            add_special_tokens=body.add_special_tokens,
            max_context=engine.limits.max_context,
        )
        prompts = [encode(one) if isinstance(one, str) else one for one in body.prompt]
        answer = body.answer_format()
        constraint, notes = service.prompts.constrain(answer) if answer else (None, [])
        diagnostics = [*ignored_field_diagnostics(body), *notes]
        shared_fields = body.request_fields(engine, service.client, body.max_tokens)
        shared_fields |= body.score_fields(body.logprobs)
        self._requests = [
            Request(
                prompt,
                **shared_fields,
                sampling=sampling,
                constraint=constraint,
                prompt_logprobs=body.echo and body.logprobs is not None,
            )
            for prompt in prompts
            for sampling in yielding(body.sampling_params(engine.default_sampling, body.n))
        ]
        for request in self._requests[:: body.n]:
            engine.check(request)
        self.choices = len(self._requests)
        stats.add_diagnostics(diagnostics)
        self.header = reply_header("cmpl-", "text_completion", service.name_for(body))
        self.is_streamed, self._async_engine, self._stats = body.stream, service.async_engine, stats
        self._usage, self._diagnostics = Usage(sum(map(len, prompts)), body.n), as_json(diagnostics)
        texts = [one if isinstance(one, str) else tokenizer.decode(one) for one in body.prompt]
        self._encoders = [
            _ChoiceEncoder(index, texts[index // body.n], request.prompt, body, tokenizer)
            for index, request in enumerate(self._requests)
        ]

    async def stream(self) -> AsyncGenerator[Json]:
        async with contextlib.aclosing(self._generate()) as outputs:
            async for index, output in outputs:
                self._usage.add(index, output)
                encode = functools.partial(self._encoders[index].encode, output)
                choice = await offload(encode) if output.prompt_scores else encode()
                chunk = {**self.header, "choices": [choice]}
                yield chunk | {"diagnostics": self._diagnostics} if output.finish_reason else chunk
        if self._body.stream_options.include_usage:
            yield {**self.header, "choices": [], "usage": usage_json(self._usage)}

    async def full_reply(self) -> Json:
        outputs: list[list[Output]] = [[] for _ in self._requests]
        async for index, output in self._generate():
            self._usage.add(index, output)
            outputs[index].append(output)
        encoded = (one.encode(fold(own)) for one, own in zip(self._encoders, outputs, strict=True))
        choices, usage = await offload(lambda: list(yielding(encoded))), usage_json(self._usage)
        return {**self.header, "choices": choices, "usage": usage, "diagnostics": self._diagnostics}

    def keep_alive(self) -> Json:
        return {**self.header, "choices": [{"index": 0, "text": "", "finish_reason": None}]}

    def _generate(self) -> AsyncGenerator[tuple[int, Output]]:
        observer = self._stats.observer(self._requests, self._body.n)
        return self._async_engine.generate(self._requests, observer)


class _ChoiceEncoder:
    """Encodes one choice's outputs in order, counting characters for `text_offset`."""

    def __init__(
        self,
        index: int,
        prompt: str,
        tokens: Sequence[int],
        body: CompletionBody,
        tokenizer: Tokenizer,
    ) -> None:
        self._index, self._tokenizer, self._body = index, tokenizer, body
        self._prompt_fields = prompt_fields(body, tokens)
        self._wants_logprobs = body.logprobs is not None
        self._echo = (prompt, [tokens[0]]) if body.echo else None
        self._offset = 0 if body.echo else len(prompt)
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def encode(self, output: Output) -> Json:
        prompt, unscored = self._echo or ("", [])
        self._echo, scores = None, [*output.prompt_scores, *output.tokens]
        once, self._prompt_fields = self._prompt_fields, {}
        return {
            "index": self._index,
            "text": prompt + output.text,
            "logprobs": self._logprobs(unscored, scores) if self._wants_logprobs else None,
            "finish_reason": output.finish_reason,
            **once,
            **token_fields(self._body, [output]),
        }

    def _logprobs(self, unscored: list[int], scores: list[ScoredToken]) -> Json:
        """An echoed prompt's first token is `unscored`, since no token precedes it."""
        tokens, nulls = unscored + [score.token for score in scores], [None] * len(unscored)
        offsets = []
        for token in tokens:
            offsets.append(self._offset)
            self._offset += len(self._decoder.decode(self._tokenizer.token_bytes(token)))
        return {
            "tokens": list(map(self._tokenizer.token_label, tokens)),
            "token_logprobs": [*nulls, *(finite(score.logprob) for score in scores)],
            "top_logprobs": [*nulls, *map(self._alternatives, scores)],
            "text_offset": offsets,
            "forced": [*(False for _ in unscored), *(score.is_forced for score in scores)],
        }

    def _alternatives(self, score: ScoredToken) -> dict[str, float]:
        """As OpenAI does, this lists the sampled token even when it is not among the likeliest."""
        entries = (*score.top, (score.token, score.logprob))
        return {self._tokenizer.token_label(token): finite(value) for token, value in entries}
