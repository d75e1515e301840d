"""Finds out what a chat template supports, by rendering small test conversations with it."""

from dataclasses import dataclass
from typing import Any, get_args

from callwright.serve.chat.conversation import Conversation, Effort
from callwright.serve.errors import RequestError
from callwright.serve.prompts.template import ChatTemplate
from callwright.serve.startup_errors import StartupError
from callwright.toolcalls.dialects import Dialect, detect_dialect
from callwright.toolcalls.parser.tags import THINK_CLOSE

_EFFORTS = get_args(Effort)
_SCHEMA = {"type": "object", "properties": {"key": {"type": "string"}}}
_TOOL = {"name": "probe_tool", "description": "probe-description", "parameters": _SCHEMA}
_SYSTEM = {"role": "system", "content": "probe-system"}
_USER = {"role": "user", "content": "probe-user"}
_ANSWER = {"role": "assistant", "content": "probe-answer"}
_RESULT = {"role": "tool", "content": "probe-result", "tool_call_id": "probe0001"}
_FUNCTION = {"name": "probe_tool", "arguments": {"key": "probe-argument"}}
_TOOL_CALL = {"id": "probe0001", "type": "function", "function": _FUNCTION}
_CALL = {"role": "assistant", "content": "", "tool_calls": [_TOOL_CALL]}
_TEXT = {"type": "text", "text": "probe-text"}


@dataclass(frozen=True)
class TemplateCapabilities:
    dialect: Dialect | None
    lists_tools: bool
    explains_calls_without_system: bool  # it tells the model how to write a call
    explains_calls_with_system: bool  # the same, when the conversation has a system message
    renders_calls: bool
    renders_results: bool
    renders_late_system: bool  # it accepts a system message that is not the first message
    needs_user: bool  # it refuses a conversation that has no user message
    thinks_by_default: bool  # the model reasons unless the template closes <think> for it
    efforts: tuple[Effort, ...]  # the values of `reasoning_effort` that it accepts, lowest first
    image_roles: frozenset[str]  # the roles in whose messages it shows images
    assembled_tokens: frozenset[str]  # control tokens that it joins from pieces, as "<|" + role

    def thinking_arguments(self, conversation: Conversation) -> dict[str, Any]:
        """The template variables that give the thinking budget and effort that were asked for."""
        effort, budget = conversation.effort, conversation.thinking_budget
        if budget == 0 or (effort == "none" and budget is None):
            return {"enable_thinking": False}
        # Some templates think only when they are told to.
        switch = {"enable_thinking": True} if effort or budget else {}
        if not effort or not self.efforts:
            return switch
        enough = (one for one in self.efforts if _EFFORTS.index(one) >= _EFFORTS.index(effort))
        return switch | {"reasoning_effort": next(enough, self.efforts[-1])}


def probe_template(
    template: ChatTemplate, requested: Dialect | None = None
) -> TemplateCapabilities:
    """`requested` is the dialect that --tool-format names."""

    control, assembled = template.control, set[str]()

    def render(*messages: dict[str, Any], **arguments: Any) -> str:
        tools = [{"type": "function", "function": _TOOL}]
        try:
            text = template.render(messages, tools, arguments)
        except RequestError:
            return ""
        assembled.update(token for token in control.all if token in text)
        return control.unmark(text)

    def shows_images(*messages: dict[str, Any]) -> bool:
        """Whether an image in the last message adds control tokens to the prompt."""
        without, with_image = (
            control.count(control.mark(render(*messages[:-1], messages[-1] | {"content": parts})))
            for parts in ([_TEXT], [_TEXT, {"type": "image"}])
        )
        return with_image > without

    alone, with_system = render(_USER), render(_SYSTEM, _USER)
    round_trip = render(_USER, _CALL, _RESULT)
    shown = detect_dialect(alone + with_system + round_trip, [requested] if requested else [])
    if requested and shown and shown is not requested:
        raise StartupError(
            f"--tool-format {requested.name} contradicts the chat template, which shows the model "
            f"{shown.name}. A model that is shown one dialect and forced into another drifts. "
            "Leave --tool-format out, or give a --chat-template that matches it"
        )
    dialect = requested or shown
    renders_results = "probe-result" in render(_USER, _ANSWER, _RESULT)
    image_probes = {
        "user": [_USER],
        "tool": [_USER, _CALL, _RESULT] if renders_results else [_USER],
    }
    return TemplateCapabilities(
        dialect=dialect,
        lists_tools="probe-description" in alone + with_system,
        explains_calls_without_system=dialect is not None and dialect.opener in alone,
        explains_calls_with_system=dialect is not None and dialect.opener in with_system,
        renders_calls="probe-argument" in round_trip,
        renders_results=renders_results,
        renders_late_system="probe-system" in render(_USER, _ANSWER, _SYSTEM, _USER),
        needs_user=not render(_SYSTEM),
        thinks_by_default=render(_USER, enable_thinking=False).rstrip().endswith(THINK_CLOSE),
        efforts=tuple(
            one for one in _EFFORTS if render(_USER, reasoning_effort=one, enable_thinking=True)
        ),
        image_roles=frozenset(role for role, chat in image_probes.items() if shows_images(*chat)),
        assembled_tokens=frozenset(assembled),  # last, so that every probe has added to it
    )
