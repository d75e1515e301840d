"""What every chat protocol is decoded into."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from callwright.toolcalls.events import Call


@dataclass(frozen=True)
class PastCall:
    id: str | None
    call: Call


@dataclass(frozen=True)
class Message:
    role: Literal["system", "user", "assistant", "tool"]
    content: str = ""
    reasoning: str = field(default="", kw_only=True)
    calls: Sequence[PastCall] = field(default=(), kw_only=True)
    call_id: str | None = field(default=None, kw_only=True)
    """For a tool's result, the call that it answers."""
    name: str | None = field(default=None, kw_only=True)


@dataclass(frozen=True)
class NamedTool:
    name: str


@dataclass(frozen=True)
class Conversation:
    messages: Sequence[Message]
    tools: Sequence[Mapping[str, Any]] = field(default=(), kw_only=True)
    """In the form that templates expect: `{"type": "function", "function": {"name": ...}}`."""
    tool_choice: Literal["auto", "none", "required"] | NamedTool = field(
        default="auto", kw_only=True
    )
    parallel_calls: bool = field(default=True, kw_only=True)
    template_arguments: Mapping[str, Any] = field(default_factory=dict, kw_only=True)
    continue_last: bool = field(default=False, kw_only=True)
    """The last message is the start of the assistant's reply, which the model goes on with."""
