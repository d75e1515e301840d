"""What a template can do by itself, found by rendering small conversations with it."""

from dataclasses import dataclass
from typing import Any, get_args

from callwright.serve.chat.conversation import Conversation, Effort
from callwright.serve.errors import RequestError, StartupError
from callwright.serve.prompts.template import ChatTemplate
from callwright.toolcalls.dialects import Dialect, detect_dialect
from callwright.toolcalls.parser.tags import THINK_CLOSE

_EFFORTS = get_args(Effort)
_TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "probe_tool",
            "description": "probe-description",
            "parameters": {"type": "object", "properties": {"key": {"type": "string"}}},
        },
    }
]
_SYSTEM = {"role": "system", "content": "probe-system"}
_USER = {"role": "user", "content": "probe-user"}
_ANSWER = {"role": "assistant", "content": "probe-answer"}
_RESULT = {"role": "tool", "content": "probe-result", "tool_call_id": "probe0001"}
_CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [
        {
            "id": "probe0001",
            "type": "function",
            "function": {"name": "probe_tool", "arguments": {"key": "probe-argument"}},
        }
    ],
}


@dataclass(frozen=True)
class Abilities:
    dialect: Dialect | None
    lists_tools: bool
    instructs_alone: bool
    """Whether it says how to call, when there is no system message."""
    instructs_with_system: bool
    renders_calls: bool
    renders_results: bool
    renders_late_system: bool
    needs_user: bool
    thinks_unasked: bool
    """Whether the model reasons unless the template closes the reasoning for it."""
    efforts: tuple[Effort, ...]
    """The values of `reasoning_effort` that it takes, from the least."""

    def thinking_arguments(self, conversation: Conversation) -> dict[str, Any]:
        """How hard to think, in the template's own words."""
        effort, budget = conversation.effort, conversation.thinking_budget
        if budget == 0 or (effort == "none" and budget is None):
            return {"enable_thinking": False}
        if not effort or not self.efforts:
            return {}
        enough = (one for one in self.efforts if _EFFORTS.index(one) >= _EFFORTS.index(effort))
        return {"reasoning_effort": next(enough, self.efforts[-1])}


def probe(template: ChatTemplate, named: Dialect | None = None) -> Abilities:
    """`named` is the dialect that the operator asked for."""

    def render(*messages: dict[str, Any], **arguments: Any) -> str:
        try:
            return template.render(messages, _TOOLS, arguments)
        except RequestError:
            return ""

    alone, with_system, round_trip = (
        render(_USER),
        render(_SYSTEM, _USER),
        render(_USER, _CALL, _RESULT),
    )
    shown = detect_dialect(alone + with_system + round_trip, [named] if named else [])
    if named and shown and shown is not named:
        raise StartupError(
            f"--tool-format {named.name} contradicts the chat template, which shows the model "
            f"{shown.name}. A model that is shown one dialect and forced into another drifts. "
            "Leave --tool-format out, or give a --chat-template that matches it"
        )
    dialect = named or shown
    return Abilities(
        dialect=dialect,
        lists_tools="probe-description" in alone + with_system,
        instructs_alone=dialect is not None and dialect.opener in alone,
        instructs_with_system=dialect is not None and dialect.opener in with_system,
        renders_calls="probe-argument" in round_trip,
        renders_results="probe-result" in render(_USER, _ANSWER, _RESULT),
        renders_late_system="probe-system" in render(_USER, _ANSWER, _SYSTEM, _USER),
        needs_user=not render(_SYSTEM),
        thinks_unasked=render(_USER, enable_thinking=False).rstrip().endswith(THINK_CLOSE),
        efforts=tuple(one for one in _EFFORTS if render(_USER, reasoning_effort=one)),
    )
