"""The body of a Responses request."""

from typing import Annotated, Any

from pydantic import Field

from callwright.serve.api.common.extensions import (
    PLAIN_TEXT,
    JsonFormat,
    SamplingFields,
    TurnFields,
)
from callwright.serve.api.common.tools import ToolFields
from callwright.serve.api.common.wire import (
    Fields,
    Json,
    Many,
    Table,
    limited,
    or_text,
    without_nulls,
)
from callwright.serve.chat.conversation import Effort

_OR_TEXT = or_text(lambda text: {"role": "user", "content": text})
_ECHOED = {
    "instructions",
    "parallel_tool_calls",
    "max_output_tokens",
    "store",
    "previous_response_id",
    "metadata",
}


class Reasoning(Fields):
    effort: Effort | None = None


class Text(Fields):
    format: JsonFormat = PLAIN_TEXT


class ResponsesBody(SamplingFields, TurnFields):
    input: Annotated[Many[Json], limited("messages"), _OR_TEXT] = Field([])
    instructions: str | None = None
    tools: ToolFields = Field([])
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    max_output_tokens: int | None = Field(None, ge=1)
    reasoning: Reasoning = Reasoning()
    text: Text = Text()
    store: bool = True
    previous_response_id: str | None = None
    metadata: Table[str, str] = Field({})
    background: bool = False
    conversation: Any = None
    prompt: Any = None

    def echo(self) -> Json:
        """The fields that a response repeats, with what a request may leave out filled in."""
        choice, form = self.tool_choice, self.text.format
        if isinstance(choice, dict) and choice.get("type") == "namespace":
            choice = {"type": "allowed_tools", "mode": "required", "tools": [choice]}
        elif isinstance(choice, dict) and choice.get("type") == "allowed_tools":
            choice = {"mode": "auto"} | without_nulls(choice)
        named = {"name": form.name} if form.type == "json_schema" else {}
        return {
            **self.model_dump(include=_ECHOED),
            "tools": [{"type": "function"} | without_nulls(tool) for tool in self.tools],
            "tool_choice": choice,
            "reasoning": {"effort": self.reasoning.effort, "summary": None},
            "text": {
                "format": form.model_dump(by_alias=True, exclude_none=True, exclude={"name"})
                | named
            },
        }
