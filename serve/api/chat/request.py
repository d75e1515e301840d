"""The fields of a Chat Completions request."""

from typing import Annotated, Any, Literal

from pydantic import Field

from callwright.sampling.logprobs import MAX_TOP_LOGPROBS
from callwright.serve.api.common.fields import CompletionFields, ConversationFields
from callwright.serve.api.common.wire import Fields, ListOf, limited
from callwright.serve.chat.conversation import Effort


class CallFields(Fields):
    name: str
    arguments: Any = None
    input: str | None = None  # what a custom tool has in place of arguments


class ChatToolCall(Fields):
    id: str | None = None
    function: CallFields | None = None
    custom: CallFields | None = None


class ChatMessage(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Any = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    refusal: str | None = None
    tool_calls: ListOf[ChatToolCall] = Field([])
    tool_call_id: str | None = None
    name: str | None = None


class ChatBody(CompletionFields, ConversationFields):
    messages: Annotated[ListOf[ChatMessage], limited("messages")] = Field(min_length=1)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    functions: list[Any] = Field([])
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    reasoning_effort: Effort | None = None
    continue_final_message: bool | None = None
