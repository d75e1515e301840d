"""A chat turn as one stream of events, which each protocol then puts in its own words."""

import asyncio
import contextlib
import dataclasses
from collections.abc import AsyncGenerator, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from callwright.sampling.params import SamplingParams
from callwright.serve.chat.blocks import Block, Blocks, Change
from callwright.serve.chat.conversation import Conversation
from callwright.serve.chat.outcomes import call_outcomes
from callwright.serve.chat.usage import Usage
from callwright.serve.engine.async_engine import AsyncEngine
from callwright.serve.engine.request import Output
from callwright.serve.prompts.builder import PromptBuilder
from callwright.serve.telemetry.record import Record
from callwright.toolcalls.dialects import Dialect
from callwright.toolcalls.events import Call, Code, Content, Diagnostic, Event, Reasoning
from callwright.toolcalls.parser.streaming import Parser, Stopped

Finish = Literal["stop", "length", "calls"]


@dataclass(frozen=True, kw_only=True)
class ReplyOptions:
    samplings: Sequence[SamplingParams]
    """One for each reply."""
    max_tokens: int | None = None
    stop: Sequence[str] = ()
    ignore_eos: bool = False
    cache_salt: str = ""
    top_logprobs: int | None = None
    """None if log-probabilities are not wanted at all."""
    previewed: Collection[str] = ()
    """The tools whose arguments are passed on as they are written."""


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
        record: Record,
        worker: AsyncEngine,
        prompts: PromptBuilder,
        conversation: Conversation,
        options: ReplyOptions,
    ) -> None:
        """Raises RequestError for a turn that cannot run. Too slow for an event loop."""
        prompt = prompts.build(conversation)
        self._record, self._worker, self._is_forced = record, worker, conversation.must_call
        self._requests = [
            prompt.request(
                sampling=sampling,
                max_tokens=options.max_tokens,
                # A forced reply has no content for a stop string to end, only a call to lose.
                stop=() if conversation.must_call else options.stop,
                ignore_eos=options.ignore_eos,
                cache_salt=options.cache_salt,
                logprobs=options.top_logprobs is not None,
                top_logprobs=options.top_logprobs or 0,
            )
            for sampling in options.samplings
        ]
        worker.engine.check(self._requests[0])
        self.usage = Usage(len(prompt.tokens), len(self._requests))
        self.diagnostics: list[Diagnostic] = []
        """Those of the request and of every reply, so far."""
        self._report([*conversation.diagnostics, *prompt.diagnostics])
        self._replies = [
            _Reply(prompt.new_parser(previewed=options.previewed), conversation.parallel_calls)
            for _ in self._requests
        ]

    async def run(self) -> AsyncGenerator[Progress]:
        """Closing this cancels the replies."""
        outputs = self._record.generate(self._worker, self._requests, len(self._requests))
        async with contextlib.aclosing(outputs):
            async for index, output in outputs:
                reply = self._replies[index]
                if reply.may_end_call(output):
                    events = await asyncio.to_thread(list[Event], reply.read(output))
                else:
                    events = list(reply.read(output))
                self._record.add_calls(call_outcomes(events, is_forced=self._is_forced))
                self.usage.add(index, output)
                self.usage.reasoning_tokens = sum(one.reasoning_tokens for one in self._replies)
                self._report([event for event in events if isinstance(event, Diagnostic)])
                parts = [event for event in events if not isinstance(event, Diagnostic)]
                changes = [change for part in parts for change in reply.blocks.add(part)]
                changes += reply.blocks.end() if output.finish_reason else []
                yield Progress(index, changes, output, reply.finish(output))

    def blocks(self, reply: int) -> Sequence[Block]:
        return self._replies[reply].blocks.all

    def _report(self, diagnostics: Sequence[Diagnostic]) -> None:
        self._record.add_diagnostics(diagnostics)
        self.diagnostics += diagnostics


class _Reply:
    def __init__(self, parser: Parser, parallel_calls: bool) -> None:
        self.blocks = Blocks()
        self.reasoning_tokens = 0
        self._parser, self._parallel_calls = parser, parallel_calls
        self._has_called = False
        self._token_count = self._last_drawn = 0

    def may_end_call(self, output: Output) -> bool:
        """A call is then checked against its schema, which can be too slow for an event loop."""
        return bool(self._parser.undecided or output.finish_reason)

    def read(self, output: Output) -> Iterator[Event]:
        for token in output.tokens:
            self._token_count += 1
            self._last_drawn = self._last_drawn if token.is_forced else self._token_count
        events = self._parser.feed(output.text)
        if output.finish_reason:
            events += self._parser.finish(_stopped(output, self._parser.dialect))
        for event in events:
            if isinstance(event, Reasoning):
                self.reasoning_tokens = self._last_drawn
            yield (
                self._as_surplus(event) if self._has_called and not self._parallel_calls else event
            )
            self._has_called |= isinstance(event, Call)

    def finish(self, output: Output) -> Finish | None:
        if output.finish_reason == "stop":
            return "calls" if self._has_called else "stop"
        return "length" if output.finish_reason else None

    def _as_surplus(self, event: Event) -> Event:
        """An unconstrained call is known to be over only once the model has gone past it."""
        message = "parallel calls are off, so the turn ends with its first call"
        if isinstance(event, Call):
            return Diagnostic(Code.SURPLUS_CALL, message, self._parser.dialect.write([event]))
        if isinstance(event, Diagnostic) and event.code == Code.MALFORMED_CALL:
            return dataclasses.replace(event, code=Code.SURPLUS_CALL, message=message)
        is_begun_call = isinstance(event, Content) and event.text.lstrip().startswith("<")
        return Content("") if is_begun_call else event


def _stopped(output: Output, dialect: Dialect) -> Stopped:
    """A stop string cuts a call off as the limit does, unless it is the call's own closer."""
    is_cut = output.stop_string is not None and not (
        dialect.closer and dialect.closer in output.stop_string
    )
    return "length" if is_cut or output.finish_reason == "length" else "eos"
