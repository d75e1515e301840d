"""Puts a conversation's history in order before it is rendered."""

import dataclasses
import itertools
from collections.abc import Sequence

from callwright.serve.chat.conversation import Message, PastCall
from callwright.toolcalls.dialects import Dialect
from callwright.toolcalls.events import Code, Diagnostic
from callwright.toolcalls.history import recover_calls
from callwright.toolcalls.toolbox import Toolbox


def order_results(messages: Sequence[Message]) -> list[Message]:
    """Templates show no call ids, so the model can match results to calls only by position."""
    ordered: list[Message] = []
    for is_own, group in itertools.groupby(messages, lambda message: message.role == "assistant"):
        run = list(group)
        if not is_own and ordered:
            places = {past.id: place for place, past in enumerate(ordered[-1].calls) if past.id}
            if all(one.call_id in places for one in run if one.role == "tool"):
                run.sort(key=lambda one: places.get(one.call_id or "", len(ordered[-1].calls)))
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
