"""Tidies a conversation's history before it is rendered."""

import dataclasses
import itertools
from collections.abc import Sequence

from callwright.serve.chat.conversation import Message, PastCall
from callwright.serve.offload import yielding
from callwright.toolcalls.dialects import Dialect
from callwright.toolcalls.events import Code, Diagnostic
from callwright.toolcalls.history import recover_calls
from callwright.toolcalls.toolbox import Toolbox


def newest_user_message(messages: Sequence[Message]) -> int | None:
    """The last user message's index, or None if the model has since called a tool.

    Clients resend every other message with each turn, so refusing one would end the conversation.
    """
    for index, message in reversed(list(enumerate(messages))):
        if message.role == "user":
            return index
        if message.role == "tool" or message.calls:
            break
    return None


def order_results(messages: Sequence[Message]) -> list[Message]:
    """Sorts tool results into the order of their calls, since templates show no call ids."""
    ordered: list[Message] = []
    for is_assistant, group in itertools.groupby(
        messages, lambda message: message.role == "assistant"
    ):
        run = list(group)
        if not is_assistant and ordered:
            positions = {past.id: index for index, past in enumerate(ordered[-1].calls) if past.id}
            if all(one.call_id in positions for one in run if one.role == "tool"):
                run.sort(key=lambda one: positions.get(one.call_id or "", len(ordered[-1].calls)))
        ordered += run
    return ordered


def repair_calls(
    messages: Sequence[Message], tools: Toolbox, dialect: Dialect
) -> tuple[list[Message], list[Diagnostic]]:
    """Turns malformed calls in earlier replies into real ones, so the model won't copy them."""
    repaired, diagnostics = list(messages), []
    for index, message in yielding(enumerate(messages)):
        if message.role != "assistant":
            continue
        # If the message has real calls, any call in its reasoning was only a draft.
        reasoning = "" if message.calls else message.reasoning
        if parsed := recover_calls(message.content, reasoning, tools, dialect):
            known = [past.call for past in message.calls]
            recovered = [PastCall(None, call) for call in parsed.calls if call not in known]
            repaired[index] = dataclasses.replace(
                message,
                content=parsed.content,
                reasoning=parsed.reasoning or ("" if reasoning else message.reasoning),
                calls=[*recovered, *message.calls],
            )
            note = f"messages[{index}] held a malformed call, and the model was shown it corrected"
            diagnostics.append(Diagnostic(Code.HISTORY_REPAIRED, note, parsed.diagnostics[0].text))
    return repaired, diagnostics
