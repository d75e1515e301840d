"""POST /v1/chat/completions: runs a chat turn, and writes its events in OpenAI's format."""

import contextlib
import functools
from collections.abc import AsyncGenerator, Sequence

from callwright.serve.api.chat.reader import ChatReader
from callwright.serve.api.chat.request import ChatBody
from callwright.serve.api.common.completions import (
    BaseCompletionHandler,
    logprob_json,
    reply_header,
    usage_json,
)
from callwright.serve.api.common.rollout import prompt_fields, token_fields, token_fields_of
from callwright.serve.api.common.tools import custom_input
from callwright.serve.api.common.wire import Json, new_id, validated
from callwright.serve.api.service import Service
from callwright.serve.chat.blocks import Block, Change
from callwright.serve.chat.turn import ChatTurn, Progress
from callwright.serve.offload import offload, yielding
from callwright.serve.telemetry.request_stats import RequestStats
from callwright.toolcalls.events import as_json

_FIELDS = {"reasoning": "reasoning_content", "text": "content"}


class ChatHandler(BaseCompletionHandler):
    def __init__(self, service: Service, stats: RequestStats, fields: Json) -> None:
        self._body = body = validated(ChatBody, fields)
        reader = ChatReader(body)
        conversation, self._tools = reader.read(), reader.tools
        # A repaired call is streamed a second time, which `function_call` has no room for.
        streams_arguments = service.streams_arguments(body) and not body.is_legacy
        options = body.reply_options(
            service.engine,
            service.client,
            self._tools.function_names if streams_arguments else (),
            body.max_completion_tokens or body.max_tokens,
            n=body.n,
            top_logprobs=body.top_logprobs if body.logprobs else None,
        )
        self._turn = ChatTurn(stats, service.async_engine, service.prompts, conversation, options)
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        self.header = reply_header("chatcmpl-", kind, service.name_for(body))
        self.is_streamed, self._tokenizer = body.stream, service.engine.tokenizer
        self._calls: list[list[Block]] = [[] for _ in range(body.n)]
        self._unfinished, self.choices = set(range(body.n)), body.n

    async def stream(self) -> AsyncGenerator[Json]:
        prompt = prompt_fields(self._body, self._turn.prompt_tokens)
        for reply in range(self._body.n):
            opening = self._chunk(reply, {"role": "assistant", "content": ""})
            yield opening if reply else opening | prompt
        async with contextlib.aclosing(self._turn.run()) as steps:
            async for progress in steps:
                reply = progress.reply
                delta = self._delta(progress.changes, self._calls[reply])
                tokens = token_fields(self._body, [progress.output])
                if delta or tokens or self._body.logprobs:
                    yield self._chunk(reply, delta, logprobs=self._logprobs([progress]), **tokens)
                if progress.finish:
                    last = self._chunk(reply, {}, finish_reason=self._finish_reason(progress))
                    # The very last chunk is held back, so that it can carry the diagnostics.
                    if self._unfinished != {reply}:
                        self._unfinished.remove(reply)
                        yield last
        if self._body.stream_options.include_usage:
            yield last
            last = {**self.header, "choices": [], "usage": usage_json(self._turn.usage)}
        yield {**last, "diagnostics": as_json(self._turn.diagnostics)}

    async def full_reply(self) -> Json:
        replies: list[list[Progress]] = [[] for _ in range(self._body.n)]
        async for progress in self._turn.run():
            replies[progress.reply].append(progress)
        choices = [
            {
                "index": index,
                "message": self._message(self._turn.blocks(index)),
                "logprobs": await offload(functools.partial(self._logprobs, reply))
                if self._body.logprobs
                else None,
                "finish_reason": self._finish_reason(reply[-1]),
                **await token_fields_of(self._body, [one.output for one in reply]),
            }
            for index, reply in enumerate(replies)
        ]
        usage, diagnostics = usage_json(self._turn.usage), as_json(self._turn.diagnostics)
        header = self.header | prompt_fields(self._body, self._turn.prompt_tokens)
        return {**header, "choices": choices, "usage": usage, "diagnostics": diagnostics}

    def keep_alive(self) -> Json:
        return self._chunk(min(self._unfinished), {})

    def _message(self, blocks: Sequence[Block]) -> Json:
        calls = [self._call(block, block.text) for block in blocks if block.call]
        message: Json = {"role": "assistant", "content": None if calls else ""}
        for kind, field in _FIELDS.items():
            if text := "".join(block.text for block in blocks if block.kind == kind):
                message[field] = text
        return message | self._calls_field(calls)

    def _calls_field(self, calls: list[Json]) -> Json:
        if not calls:
            return {}
        is_legacy = self._body.is_legacy
        return {"function_call": calls[0]["function"]} if is_legacy else {"tool_calls": calls}

    def _finish_reason(self, progress: Progress) -> str | None:
        if progress.finish != "calls":
            return progress.finish
        return "function_call" if self._body.is_legacy else "tool_calls"

    def _delta(self, changes: Sequence[Change], begun: list[Block]) -> Json:
        """`begun` lists the choice's calls so far. Only a call's first delta has its name."""
        delta: Json = {}
        calls = []
        added: dict[Block, str] = {}
        for change in changes:
            added[change.block] = added.get(change.block, "") + change.text
        for block, text in added.items():
            if not text:
                continue
            if block.kind != "call":
                delta[_FIELDS[block.kind]] = delta.get(_FIELDS[block.kind], "") + text
                continue
            call: Json = {"function": {"arguments": text}}
            if block not in begun:
                begun.append(block)
                call = self._call(block, text)
            calls.append({"index": len(begun) - 1, **call})
        return delta | self._calls_field(calls)

    def _call(self, block: Block, arguments: str) -> Json:
        kind = self._tools.identity(block.name).kind
        fields = {"arguments": arguments}
        if kind == "custom" and block.call:
            fields = {"input": custom_input(block.call.arguments)}
        return {"id": new_id("call_"), "type": kind, kind: {"name": block.name, **fields}}

    def _chunk(self, reply: int, delta: Json, **fields: object) -> Json:
        choice = {"index": reply, "delta": delta, "finish_reason": None, **fields}
        return {**self.header, "choices": [choice]}

    def _logprobs(self, progress: Sequence[Progress]) -> Json | None:
        if not self._body.logprobs:
            return None
        scores = (score for one in progress for score in one.output.tokens)
        return {"content": [logprob_json(self._tokenizer, score) for score in yielding(scores)]}
