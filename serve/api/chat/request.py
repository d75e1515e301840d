"""The fields of a Chat Completions request."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, Field

from callwright.sampling.logprobs import MAX_TOP_LOGPROBS
from callwright.serve.api.common.fields import (
    MAX_TOKENS_NAMES,
    CompletionFields,
    ConversationFields,
    ToolList,
)
from callwright.serve.api.common.wire import Fields, ListOf, limited


class CallFields(Fields):
    name: str
    arguments: Any = None
    input: str | None = None  # what a custom tool has in place of arguments


class ChatToolCall(Fields):
    id: str | None = None
    function: CallFields | None = None
    custom: CallFields | None = None


class ChatMessage(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Any = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    refusal: str | None = None
    tool_calls: ListOf[ChatToolCall] = Field([])
    function_call: CallFields | None = None
    tool_call_id: str | None = None
    name: str | None = None


class ChatBody(CompletionFields, ConversationFields):
    messages: Annotated[ListOf[ChatMessage], limited("messages")] = Field(min_length=1)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    functions: ToolList = Field([])  # the legacy form of `tools`
    function_call: Any = None  # the legacy form of `tool_choice`
    max_tokens: int | None = Field(None, ge=1, validation_alias=AliasChoices(*MAX_TOKENS_NAMES))
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)

    @property
    def is_legacy(self) -> bool:
        """A client that declares only `functions` expects one `function_call` in the reply."""
        return bool(self.functions) and not self.tools

    def overridden_fields(self) -> Iterator[tuple[str, str]]:
        yield from super().overridden_fields()
        if self.top_logprobs and not self.logprobs:
            yield "top_logprobs", "it needs logprobs to be true"
        if self.function_call is not None and "tool_choice" in self.model_fields_set:
            yield "function_call", "tool_choice takes its place"
