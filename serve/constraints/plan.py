"""A request's compiled constraint. It is immutable, so all the request's replies share it."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from callwright.sampling.grammar import Matcher
from callwright.serve.constraints.compiler import GrammarCompiler
from callwright.toolcalls.events import Diagnostic
from callwright.toolcalls.parser.streaming import AFTER_REASONING, Parser
from callwright.toolcalls.parser.tags import THINK_CLOSE, THINK_OPEN
from callwright.toolcalls.toolbox import Toolbox

ReasoningState = Literal["none", "ahead", "open"]  # none to come, yet to open, or open already


@dataclass(frozen=True)
class ReplyStart:
    """The state in which a reply starts: inside its reasoning or not, and with what prefill."""

    prompt: str
    prefill: str
    """The start of the reply, if the client wrote one."""
    thinks_by_default: bool
    """Whether the model opens its reasoning by itself."""

    @property
    def starts_in_reasoning(self) -> bool:
        return self.prompt.rstrip().endswith(THINK_OPEN)

    @property
    def reasoning(self) -> ReasoningState:
        if self._has_reasoning:
            return "none" if THINK_CLOSE in self.prefill else "open"
        is_past = self.prefill or self.prompt.rstrip().endswith(THINK_CLOSE)
        return "ahead" if self.thinks_by_default and not is_past else "none"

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
class HeaderGrammars:
    """A call's header is the text from its opener, through the tool's name, to its arguments."""

    first: Matcher
    further: Matcher | None  # for each later call; None if only one call is allowed
    prose: Matcher  # for a sentence that merely begins with an opener
    restarted: Matcher | None  # for the call after an abandoned one, which must name a tool


@dataclass(frozen=True, kw_only=True)
class ConstraintPlan:
    compiler: GrammarCompiler
    new_parser: Callable[..., Parser]
    diagnostics: Sequence[Diagnostic]
    tools: Toolbox = field(default_factory=Toolbox)
    headers: HeaderGrammars | None = None
    """None if calls are not constrained."""
    arguments: Mapping[str, Matcher] = field(default_factory=dict)  # by tool
    inputs: Mapping[str, Matcher] = field(default_factory=dict)
    """For custom tools, in place of `arguments`."""
    must_call: bool = False
    must_not_call: bool = False
    is_single_call: bool = False
    answer: Matcher | None = None
    reasoning: ReasoningState = "none"
    prefix: str = ""
    """The start of the answer, if the client wrote one."""
    thinking_budget: int | None = None
    effort_budget: int | None = None
    """From `reasoning_effort`. Unlike `thinking_budget`, it is lowered to leave room to answer."""

    @functools.cached_property
    def restart_token(self) -> int | None:
        """The opener, if it is one token. A forced call has none, or it could restart for ever."""
        opener, *rest = self.compiler.vocabulary(self.compiler.syntax.dialect.opener)
        return None if rest or self.is_structured else opener

    @property
    def is_structured(self) -> bool:
        """Whether grammars constrain the whole reply, and not only calls that the model opens."""
        return self.must_call or self.answer is not None

    @property
    def needs_matcher(self) -> bool:
        limits_calls = self.must_not_call or (self.is_single_call and self.tools.names)
        return (
            bool(self.is_structured or self.headers or limits_calls) or self.budget(0) is not None
        )

    @property
    def starts(self) -> list[Matcher]:
        """The grammars that a structured reply may follow after its reasoning."""
        return list(filter(None, [self.headers.first if self.headers else None, self.answer]))

    def budget(self, max_tokens: int) -> int | None:
        """The most tokens that the reasoning may take."""
        if self.thinking_budget is not None:
            return self.thinking_budget
        limits = [self.effort_budget, max_tokens // 2 if self.is_structured else None]
        return min((limit for limit in limits if limit is not None), default=None)
