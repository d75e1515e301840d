"""A request's constraint: everything that its replies share, compiled."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from callwright.sampling.grammar import Matcher
from callwright.serve.constraints.grammars import Grammars
from callwright.toolcalls.events import Diagnostic
from callwright.toolcalls.parser.streaming import AFTER_REASONING, Parser
from callwright.toolcalls.parser.tags import THINK_CLOSE, THINK_OPEN
from callwright.toolcalls.toolbox import Toolbox

ReasoningState = Literal["none", "ahead", "open"]


@dataclass(frozen=True)
class Opening:
    """Where the prompt leaves the reply."""

    prompt: str
    prefill: str
    """The start of the reply, if the client wrote one."""
    thinks_unasked: bool
    """Whether the model opens its reasoning by itself."""

    @property
    def starts_in_reasoning(self) -> bool:
        return self.prompt.rstrip().endswith(THINK_OPEN)

    @property
    def reasoning(self) -> ReasoningState:
        if self._has_reasoning:
            return "none" if THINK_CLOSE in self.prefill else "open"
        is_past = self.prefill or self.prompt.rstrip().endswith(THINK_CLOSE)
        return "ahead" if self.thinks_unasked and not is_past else "none"

    @property
    def answer(self) -> str:
        """The part of the prefill that follows any reasoning."""
        if not self._has_reasoning:
            return self.prefill
        return self.prefill.partition(THINK_CLOSE)[2].removeprefix(AFTER_REASONING)

    @property
    def _has_reasoning(self) -> bool:
        return self.starts_in_reasoning or self.prefill.lstrip().startswith(THINK_OPEN)


@dataclass(frozen=True, kw_only=True)
class CallHeads:
    """Grammars from a call's opener to its arguments."""

    first: Matcher
    further: Matcher | None
    prose: Matcher
    """For a sentence that begins with an opener."""


@dataclass(frozen=True, kw_only=True)
class ConstraintPlan:
    grammars: Grammars
    new_parser: Callable[..., Parser]
    diagnostics: Sequence[Diagnostic]
    tools: Toolbox = field(default_factory=Toolbox)
    heads: CallHeads | None = None
    """None if calls are not constrained."""
    arguments: Mapping[str, Matcher] = field(default_factory=dict)
    inputs: Mapping[str, Matcher] = field(default_factory=dict)
    """For custom tools, in place of `arguments`."""
    must_call: bool = False
    must_not_call: bool = False
    is_single_call: bool = False
    answer: Matcher | None = None
    reasoning: ReasoningState = "none"
    begun: str = ""
    """The start of the answer, if the client wrote one."""
    thinking_budget: int | None = None
    effort_budget: int | None = None
    """Unlike the request's own budget, it never takes the room that a call or an answer needs."""

    @property
    def is_governed(self) -> bool:
        """Whether grammars lead the reply from its start to its end."""
        return self.must_call or self.answer is not None

    @property
    def needs_guide(self) -> bool:
        limits_calls = self.must_not_call or (self.is_single_call and self.tools.names)
        return bool(self.is_governed or self.heads or limits_calls) or self.budget(0) is not None

    @property
    def starts(self) -> list[Matcher]:
        """What a governed reply may be, once it has reasoned."""
        return list(filter(None, [self.heads.first if self.heads else None, self.answer]))

    def budget(self, max_tokens: int) -> int | None:
        if self.thinking_budget is not None:
            return self.thinking_budget
        limits = [self.effort_budget, max_tokens // 2 if self.is_governed else None]
        return min((limit for limit in limits if limit is not None), default=None)
