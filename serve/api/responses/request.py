"""The fields of a Responses request, and of the input items within it."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, Field

from callwright.sampling.logprobs import MAX_TOP_LOGPROBS
from callwright.serve.api.common.fields import (
    MAX_TOKENS_NAMES,
    ConversationFields,
    SamplingFields,
    ToolList,
)
from callwright.serve.api.common.structured_outputs import JsonFormat
from callwright.serve.api.common.wire import DictOf, Fields, Json, ListOf, limited, or_text

_OR_TEXT = or_text(lambda text: {"role": "user", "content": text})
_MAX_TOKENS = AliasChoices("max_output_tokens", "max_completion_tokens", *MAX_TOKENS_NAMES)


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


class TextConfig(Fields):
    format: JsonFormat = JsonFormat(type="text")


class ResponsesBody(SamplingFields, ConversationFields):
    input: Annotated[ListOf[Json], limited("messages"), _OR_TEXT] = Field([])
    instructions: str | None = None
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    max_output_tokens: int | None = Field(None, ge=1, validation_alias=_MAX_TOKENS)
    include: ListOf[str] = Field([])
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    text: TextConfig = TextConfig()
    store: bool = True
    previous_response_id: str | None = None
    metadata: DictOf[str, str] = Field({})
    background: bool = False
    conversation: Any = None
    prompt: Any = None

    @property
    def wants_logprobs(self) -> bool:
        return "message.output_text.logprobs" in self.include or self.top_logprobs > 0

    @property
    def summary(self) -> str | None:
        """The kind of reasoning summary that was asked for, if any."""
        kind = self.reasoning.summary
        return kind if kind in ("auto", "concise", "detailed") else None

    def json_format(self) -> tuple[str, JsonFormat | None]:
        return "text.format", self.text.format
