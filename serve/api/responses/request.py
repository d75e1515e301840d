"""The fields of a Responses request, and of the input items within it."""

from typing import Annotated, Any, Literal

from pydantic import Field

from callwright.serve.api.common.fields import (
    ConversationFields,
    JsonFormat,
    SamplingFields,
    ToolList,
)
from callwright.serve.api.common.wire import DictOf, Fields, Json, ListOf, limited, or_text
from callwright.serve.chat.conversation import Effort

_OR_TEXT = or_text(lambda text: {"role": "user", "content": text})


class MessageItem(Fields):
    role: Literal["system", "developer", "user", "assistant"]
    content: Any = None


class TextPart(Fields):
    text: str = ""


class ReasoningItem(Fields):
    content: ListOf[TextPart] = Field([])
    summary: ListOf[TextPart] = Field([])
    encrypted_content: str = ""


class CallItem(Fields):
    call_id: str | None = None
    name: str
    namespace: str | None = None
    arguments: Any = None
    input: str | None = None


class ResultItem(Fields):
    call_id: str | None = None
    output: Any = None


class ToolGroup(Fields):
    """A namespace of tools, or an item that loads some."""

    name: str = ""
    description: str = ""
    tools: ToolList = Field([])


class ReasoningConfig(Fields):
    effort: Effort | None = None


class TextConfig(Fields):
    format: JsonFormat = JsonFormat(type="text")


class ResponsesBody(SamplingFields, ConversationFields):
    input: Annotated[ListOf[Json], limited("messages"), _OR_TEXT] = Field([])
    instructions: str | None = None
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    max_output_tokens: int | None = Field(None, ge=1)
    reasoning: ReasoningConfig = ReasoningConfig()
    text: TextConfig = TextConfig()
    store: bool = True
    previous_response_id: str | None = None
    metadata: DictOf[str, str] = Field({})
    background: bool = False
    conversation: Any = None
    prompt: Any = None
