"""The body of a Chat Completions request, and the conversation that it describes."""

from typing import Annotated, Any, Literal

from pydantic import Field

from callwright.sampling.logprobs import MAX_TOP_LOGPROBS
from callwright.serve.api.common.content import ContentReader
from callwright.serve.api.common.extensions import TurnFields
from callwright.serve.api.common.generation_fields import GenerationFields
from callwright.serve.api.common.tools import (
    AllowedTools,
    DeclaredTools,
    Function,
    Origin,
    ToolFields,
)
from callwright.serve.api.common.wire import Fields, Json, Many, limited, validated
from callwright.serve.chat.conversation import (
    INPUT,
    Conversation,
    Effort,
    Message,
    NamedTool,
    PastCall,
)
from callwright.serve.errors import RequestError
from callwright.toolcalls.events import Call
from callwright.toolcalls.history import arguments_as_object
from callwright.toolcalls.json_text import write_json

_PART_EXTRAS = {"cache_control", "annotations", "prompt_cache_breakpoint"}


class CallFields(Fields):
    name: str
    arguments: Any = None
    input: str | None = None


class ToolCall(Fields):
    id: str | None = None
    function: CallFields | None = None
    custom: CallFields | None = None

    def to_call(self, path: str) -> PastCall:
        if self.custom:
            return PastCall(self.id, Call(self.custom.name, {INPUT: self.custom.input or ""}))
        if self.function is None:
            raise RequestError(f"{path} has a call with no function", param=path)
        arguments = arguments_as_object(self.function.arguments)
        return PastCall(self.id, Call(self.function.name, arguments))


class ChatMessage(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Any = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    refusal: str | None = None
    tool_calls: Many[ToolCall] | None = None
    tool_call_id: str | None = None
    name: str | None = None

    def to_message(self, reader: ContentReader, path: str) -> Message:
        content = self.refusal if self.content is None else self.content
        is_result = self.role == "tool"
        is_parts = isinstance(content, list) and content and all(map(_is_part, content))
        if is_result and not is_parts and not isinstance(content, str | None):
            content = write_json(content)
        return Message(
            "system" if self.role == "developer" else self.role,
            reader.text(content, f"{path}.content", is_result=is_result),
            reasoning=self.reasoning_content or self.reasoning or "",
            calls=[call.to_call(f"{path}.tool_calls") for call in self.tool_calls or []],
            call_id=self.tool_call_id,
            name=self.name,
        )


class ChatBody(GenerationFields, TurnFields):
    messages: Annotated[Many[ChatMessage], limited("messages")] = Field(min_length=1)
    tools: ToolFields = Field([])
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    functions: list[Any] = Field([])
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    reasoning_effort: Effort | None = None
    continue_final_message: bool | None = None

    def read(self) -> tuple[Conversation, DeclaredTools]:
        tools, reader = self._declared_tools(), ContentReader("")
        messages = [one.to_message(reader, f"messages[{i}]") for i, one in enumerate(self.messages)]
        can_continue = messages[-1].role == "assistant" and not messages[-1].calls
        if self.continue_final_message and not can_continue:
            message = (
                "continue_final_message needs a last message from the assistant, with no calls"
            )
            raise RequestError(message, param="continue_final_message")
        conversation = Conversation(
            reader.with_pictures(messages),
            **self._choose(tools),
            **self.conversation_fields(),
            parallel_calls=self.parallel_tool_calls,
            answer=self.answer,
            effort=self.reasoning_effort,
            continue_last=can_continue and self.continue_final_message is not False,
            diagnostics=tools.diagnostics + reader.diagnostics,
        )
        return conversation, tools

    def _declared_tools(self) -> DeclaredTools:
        if self.functions:
            raise RequestError(
                "functions is not supported; declare them as tools", param="functions"
            )
        tools = DeclaredTools()
        for index, tool in enumerate(self.tools):
            kind = tool.get("type") or "function"
            if kind == "function":
                # Kept as sent: templates print the keys in the client's order, unknown ones too.
                function = validated(Function, tool.get("function"), f"tools[{index}].function")
                tools.add(tool, Origin(function.name))
            elif kind == "custom":
                tools.add_custom(tool.get("custom"), f"tools[{index}].custom")
            else:
                tools.leave_out(kind)
        return tools

    def _choose(self, tools: DeclaredTools) -> Json:
        match choice := self.tool_choice:
            case "auto" | "none" | "required":
                return tools.conversation_fields(choice)
            case {"type": "allowed_tools"}:
                fields = choice.get("allowed_tools") or choice
                allowed = validated(AllowedTools, fields, "tool_choice.allowed_tools")
                return tools.conversation_fields(allowed.mode, list(map(_chosen, allowed.tools)))
        return tools.conversation_fields(NamedTool(_chosen(choice)))


def _chosen(choice: Any) -> str:
    match choice:
        case {"function": {"name": str(name)}} | {"custom": {"name": str(name)}}:
            return name
        case {"type": str(hosted)} if hosted not in ("function", "custom"):
            return hosted
    message = (
        'tool_choice must be "auto", "none", "required", allowed_tools, or '
        '{"type": "function", "function": {"name": ...}}'
    )
    raise RequestError(message, param="tool_choice")


def _is_part(item: Any) -> bool:
    """Whether an item of a tool's result is a content part, and not data that has a `type`."""
    match item:
        case {"type": "text" | "input_text", "text": str(), **rest}:
            return all(key in _PART_EXTRAS or rest[key] is None for key in rest)
        case {"type": "image_url" | "input_image", "image_url": _} | {
            "type": "video_url",
            "video_url": _,
        }:
            return True
        case {"type": "file", "file": dict()} | {"type": "input_audio", "input_audio": dict()}:
            return True
    return False
