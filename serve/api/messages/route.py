"""POST /v1/messages: runs a chat turn, and writes its events in Anthropic's format."""

import contextlib
from collections.abc import AsyncGenerator, Iterator, Sequence

from callwright.serve.api.common.content import encode_reasoning
from callwright.serve.api.common.errors import ErrorInfo
from callwright.serve.api.common.handler import GenerationHandler
from callwright.serve.api.common.rollout import prompt_fields, token_fields_of
from callwright.serve.api.common.wire import Json, new_id, validated
from callwright.serve.api.messages.reader import MessagesReader
from callwright.serve.api.messages.request import MessagesBody
from callwright.serve.api.service import Service
from callwright.serve.chat.blocks import Block, Change
from callwright.serve.chat.turn import ChatTurn, Progress
from callwright.serve.engine.request import Output
from callwright.serve.telemetry.request_stats import RequestStats
from callwright.toolcalls.events import as_json

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "calls": "tool_use", None: None}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def count_tokens(service: Service, fields: Json) -> Json:
    conversation = MessagesReader(validated(MessagesBody, fields)).read()
    return {"input_tokens": len(service.prompts.tokens(conversation))}


class MessagesHandler(GenerationHandler):
    def __init__(self, service: Service, stats: RequestStats, fields: Json) -> None:
        self._body = body = validated(MessagesBody, fields)
        reader = MessagesReader(body)
        conversation = reader.read()
        eager, by_default = reader.eager_tools, service.streams_arguments(body)
        names = reader.tools.function_names
        streamed = [one for one in names if body.stream_arguments or eager.get(one, by_default)]
        options = body.reply_options(service.engine, service.client, streamed, body.max_tokens)
        self._turn = ChatTurn(stats, service.async_engine, service.prompts, conversation, options)
        model, self.is_streamed = service.name_for(body), body.stream
        self.header = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": model}
        self._shows_thinking = body.thinking.display != "omitted"
        self._index = -1  # of the content block that is being streamed

    async def stream(self) -> AsyncGenerator[Json]:
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        yield {"type": "message_start", "message": {**self.header, **empty, "usage": self._usage()}}
        outputs = []
        async with contextlib.aclosing(self._turn.run()) as steps:
            async for progress in steps:
                outputs.append(progress.output)
                for change in progress.changes:
                    for event in self._block_events(change):
                        yield event | {"index": self._index}
        yield {"type": "message_delta", "delta": _stop(progress), **await self._ending(outputs)}
        yield {"type": "message_stop"}

    async def full_reply(self) -> Json:
        steps = [progress async for progress in self._turn.run()]
        content = [self._content(block, is_whole=True) for block in self._turn.blocks(0)]
        ending = await self._ending([one.output for one in steps])
        return {**self.header, "content": content, **_stop(steps[-1]), **ending}

    def keep_alive(self) -> Json:
        return {"type": "ping"}

    def error_event(self, error: ErrorInfo) -> Json:
        return error.for_anthropic()

    def _block_events(self, change: Change) -> Iterator[Json]:
        block = change.block
        if change.stage == "begin":
            self._index += 1
            empty = self._content(block, is_whole=False)
            yield {"type": "content_block_start", "content_block": empty}
        elif change.stage == "end":
            if block.kind == "reasoning":
                yield _delta("signature_delta", "signature", encode_reasoning(block.text))
            yield {"type": "content_block_stop"}
        elif block.kind != "reasoning" or self._shows_thinking:
            yield _delta(*_DELTAS[block.kind], change.text)

    def _content(self, block: Block, *, is_whole: bool) -> Json:
        text = block.text if is_whole else ""
        if block.kind == "text":
            return {"type": "text", "text": text}
        if block.kind == "reasoning":
            shown = text if self._shows_thinking else ""
            return {
                "type": "thinking",
                "thinking": shown,
                "signature": text and encode_reasoning(text),
            }
        arguments = block.call.arguments if is_whole and block.call else {}
        return {"type": "tool_use", "id": new_id("toolu_"), "name": block.name, "input": arguments}

    async def _ending(self, outputs: Sequence[Output]) -> Json:
        prompt = prompt_fields(self._body, self._turn.prompt_tokens)
        tokens = await token_fields_of(self._body, outputs)
        return {"usage": self._usage(), "diagnostics": self._diagnostics(), **prompt, **tokens}

    def _usage(self) -> Json:
        usage = self._turn.usage
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.output_tokens,
            "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
        }

    def _diagnostics(self) -> Json:
        """Anthropic defines `diagnostics` as an object, so our list goes inside it."""
        return {"cache_miss_reason": None, "entries": as_json(self._turn.diagnostics)}


def _delta(kind: str, field: str, text: str) -> Json:
    return {"type": "content_block_delta", "delta": {"type": kind, field: text}}


def _stop(last: Progress) -> Json:
    stop = last.output.stop_string if last.finish == "stop" else None
    reason = "stop_sequence" if stop else _STOP_REASONS[last.finish]
    return {"stop_reason": reason, "stop_sequence": stop}
