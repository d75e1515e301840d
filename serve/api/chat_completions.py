"""POST /v1/chat/completions. A whole reply is the stream's events, folded up."""

import contextlib
import dataclasses
from collections.abc import AsyncGenerator, Sequence

import starlette.requests
from starlette.concurrency import run_in_threadpool
from starlette.responses import Response

from callwright.serve.api.chat_request import ChatBody
from callwright.serve.api.generation_fields import (
    finite,
    new_id,
    reply_header,
    token_label,
    usage_json,
)
from callwright.serve.api.service import Service, service_of
from callwright.serve.api.wire import EventStream, Json, read_body, unless_abandoned
from callwright.serve.chat import Progress, ReplyOptions, Turn
from callwright.serve.engine.request import ScoredToken
from callwright.toolcalls.events import Call, Parsed
from callwright.toolcalls.json_text import write_json

_FINISH_REASONS = {"stop": "stop", "length": "length", "calls": "tool_calls", None: None}


async def create_chat_completion(http: starlette.requests.Request) -> Response:
    service = service_of(http)
    body = await read_body(http, ChatBody)
    completion = await run_in_threadpool(_ChatCompletion, service, body)
    if body.stream:
        return EventStream(completion.chunks())
    return await unless_abandoned(http, completion.whole())


class _ChatCompletion:
    def __init__(self, service: Service, body: ChatBody) -> None:
        self._body, self._tokenizer = body, service.engine.tokenizer
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        self._header = reply_header("chatcmpl-", kind, service.model_name)
        options = ReplyOptions(
            samplings=body.samplings(service.engine.default_sampling, body.n),
            max_tokens=body.max_completion_tokens or body.max_tokens,
            stop=body.stop_strings,
            ignore_eos=body.ignore_eos,
            top_logprobs=body.top_logprobs if body.logprobs else None,
        )
        conversation = body.to_conversation()
        self._turn = Turn(
            self._header["id"], service.worker, service.prompts, conversation, options
        )

    async def chunks(self) -> AsyncGenerator[Json]:
        replies = range(self._body.n)
        for reply in replies:
            yield self._chunk(reply, {"role": "assistant", "content": ""})

        call_counts, unfinished = [0 for _ in replies], len(replies)
        async with contextlib.aclosing(self._turn.run()) as steps:
            async for progress in steps:
                reply, parsed = progress.reply, Parsed.of(progress.events)
                delta = _fields(parsed, first_call_index=call_counts[reply])
                call_counts[reply] += len(parsed.calls)
                if delta or self._body.logprobs:
                    yield self._chunk(reply, delta, logprobs=self._logprobs([progress]))
                if progress.finish:
                    last = self._chunk(reply, {}, finish_reason=_FINISH_REASONS[progress.finish])
                    if unfinished := unfinished - 1:
                        yield last
        if self._body.stream_options.include_usage:
            yield last
            last = {**self._header, "choices": [], "usage": usage_json(self._turn.usage)}
        yield {**last, "diagnostics": list(map(dataclasses.asdict, self._turn.diagnostics))}

    async def whole(self) -> Json:
        replies: list[list[Progress]] = [[] for _ in range(self._body.n)]
        async for progress in self._turn.run():
            replies[progress.reply].append(progress)

        choices: list[Json] = []
        for index, reply in enumerate(replies):
            parsed = Parsed.of(event for progress in reply for event in progress.events)
            empty = {"role": "assistant", "content": None if parsed.calls else ""}
            choices.append(
                {
                    "index": index,
                    "message": {**empty, **_fields(parsed)},
                    "logprobs": self._logprobs(reply),
                    "finish_reason": _FINISH_REASONS[reply[-1].finish],
                }
            )
        usage = usage_json(self._turn.usage)
        return {
            **self._header,
            "choices": choices,
            "usage": usage,
            "diagnostics": list(map(dataclasses.asdict, self._turn.diagnostics)),
        }

    def _chunk(self, reply: int, delta: Json, **fields: object) -> Json:
        choice = {"index": reply, "delta": delta, "finish_reason": None, **fields}
        return {**self._header, "choices": [choice]}

    def _logprobs(self, progress: Sequence[Progress]) -> Json | None:
        def entry(token: int, logprob: float) -> Json:
            label, data = token_label(self._tokenizer, token), self._tokenizer.token_bytes(token)
            return {"token": label, "logprob": finite(logprob), "bytes": list(data)}

        def with_alternatives(score: ScoredToken) -> Json:
            top = [entry(*alternative) for alternative in score.top]
            return {
                **entry(score.token, score.logprob),
                "top_logprobs": top,
                "forced": score.is_forced,
            }

        if not self._body.logprobs:
            return None
        return {"content": [with_alternatives(s) for one in progress for s in one.output.tokens]}


def _fields(parsed: Parsed, first_call_index: int | None = None) -> Json:
    """The fields of a message, or of a delta, whose calls are numbered. Empty ones are left out."""
    calls = [_tool_call(call) for call in parsed.calls]
    if first_call_index is not None:
        calls = [{"index": i, **call} for i, call in enumerate(calls, first_call_index)]
    fields = {"reasoning_content": parsed.reasoning, "content": parsed.content, "tool_calls": calls}
    return {name: value for name, value in fields.items() if value}


def _tool_call(call: Call) -> Json:
    function = {"name": call.name, "arguments": write_json(call.arguments)}
    return {"id": new_id("call_"), "type": "function", "function": function}
