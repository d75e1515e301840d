"""A chat turn as one stream of events, which each protocol then puts in its own words."""

import contextlib
import logging
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass
from typing import Literal

from callwright.serve.engine.request import Output, Request
from callwright.serve.engine.worker import Worker
from callwright.serve.prompts.builder import Prompt
from callwright.toolcalls.dialects import Dialect
from callwright.toolcalls.events import Call, Code, Diagnostic, Event
from callwright.toolcalls.parser import Stopped

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Progress:
    """What one engine output added to one of the turn's replies."""

    reply: int
    events: Sequence[Event]
    output: Output
    finish: Literal["stop", "length", "calls"] | None


async def run_turn(
    worker: Worker,
    prompt: Prompt,
    requests: Sequence[Request],
    turn_id: str,
    *,
    parallel_calls: bool,
) -> AsyncGenerator[Progress]:
    """Generate a reply for each request. Closing this cancels them."""
    parsers = [prompt.new_parser() for _ in requests]
    has_called = [False] * len(requests)
    unreported = list(prompt.diagnostics)
    async with contextlib.aclosing(worker.generate(requests)) as outputs:
        async for reply, output in outputs:
            found = [*unreported, *parsers[reply].feed(output.text)]
            unreported.clear()
            if output.finish_reason:
                found += parsers[reply].finish(_stopped(output, prompt.dialect))
            events = []
            for event in found:
                if isinstance(event, Call) and has_called[reply] and not parallel_calls:
                    message = "parallel_tool_calls is false, so only the first call is returned"
                    event = Diagnostic(Code.SURPLUS_CALL, message, prompt.dialect.write([event]))
                if isinstance(event, Diagnostic):
                    logger.warning("%s: %s: %r", turn_id, event.code, event.message)
                has_called[reply] |= isinstance(event, Call)
                events.append(event)
            yield Progress(reply, events, output, _finish(output, has_called[reply]))


def _stopped(output: Output, dialect: Dialect) -> Stopped:
    """A stop string cuts a call off as the limit does, unless it is the call's own closer."""
    is_cut = output.stop_string is not None and not (
        dialect.closer and dialect.closer in output.stop_string
    )
    return "length" if is_cut or output.finish_reason == "length" else "eos"


def _finish(output: Output, has_called: bool) -> Literal["stop", "length", "calls"] | None:
    if output.finish_reason == "stop":
        return "calls" if has_called else "stop"
    return "length" if output.finish_reason else None
