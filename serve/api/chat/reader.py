"""Turns a Chat Completions request into a Conversation."""

from typing import Any

from callwright.serve.api.chat.request import ChatBody, ChatMessage, ChatToolCall
from callwright.serve.api.common.content import ContentReader
from callwright.serve.api.common.tools import AllowedTools, DeclaredTools, FunctionTool
from callwright.serve.api.common.wire import Json, validated
from callwright.serve.chat.conversation import INPUT, Conversation, Message, NamedTool, PastCall
from callwright.serve.errors import RequestError
from callwright.toolcalls.events import Call
from callwright.toolcalls.history import arguments_as_object
from callwright.toolcalls.json_text import write_json

_PART_EXTRAS = {"cache_control", "annotations", "prompt_cache_breakpoint"}


class ChatReader:
    def __init__(self, body: ChatBody) -> None:
        self.tools, self._body, self._content = DeclaredTools(), body, ContentReader(separator="")

    def read(self) -> Conversation:
        body = self._body
        if body.functions:
            error = "functions is not supported; declare them as tools"
            raise RequestError(error, param="functions")
        for index, tool in enumerate(body.tools):
            self._declare(tool, f"tools[{index}]")
        messages = [self._message(one, f"messages[{i}]") for i, one in enumerate(body.messages)]
        can_continue = messages[-1].role == "assistant" and not messages[-1].calls
        if body.continue_final_message and not can_continue:
            error = "continue_final_message needs a last message from the assistant, with no calls"
            raise RequestError(error, param="continue_final_message")
        return Conversation(
            self._content.with_pictures(messages),
            **self._tool_fields(),
            **body.conversation_fields(),
            parallel_calls=body.parallel_tool_calls,
            answer=body.answer_format(body.response_format, "response_format"),
            effort=body.reasoning_effort,
            continue_last=can_continue and body.continue_final_message is not False,
            diagnostics=self.tools.diagnostics + self._content.diagnostics,
        )

    def _declare(self, tool: Json, path: str) -> None:
        kind = tool.get("type") or "function"
        if kind == "function":
            validated(FunctionTool, tool.get("function"), f"{path}.function")
            self.tools.add(tool)  # as sent, because templates print every key in the client's order
        elif kind == "custom":
            self.tools.add_custom(tool.get("custom"), f"{path}.custom")
        else:
            self.tools.leave_out(kind)

    def _message(self, message: ChatMessage, path: str) -> Message:
        content = message.refusal if message.content is None else message.content
        is_result = message.role == "tool"
        is_parts = isinstance(content, list) and content and all(map(_is_part, content))
        if is_result and not is_parts and not isinstance(content, str | None):
            content = write_json(content)
        return Message(
            "system" if message.role == "developer" else message.role,
            self._content.text(content, f"{path}.content", is_result=is_result),
            reasoning=message.reasoning_content or message.reasoning or "",
            calls=[_past_call(call, f"{path}.tool_calls") for call in message.tool_calls],
            call_id=message.tool_call_id,
            name=message.name,
        )

    def _tool_fields(self) -> Json:
        match choice := self._body.tool_choice:
            case "auto" | "none" | "required":
                return self.tools.conversation_fields(choice)
            case {"type": "allowed_tools"}:
                fields = choice.get("allowed_tools") or choice
                allowed = validated(AllowedTools, fields, "tool_choice.allowed_tools")
                return self.tools.conversation_fields(allowed.mode, [*map(_name, allowed.tools)])
        return self.tools.conversation_fields(NamedTool(_name(choice)))


def _past_call(call: ChatToolCall, path: str) -> PastCall:
    if call.custom:
        return PastCall(call.id, Call(call.custom.name, {INPUT: call.custom.input or ""}))
    if call.function is None:
        raise RequestError(f"{path} has a call with no function", param=path)
    return PastCall(call.id, Call(call.function.name, arguments_as_object(call.function.arguments)))


def _name(choice: Any) -> str:
    match choice:
        case {"function": {"name": str(name)}} | {"custom": {"name": str(name)}}:
            return name
        case {"type": str(hosted)} if hosted not in ("function", "custom"):
            return hosted
    named = '{"type": "function", "function": {"name": ...}}'
    message = f'tool_choice must be "auto", "none", "required", allowed_tools, or {named}'
    raise RequestError(message, param="tool_choice")


def _is_part(item: Any) -> bool:
    """Tells a content part in a tool's result from plain data that happens to have a `type`."""
    match item:
        case {"type": "text" | "input_text", "text": str(), **rest}:
            return all(key in _PART_EXTRAS or rest[key] is None for key in rest)
        case {"type": "image_url" | "input_image"}:
            return "image_url" in item
        case {"type": "video_url"}:
            return "video_url" in item
        case {"type": "file" | "input_audio" as kind}:
            return isinstance(item.get(kind), dict)
    return False
