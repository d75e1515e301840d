"""Builds all that a chat turn needs: prompt tokens, forced tokens, and how to parse the reply."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from callwright.model.checkpoint import Checkpoint
from callwright.sampling.params import MAX_FORCED_TOKENS
from callwright.serve.conversation import Conversation, NamedTool
from callwright.serve.errors import RequestError
from callwright.serve.prompts.abilities import probe
from callwright.serve.prompts.escaping import Escaper
from callwright.serve.prompts.history import heal, order_results
from callwright.serve.prompts.renderer import Renderer
from callwright.serve.prompts.template import ChatTemplate, template_source
from callwright.serve.tokenizer import Tokenizer, named_tokens
from callwright.toolcalls.dialects import HERMES_JSON, Dialect
from callwright.toolcalls.events import Diagnostic
from callwright.toolcalls.parser import Parser
from callwright.toolcalls.tags import THINK_CLOSE, THINK_OPEN
from callwright.toolcalls.toolbox import Toolbox

_ORDINARY_MARKERS = (THINK_OPEN, THINK_CLOSE)


@dataclass(frozen=True, kw_only=True)
class Prompt:
    tokens: list[int]
    forced_tokens: tuple[int, ...]
    diagnostics: Sequence[Diagnostic]
    tools: Toolbox
    dialect: Dialect
    starts_in_reasoning: bool
    prefill: str

    def new_parser(self) -> Parser:
        return Parser(
            self.tools,
            self.dialect,
            starts_in_reasoning=self.starts_in_reasoning,
            prefill=self.prefill,
        )


class PromptBuilder:
    def __init__(
        self,
        checkpoint: Checkpoint,
        *,
        chat_template: Path | None = None,
        tool_format: Dialect | None = None,
        repair_history: bool = True,
    ) -> None:
        self._tokenizer = Tokenizer(checkpoint.folder)
        self._escaper = Escaper(self._tokenizer, _ORDINARY_MARKERS)
        self._repair_history = repair_history
        self._renderer: Renderer | None = None
        self.dialect = tool_format
        if source := template_source(checkpoint, chat_template):
            template = ChatTemplate(source, named_tokens(checkpoint))
            abilities = probe(template, tool_format)
            self.dialect = abilities.dialect
            self._renderer = Renderer(template, abilities, self._escaper)

    def build(self, conversation: Conversation) -> Prompt:
        if self._renderer is None:
            raise RequestError(
                "this model has no chat template; use /v1/completions, or start the server with "
                "--chat-template",
                param="messages",
            )
        # With no dialect there are no tools, and any will do for reading the reasoning.
        dialect, tools = self.dialect or HERMES_JSON, Toolbox(conversation.tools)
        messages = list(conversation.messages)
        begun = messages.pop() if conversation.continue_last else None
        diagnostics: list[Diagnostic] = []
        if self._repair_history and tools.names:
            messages, diagnostics = heal(messages, tools, dialect)

        # A model that is not shown its tools has no cause to call them.
        may_call = conversation.tool_choice != "none"
        shown = conversation.tools if may_call else ()
        text = self._renderer.render(
            order_results(messages), shown, conversation.template_arguments
        )
        text, prefill = self._renderer.continue_reply(text, begun) if begun else (text, "")
        starts_in_reasoning = text.rstrip().endswith(THINK_OPEN)
        is_thinking = (starts_in_reasoning or THINK_OPEN in prefill) and THINK_CLOSE not in prefill

        forced = _forced_text(conversation, tools, dialect)
        if forced and is_thinking:
            forced = f"\n{THINK_CLOSE}\n\n{forced}"
        elif forced and prefill:
            forced = f"\n{forced}"
        forced_tokens = tuple(self._tokenizer.encode(forced))
        if len(forced_tokens) > MAX_FORCED_TOKENS:
            raise RequestError("the chosen tool's name is too long", param="tool_choice")
        return Prompt(
            tokens=self._escaper.encode(text + prefill),
            forced_tokens=forced_tokens,
            diagnostics=diagnostics,
            tools=tools if may_call else Toolbox(),
            dialect=dialect,
            starts_in_reasoning=starts_in_reasoning,
            prefill=self._escaper.unescape(prefill),
        )


def _forced_text(conversation: Conversation, tools: Toolbox, dialect: Dialect) -> str:
    choice = conversation.tool_choice
    if isinstance(choice, NamedTool):
        if choice.name not in tools.names:
            message = f"tool_choice names {choice.name!r}, which is not among the tools"
            raise RequestError(message, param="tool_choice")
        return dialect.begin_call(choice.name)
    if choice == "required":
        if not tools.names:
            raise RequestError(
                'tool_choice is "required", but there are no tools', param="tool_choice"
            )
        if len(tools.names) == 1:
            return dialect.begin_call(tools.names[0])
        # The opener as far as the name, which the model picks. In XML, `=` joins the name's token.
        return dialect.begin_call("NAME").partition("NAME")[0].removesuffix("=")
    return ""
