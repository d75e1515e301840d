"""What every chat protocol is decoded into."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

from callwright.toolcalls.events import Call, Diagnostic

INPUT = "input"
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


@dataclass(frozen=True)
class PastCall:
    id: str | None
    call: Call


@dataclass(frozen=True)
class Picture:
    source: bytes | str
    """A PNG, JPEG or WebP file, or a data: or http URL of one."""
    offset: int = 0
    """How many characters of the message's text come before it."""
    is_video: bool = False
    """If true, `source` is a video, in MP4, QuickTime, WebM, Matroska, AVI or GIF."""


@dataclass(frozen=True)
class Message:
    role: Literal["system", "user", "assistant", "tool"]
    content: str = ""
    _: KW_ONLY
    pictures: Sequence[Picture] = ()
    reasoning: str = ""
    calls: Sequence[PastCall] = ()
    call_id: str | None = None
    """For a tool's result, the call that it answers."""
    name: str | None = None


@dataclass(frozen=True)
class NamedTool:
    name: str


@dataclass(frozen=True)
class JsonAnswer:
    schema: Any
    _: KW_ONLY
    strict: bool = False
    """Refuse a schema that cannot be enforced whole, in place of relaxing it."""
    field: str = "response_format"
    """The request field that error messages name."""


@dataclass(frozen=True)
class Grammar:
    definition: str
    syntax: Literal["lark", "gbnf", "regex"] = "lark"
    scope: Literal["answer", "output"] = "answer"
    """`output` constrains the reasoning and any calls too."""
    _: KW_ONLY
    field: str = "grammar"
    """The request field that error messages name."""


@dataclass(frozen=True)
class Conversation:
    messages: Sequence[Message]
    _: KW_ONLY
    tools: Sequence[Mapping[str, Any]] = ()
    """In the form that templates expect: `{"type": "function", "function": {"name": ...}}`."""
    deferred_tools: Sequence[Mapping[str, Any]] = ()
    """Callable, but shown only within messages, so that adding one keeps the cached prefix."""
    input_grammars: Mapping[str, Grammar] = field(default_factory=dict)
    """For tools whose one parameter, `input`, is text that follows a grammar."""
    tool_choice: Literal["auto", "none", "required"] | NamedTool = "auto"
    allowed_tools: Sequence[str] | None = None
    """The model is shown all the tools, but may call only these."""
    parallel_calls: bool = True
    auto_constraint: bool | None = None
    """Whether calls that the model opens by itself are constrained. None: as the server says."""
    answer: JsonAnswer | Grammar | None = None
    answer_follows_prefill: bool = False
    """If a prefill does not fit `answer`, constrain the text after it, in place of refusing."""
    thinking_budget: int | None = None
    effort: Effort | None = None
    template_arguments: Mapping[str, Any] = field(default_factory=dict)
    continue_last: bool = False
    """The last message is the start of the assistant's reply, which the model goes on with."""
    add_generation_prompt: bool = True
    """Whether the prompt ends with the header of the assistant's next message."""
    diagnostics: Sequence[Diagnostic] = ()
    """What was left out or changed while the request was read."""
    past_tokens: Sequence[int] = ()
    """The last prompt and its reply. They stand for the messages up to the assistant's last."""

    @property
    def all_tools(self) -> list[Mapping[str, Any]]:
        return [*self.tools, *self.deferred_tools]

    @property
    def must_call(self) -> bool:
        return self.tool_choice == "required" or isinstance(self.tool_choice, NamedTool)
