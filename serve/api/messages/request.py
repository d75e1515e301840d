"""The fields of a Messages request, and of the content blocks within it."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, Field

from callwright.serve.api.common.fields import (
    MAX_TOKENS_NAMES,
    ConversationFields,
    SamplingFields,
    StopStrings,
)
from callwright.serve.api.common.structured_outputs import JsonFormat
from callwright.serve.api.common.wire import Fields, Json, ListOf, ReportedFields, limited, or_text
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
    eager_input_streaming: bool | None = None


class ToolChoiceParam(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class OutputConfig(ReportedFields):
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
    output_config: OutputConfig = OutputConfig()
    output_format: JsonFormat | None = None
    max_tokens: int | None = Field(
        None, ge=0, validation_alias=AliasChoices(*MAX_TOKENS_NAMES, "max_completion_tokens")
    )
    stop: StopStrings = Field([], validation_alias=AliasChoices("stop_sequences", "stop"))

    def json_format(self) -> tuple[str, JsonFormat | None]:
        if self.output_config.format:
            return "output_config.format", self.output_config.format
        return "output_format", self.output_format
