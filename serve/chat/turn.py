"""Runs a chat turn: submits its requests, and turns their outputs into content blocks.

Each reply has one parser. The engine feeds it, the constraint reads its state, and its events
come back here in each `Output`, where calls are validated. Each protocol encodes the blocks.
"""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import AsyncGenerator, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from callwright.sampling.params import SamplingParams
from callwright.serve.chat.blocks import Block, BlockBuilder, Change
from callwright.serve.chat.conversation import Conversation
from callwright.serve.chat.outcomes import call_outcomes
from callwright.serve.chat.usage import Usage
from callwright.serve.engine.async_engine import AsyncEngine
from callwright.serve.engine.request import Output
from callwright.serve.offload import offload, yielding
from callwright.serve.prompts.builder import PromptBuilder
from callwright.serve.telemetry.request_stats import RequestStats
from callwright.toolcalls.events import Call, Code, Content, Diagnostic, Event, Reasoning
from callwright.toolcalls.parser.raw_call import RawCall
from callwright.toolcalls.parser.streaming import Parser

Finish = Literal["stop", "length", "calls"]


@dataclass(frozen=True, kw_only=True)
class ReplyOptions:
    samplings: Sequence[SamplingParams]
    """One for each reply."""
    request_fields: Mapping[str, Any]
    """The other fields of each reply's `Request`."""
    previewed: Collection[str] = ()
    """The tools whose arguments are streamed while they are being written."""


@dataclass(frozen=True)
class Progress:
    """What one engine output added to one of the turn's replies."""

    reply: int
    changes: Sequence[Change]
    output: Output
    finish: Finish | None


class ChatTurn:
    def __init__(
        self,
        stats: RequestStats,
        engine: AsyncEngine,
        prompts: PromptBuilder,
        conversation: Conversation,
        options: ReplyOptions,
    ) -> None:
        """Raises RequestError for a turn that cannot run. Too slow for an event loop."""
        prompt = prompts.build(conversation, max_context=engine.engine.limits.max_context)
        self._stats, self._engine, self._is_forced = stats, engine, conversation.must_call
        self._replies = [
            _Reply(prompt.new_parser(previewed=options.previewed), conversation.parallel_calls)
            for _ in options.samplings
        ]
        self._requests = [
            prompt.request(parser=reply.parser, sampling=sampling, **options.request_fields)
            for reply, sampling in yielding(zip(self._replies, options.samplings, strict=True))
        ]
        engine.engine.check(self._requests[0])
        self.prompt_tokens = prompt.tokens
        self.usage = Usage(len(prompt.tokens), len(self._requests))
        self.diagnostics: list[Diagnostic] = []
        """Those of the request and of every reply, so far."""
        self.report([*conversation.diagnostics, *prompt.diagnostics])

    async def run(self) -> AsyncGenerator[Progress]:
        """Closing this cancels the replies."""
        observer = self._stats.observer(self._requests, len(self._requests))
        outputs = self._engine.generate(self._requests, observer)
        async with contextlib.aclosing(outputs):
            async for index, output in outputs:
                reply = self._replies[index]
                if any(isinstance(event, RawCall) for event in output.events):
                    # Validating a call against its schema can be too slow for an event loop.
                    events = await offload(functools.partial(list[Event], reply.read(output)))
                else:
                    events = list(reply.read(output))
                self._stats.add_calls(call_outcomes(events, is_forced=self._is_forced))
                self.usage.add(index, output)
                self.usage.reasoning_tokens = sum(one.reasoning_tokens for one in self._replies)
                self.report([event for event in events if isinstance(event, Diagnostic)])
                parts = [event for event in events if not isinstance(event, Diagnostic)]
                changes = [change for part in parts for change in reply.blocks.add(part)]
                changes += reply.blocks.end() if output.finish_reason else []
                yield Progress(index, changes, output, reply.finish(output))

    def blocks(self, reply: int) -> Sequence[Block]:
        return self._replies[reply].blocks.all

    def report(self, diagnostics: Sequence[Diagnostic]) -> None:
        self._stats.add_diagnostics(diagnostics)
        self.diagnostics += diagnostics


class _Reply:
    def __init__(self, parser: Parser, parallel_calls: bool) -> None:
        self.parser, self.blocks, self._parallel_calls = parser, BlockBuilder(), parallel_calls
        self.reasoning_tokens = 0
        self._has_called = False
        self._token_count = self._last_drawn = 0

    def read(self, output: Output) -> Iterator[Event]:
        for token in output.tokens:
            self._token_count += 1
            self._last_drawn = self._last_drawn if token.is_forced else self._token_count
        for event in _joined(self.parser.validate(output.events)):
            if isinstance(event, Reasoning):
                self.reasoning_tokens = self._last_drawn
            is_surplus = self._has_called and not self._parallel_calls
            yield self._as_surplus(event) if is_surplus else event
            self._has_called |= isinstance(event, Call)

    def finish(self, output: Output) -> Finish | None:
        if output.finish_reason == "stop":
            return "calls" if self._has_called else "stop"
        return "length" if output.finish_reason else None

    def _as_surplus(self, event: Event) -> Event:
        """Without a grammar, the turn can be stopped only after a second call has begun."""
        message = "parallel calls are off, so the turn ends with its first call"
        if isinstance(event, Call):
            return Diagnostic(Code.SURPLUS_CALL, message, self.parser.dialect.write([event]))
        if isinstance(event, Diagnostic) and event.code == Code.MALFORMED_CALL:
            return dataclasses.replace(event, code=Code.SURPLUS_CALL, message=message)
        is_begun_call = isinstance(event, Content) and event.text.lstrip().startswith("<")
        return Content("") if is_begun_call else event


def _joined(events: Iterable[Event]) -> Iterator[Event]:
    """The engine scans a token at a time. Joining the text saves a stream event for each."""
    for kind, run in itertools.groupby(events, type):
        if kind is Content or kind is Reasoning:
            yield kind("".join(one.text for one in run if isinstance(one, Content | Reasoning)))
        else:
            yield from run
