"""The body of a Messages request, and the blocks within it."""

from typing import Annotated, Any, Literal

from pydantic import Field

from callwright.serve.api.common.extensions import (
    JsonFormat,
    SamplingFields,
    StopStrings,
    TurnFields,
)
from callwright.serve.api.common.tools import ToolFields
from callwright.serve.api.common.wire import Fields, Json, Many, limited, or_text
from callwright.serve.chat.conversation import Effort

_OR_TEXT = or_text(lambda text: {"type": "text", "text": text})


class Turn(Fields):
    role: Literal["user", "assistant", "system"]
    content: Annotated[Many[Json], _OR_TEXT]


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
    content: Annotated[list[Any], _OR_TEXT] = Field([])
    is_error: bool = False


class Thought(Fields):
    thinking: str = ""
    signature: str = ""


class MessagesBody(SamplingFields, TurnFields):
    messages: Annotated[Many[Turn], limited("messages")] = Field(min_length=1)
    system: Any = None
    tools: ToolFields = Field([])
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: JsonFormat | None = None
    max_tokens: int | None = Field(None, ge=0)
    stop_sequences: StopStrings = Field([])
