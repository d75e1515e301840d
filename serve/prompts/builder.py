"""Builds all that a chat turn needs: prompt tokens, the constraint, and how to parse the reply."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from callwright.model.checkpoint import Checkpoint
from callwright.serve.constraints.grammars import Grammars
from callwright.serve.constraints.guide import TurnGuide
from callwright.serve.constraints.plan import Opening
from callwright.serve.constraints.planner import plan_output, plan_turn
from callwright.serve.conversation import Conversation, Grammar, JsonAnswer
from callwright.serve.engine.defaults import end_tokens
from callwright.serve.engine.steering import Constraint
from callwright.serve.errors import RequestError
from callwright.serve.prompts.abilities import probe
from callwright.serve.prompts.escaping import Escaper
from callwright.serve.prompts.history import heal, order_results
from callwright.serve.prompts.renderer import Renderer
from callwright.serve.prompts.template import ChatTemplate, template_source
from callwright.serve.tokenizer import named_tokens, tokenizer_of
from callwright.toolcalls.dialects import HERMES_JSON, Dialect
from callwright.toolcalls.events import Diagnostic
from callwright.toolcalls.parser import Parser
from callwright.toolcalls.tags import THINK_CLOSE, THINK_OPEN
from callwright.toolcalls.toolbox import Toolbox

_ORDINARY_MARKERS = (THINK_OPEN, THINK_CLOSE)


@dataclass(frozen=True, kw_only=True)
class Prompt:
    tokens: list[int]
    constraint: Constraint | None
    """For the engine's `Request`."""
    new_parser: Callable[..., Parser]
    """Makes a parser for one reply's text."""
    diagnostics: Sequence[Diagnostic]


class PromptBuilder:
    """Building compiles any grammar that is new, so keep it off the engine's thread."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        *,
        chat_template: Path | None = None,
        tool_format: Dialect | None = None,
        repair_history: bool = True,
        auto_constraint: bool = True,
    ) -> None:
        self._tokenizer = tokenizer_of(checkpoint)
        self._escaper = Escaper(self._tokenizer, _ORDINARY_MARKERS)
        self._repair_history, self.auto_constraint = repair_history, auto_constraint
        self._renderer: Renderer | None = None
        self.dialect = tool_format
        self.template = template_source(checkpoint, chat_template)
        if self.template:
            template = ChatTemplate(self.template, named_tokens(checkpoint))
            self._renderer = Renderer(template, probe(template, tool_format), self._escaper)
            self.dialect = self._renderer.abilities.dialect
        # With no dialect there are no tools, and any will do for reading the reasoning.
        self._grammars = Grammars(
            self._tokenizer, end_tokens(checkpoint), self.dialect or HERMES_JSON
        )

    def warm_up(self) -> None:
        """Index the vocabulary now, so that the first request with a grammar does not wait."""
        if self._grammars.end_tokens:
            self._grammars.reasoning.copy()

    def build(self, conversation: Conversation) -> Prompt:
        tokens, opening, diagnostics = self._render(conversation)
        plan = plan_turn(
            self._grammars, conversation, opening, auto_constraint=self.auto_constraint
        )
        return Prompt(
            tokens=tokens,
            constraint=functools.partial(TurnGuide, plan) if plan.needs_guide else None,
            new_parser=plan.new_parser,
            diagnostics=[*diagnostics, *plan.diagnostics],
        )

    def constrain(self, form: JsonAnswer | Grammar) -> tuple[Constraint, Sequence[Diagnostic]]:
        """For a prompt of one's own. With no turn to speak of, the form governs all the output."""
        plan = plan_output(self._grammars, form)
        return functools.partial(TurnGuide, plan), plan.diagnostics

    def tokens(self, conversation: Conversation) -> list[int]:
        """The prompt alone, with no grammar compiled."""
        return self._render(conversation)[0]

    def _render(self, conversation: Conversation) -> tuple[list[int], Opening, list[Diagnostic]]:
        if (renderer := self._renderer) is None:
            raise RequestError(
                "this model has no chat template; use /v1/completions, or start the server with "
                "--chat-template",
                param="messages",
            )
        messages = list(conversation.messages)
        begun = messages.pop() if conversation.continue_last else None
        diagnostics: list[Diagnostic] = []
        if self._repair_history and conversation.tools:
            dialect = self._grammars.layout.dialect
            messages, diagnostics = heal(messages, Toolbox(conversation.all_tools), dialect)
        # A model that is not shown its tools has no cause to call them.
        shown = conversation.tools if conversation.tool_choice != "none" else ()
        arguments = renderer.abilities.thinking_arguments(conversation)
        text = renderer.render(
            order_results(messages), shown, {**arguments, **conversation.template_arguments}
        )
        text, prefill = renderer.continue_reply(text, begun) if begun else (text, "")
        opening = Opening(text, self._escaper.unescape(prefill), renderer.abilities.thinks_unasked)
        return self._escaper.encode(text + prefill), opening, diagnostics
