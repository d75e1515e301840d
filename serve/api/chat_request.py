"""The body of a Chat Completions request, and the conversation that it describes."""

from typing import Any, Literal

from pydantic import BaseModel, Field, field_validator

from callwright.sampling.logprobs import MAX_TOP_LOGPROBS
from callwright.serve.api.extensions import TurnFields
from callwright.serve.api.generation_fields import GenerationFields
from callwright.serve.conversation import Conversation, Effort, Message, NamedTool, PastCall
from callwright.serve.errors import RequestError
from callwright.toolcalls.events import Call
from callwright.toolcalls.history import arguments_as_object
from callwright.toolcalls.json_text import write_json


class FunctionCall(BaseModel):
    name: str
    arguments: Any = None


class ToolCall(BaseModel):
    id: str | None = None
    function: FunctionCall


class ChatMessage(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Any = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    name: str | None = None

    def to_message(self, path: str) -> Message:
        calls = [
            PastCall(
                call.id, Call(call.function.name, arguments_as_object(call.function.arguments))
            )
            for call in self.tool_calls or []
        ]
        return Message(
            "system" if self.role == "developer" else self.role,
            self._text(f"{path}.content"),
            reasoning=self.reasoning_content or self.reasoning or "",
            calls=calls,
            call_id=self.tool_call_id,
            name=self.name,
        )

    def _text(self, path: str) -> str:
        if self.content is None or isinstance(self.content, str):
            return self.content or ""
        parts = self.content if isinstance(self.content, list) else []
        if self.role == "tool" and not (parts and all(map(_is_part, parts))):
            return write_json(self.content)
        if not isinstance(self.content, list):
            raise RequestError(f"{path} must be a string or a list of parts", param=path)
        return "".join(_part_text(part, f"{path}[{i}]") for i, part in enumerate(parts))


class FunctionDefinition(BaseModel):
    name: str = Field(min_length=1, max_length=128, pattern=r"^[^<>\"\r\n]+$")
    description: str | None = None
    parameters: dict[str, Any] | None = None


class ToolDefinition(BaseModel):
    type: Literal["function"] = "function"
    function: FunctionDefinition


class ChatBody(GenerationFields, TurnFields):
    messages: list[ChatMessage] = Field(min_length=1)
    tools: list[dict[str, Any]] = Field([])
    """As sent: templates print the keys in the client's order, unknown ones too."""
    checked_tools: list[ToolDefinition] = Field([], validation_alias="tools")
    tool_choice: Literal["auto", "none", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    reasoning_effort: Effort | None = None
    continue_final_message: bool | None = None

    @field_validator("tool_choice", mode="plain")
    @classmethod
    def _as_choice(cls, value: Any) -> Any:
        match value:
            case "auto" | "none" | "required":
                return value
            case {"function": {"name": str(name)}}:
                return NamedTool(name)
        raise ValueError(
            'must be "auto", "none", "required" or {"type": "function", "function": {"name": ...}}'
        )

    def to_conversation(self) -> Conversation:
        names = [tool.function.name for tool in self.checked_tools]
        if len(set(names)) < len(names):
            repeated = next(name for name in names if names.count(name) > 1)
            raise RequestError(f"tools declares {repeated!r} twice", param="tools")
        messages = [one.to_message(f"messages[{i}]") for i, one in enumerate(self.messages)]
        can_continue = messages[-1].role == "assistant" and not messages[-1].calls
        if self.continue_final_message and not can_continue:
            message = (
                "continue_final_message needs a last message from the assistant, with no calls"
            )
            raise RequestError(message, param="continue_final_message")
        return Conversation(
            messages,
            tools=[{**tool, "function": _without_nulls(tool["function"])} for tool in self.tools],
            tool_choice=self.tool_choice,
            parallel_calls=self.parallel_tool_calls,
            auto_constraint=self.auto_constraint,
            answer=self.answer,
            thinking_budget=self.thinking_budget,
            effort=self.reasoning_effort,
            template_arguments=self.chat_template_kwargs,
            continue_last=can_continue and self.continue_final_message is not False,
        )


def _without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}


def _is_part(item: Any) -> bool:
    """Whether an item of a tool's result is a content part, and not data that has a `type`."""
    match item:
        case {"type": "text" | "input_text", "text": str(), **rest}:
            return rest.keys() <= {"cache_control", "annotations"}
        case {"type": "image_url" | "input_image", "image_url": _}:
            return True
    return False


def _part_text(part: Any, path: str) -> str:
    match part:
        case {"type": "text" | "input_text" | "output_text", "text": str(text)}:
            return text
        case {"type": "refusal", "refusal": str(text)}:
            return text
    raise RequestError(f"{path} is not a text part, and this model reads only text", param=path)
