"""Puts a conversation's history in order before it is rendered."""

import dataclasses
import itertools
from collections.abc import Sequence

from callwright.serve.conversation import Message, PastCall
from callwright.toolcalls.dialects import Dialect
from callwright.toolcalls.events import Code, Diagnostic
from callwright.toolcalls.history import recover_calls
from callwright.toolcalls.toolbox import Toolbox


def order_results(messages: Sequence[Message]) -> list[Message]:
    """Templates show no call ids, so the model can match results to calls only by position."""
    ordered: list[Message] = []
    for is_result, group in itertools.groupby(messages, lambda message: message.role == "tool"):
        run = list(group)
        if is_result and ordered:
            places = {past.id: place for place, past in enumerate(ordered[-1].calls) if past.id}
            if all(result.call_id in places for result in run):
                run.sort(key=lambda result: places[result.call_id or ""])
        ordered += run
    return ordered


def heal(
    messages: Sequence[Message], tools: Toolbox, dialect: Dialect
) -> tuple[list[Message], list[Diagnostic]]:
    """Turn malformed calls in the assistant's earlier text into real ones."""
    healed, diagnostics = list(messages), []
    for index, message in enumerate(messages):
        if message.role != "assistant":
            continue
        # With real calls beside it, the reasoning was a rehearsal.
        reasoning = "" if message.calls else message.reasoning
        if parsed := recover_calls(message.content, reasoning, tools, dialect):
            known = [past.call for past in message.calls]
            recovered = [PastCall(None, call) for call in parsed.calls if call not in known]
            healed[index] = dataclasses.replace(
                message,
                content=parsed.content,
                reasoning=parsed.reasoning or ("" if reasoning else message.reasoning),
                calls=[*recovered, *message.calls],
            )
            note = f"messages[{index}] held a malformed call, and the model was shown it corrected"
            diagnostics.append(Diagnostic(Code.HISTORY_REPAIRED, note, parsed.diagnostics[0].text))
    return healed, diagnostics
