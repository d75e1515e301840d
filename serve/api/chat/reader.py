"""Turns a Chat Completions request into a Conversation."""

from typing import Any, Literal

from callwright.serve.api.chat.request import ChatBody, ChatMessage, ChatToolCall
from callwright.serve.api.common.content import ContentReader
from callwright.serve.api.common.ignored_fields import ignored_field_diagnostics
from callwright.serve.api.common.tools import AllowedTools, DeclaredTools, FunctionTool
from callwright.serve.api.common.wire import Json, validated
from callwright.serve.chat.conversation import INPUT, Conversation, Message, NamedTool, PastCall
from callwright.serve.errors import RequestError
from callwright.toolcalls.events import Call
from callwright.toolcalls.history import arguments_as_object
from callwright.toolcalls.json_text import write_json

_ROLES: dict[str, Literal["system", "user", "assistant", "tool"]] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}
_PART_EXTRAS = {"cache_control", "annotations", "prompt_cache_breakpoint"}


class ChatReader:
    def __init__(self, body: ChatBody) -> None:
        self.tools, self._body, self._content = DeclaredTools(), body, ContentReader(separator="")

    def read(self) -> Conversation:
        body = self._body
        for index, tool in enumerate(body.tools):
            self._declare(tool, f"tools[{index}]")
        among_tools = set(self.tools.identities)
        for index, function in enumerate(body.functions):
            if validated(FunctionTool, function, f"functions[{index}]").name not in among_tools:
                self.tools.add({"type": "function", "function": function})
        messages = [self._message(one, f"messages[{i}]") for i, one in enumerate(body.messages)]
        return Conversation(
            self._content.with_media(messages),
            **self._tool_fields(),
            **body.conversation_fields(messages[-1]),
            **body.thinking_fields(),
            parallel_calls=body.parallel_tool_calls and not body.is_legacy,
            **body.answer_fields(),
            diagnostics=[
                *ignored_field_diagnostics(body),
                *self.tools.diagnostics,
                *self._content.diagnostics,
            ],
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
        role = _ROLES[message.role]
        is_parts = isinstance(content, list) and content and all(map(_is_part, content))
        if role == "tool" and not is_parts and not isinstance(content, str | None):
            content = write_json(content)
        calls = message.tool_calls
        if message.function_call and not calls:
            calls = [ChatToolCall(function=message.function_call)]
        return Message(
            role,
            self._content.text(content, f"{path}.content"),
            reasoning=message.reasoning_content or message.reasoning or "",
            calls=[_past_call(call, f"{path}.tool_calls") for call in calls],
            call_id=message.tool_call_id,
            name=message.name,
        )

    def _tool_fields(self) -> Json:
        body, choice = self._body, self._body.tool_choice
        if body.function_call is not None and "tool_choice" not in body.model_fields_set:
            choice = _from_function_call(body.function_call)
        match choice:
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


def _from_function_call(choice: Any) -> Any:
    match choice:
        case "auto" | "none" | "required":
            return choice
        case {"name": str()}:
            return {"function": choice}
    message = 'function_call must be "auto", "none", or {"name": ...}'
    raise RequestError(message, param="function_call")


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
        case {"type": "input_video"}:
            return "video_url" in item or "input_video" in item
        case {"type": "video_url" | "audio_url" as kind}:
            return kind in item
        case {"type": "image" | "audio", "data": str(), "mimeType": str()}:
            return True
        case {"type": "image" | "video" | "document", "source": {"type": "base64"}}:
            return True
        case {"type": "file" | "input_audio" as kind}:
            return isinstance(item.get(kind), dict)
    return False
