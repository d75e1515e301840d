"""The body of a Messages request, and the blocks within it."""

from typing import Any, Literal

from pydantic import Field

from callwright.serve.api.extensions import JsonFormat, SamplingFields, TurnFields
from callwright.serve.api.wire import Fields, Json
from callwright.serve.conversation import Effort


class Turn(Fields):
    role: Literal["user", "assistant", "system"]
    content: str | list[dict[str, Any]]

    @property
    def blocks(self) -> list[Json]:
        content = self.content
        return [{"type": "text", "text": content}] if isinstance(content, str) else content


class Tool(Fields):
    name: str
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool = False
    defer_loading: bool = False
    eager_input_streaming: bool = False


class ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(Fields):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: int | None = Field(None, ge=0)
    display: str | None = None


class OutputConfig(Fields):
    effort: Effort | None = None
    format: JsonFormat | None = None


class ToolUse(Fields):
    id: str | None = None
    name: str
    input: Any = None


class ToolResult(Fields):
    tool_use_id: str | None = None
    content: str | list[Any] = ""
    is_error: bool = False


class Thought(Fields):
    thinking: str = ""
    signature: str = ""


class MessagesBody(SamplingFields, TurnFields):
    messages: list[Turn] = Field(min_length=1)
    system: Any = None
    tools: list[dict[str, Any]] = Field([])
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: JsonFormat | None = None
    max_tokens: int | None = Field(None, ge=0)
    stop_sequences: list[str] = Field([])
