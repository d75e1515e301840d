"""The fields of a Messages request, and of the content blocks within it."""

from typing import Annotated, Any, Literal

from pydantic import Field

from callwright.serve.api.common.fields import (
    ConversationFields,
    JsonFormat,
    SamplingFields,
    StopStrings,
)
from callwright.serve.api.common.wire import Fields, Json, ListOf, limited, or_text
from callwright.serve.chat.conversation import Effort

_OR_TEXT = or_text(lambda text: {"type": "text", "text": text})


class MessageParam(Fields):
    role: Literal["user", "assistant", "system"]
    content: Annotated[ListOf[Json], _OR_TEXT]


class ToolParam(Fields):
    name: str
    description: str | None = None
    input_schema: Json | None = None
    strict: bool = False
    defer_loading: bool = False
    eager_input_streaming: bool = False


class ToolChoiceParam(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class ThinkingConfig(Fields):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: int | None = Field(None, ge=0)
    display: str | None = None


class OutputConfig(Fields):
    effort: Effort | None = None
    format: JsonFormat | None = None


class ToolUseBlock(Fields):
    id: str | None = None
    name: str
    input: Any = None


class ToolResultBlock(Fields):
    tool_use_id: str | None = None
    content: Annotated[list[Any], _OR_TEXT] = Field([])
    is_error: bool = False


class ThinkingBlock(Fields):
    thinking: str = ""
    signature: str = ""


class MessagesBody(SamplingFields, ConversationFields):
    messages: Annotated[ListOf[MessageParam], limited("messages")] = Field(min_length=1)
    system: Any = None
    tool_choice: ToolChoiceParam = ToolChoiceParam()
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: JsonFormat | None = None
    max_tokens: int | None = Field(None, ge=0)
    stop_sequences: StopStrings = Field([])
