"""Builds all that a chat turn needs: prompt tokens, the constraint, and how to parse the reply."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from callwright.model.checkpoint.files import Checkpoint
from callwright.model.families import read_config
from callwright.serve.chat.conversation import Conversation, Grammar, JsonAnswer, Message
from callwright.serve.constraints.compiler import GrammarCompiler
from callwright.serve.constraints.matcher import TurnConstraint
from callwright.serve.constraints.plan import ReplyStart
from callwright.serve.constraints.planner import plan_turn, plan_whole_output
from callwright.serve.engine.constraint import Constraint
from callwright.serve.engine.defaults import end_tokens
from callwright.serve.engine.images import Image, image_format
from callwright.serve.engine.request import Request
from callwright.serve.errors import RequestError
from callwright.serve.limits import check_prompt_text
from callwright.serve.options import EngineOptions
from callwright.serve.prompts.boundaries import message_boundaries, stable_prefix
from callwright.serve.prompts.capabilities import probe_template
from callwright.serve.prompts.escaping import Escaper
from callwright.serve.prompts.history import order_results, repair_calls
from callwright.serve.prompts.pictures import PictureReader
from callwright.serve.prompts.renderer import Renderer
from callwright.serve.prompts.template import ChatTemplate, template_source
from callwright.serve.tokenizer import named_tokens, tokenizer_of
from callwright.toolcalls.dialects import HERMES_JSON, Dialect
from callwright.toolcalls.events import Diagnostic
from callwright.toolcalls.parser.streaming import Parser
from callwright.toolcalls.parser.tags import THINK_CLOSE, THINK_OPEN
from callwright.toolcalls.toolbox import Toolbox

_ORDINARY_MARKERS = (THINK_OPEN, THINK_CLOSE)


@dataclass(frozen=True, kw_only=True)
class Prompt:
    tokens: list[int]
    constraint: TurnConstraint | None
    new_parser: Callable[..., Parser]
    """Makes a parser for one reply's text."""
    diagnostics: Sequence[Diagnostic]
    images: Sequence[Image]
    boundaries: Sequence[int]

    def request(self, **fields: Any) -> Request:
        """The fields are those of `Request`. The constraint shares its `parser`, if it has one."""
        constraint = self.constraint
        if constraint and (parser := fields.get("parser")):
            constraint = constraint.for_reply(parser, fields.get("stop", ()))
        fields |= {"images": self.images, "boundaries": self.boundaries}
        return Request(self.tokens, constraint=constraint, **fields)


class _Rendered(NamedTuple):
    tokens: list[int]
    start: ReplyStart
    diagnostics: list[Diagnostic]
    images: list[Image]
    boundaries: list[int]


class PromptBuilder:
    """Building compiles any grammar that is new, so keep it off the engine's thread."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        options: EngineOptions | None = None,
        *,
        chat_template: Path | None = None,
        tool_format: Dialect | None = None,
        repair_history: bool = True,
        auto_constraint: bool = True,
        unknown_tools_as_text: bool = False,
        fetch_images: bool = False,
    ) -> None:
        """`options` must be the engine's, since they say how large an image may be."""
        options = options or EngineOptions()
        values = checkpoint.read_json("config.json", required=False)
        config = read_config(values) if values else None
        self._is_recurrent = config is not None and config.delta is not None
        self._pictures = None
        if config and (form := image_format(checkpoint, options)):
            context = options.max_context or config.max_context
            self._pictures = PictureReader(form, context, may_fetch=fetch_images)
        self._tokenizer = tokenizer_of(checkpoint)
        self._escaper = Escaper(self._tokenizer, _ORDINARY_MARKERS)
        self._repair_history, self.auto_constraint = repair_history, auto_constraint
        self._unknown_tools_as_text = unknown_tools_as_text
        self._renderer: Renderer | None = None
        self.dialect = tool_format
        self.template = template_source(checkpoint, chat_template)
        if self.template:
            template = ChatTemplate(self.template, named_tokens(checkpoint))
            self._renderer = Renderer(
                template, probe_template(template, tool_format), self._escaper
            )
            self.dialect = self._renderer.capabilities.dialect
        # With no dialect there are no tools, and any will do for reading the reasoning.
        self._compiler = GrammarCompiler(
            self._tokenizer, end_tokens(checkpoint), self.dialect or HERMES_JSON
        )

    def warm_up(self) -> None:
        """Index the vocabulary before serving, because parts of that work hold the GIL."""
        self._tokenizer.encode_literally("")
        if self._compiler.end_tokens:
            self._compiler.reasoning.copy()

    def build(self, conversation: Conversation) -> Prompt:
        tokens, start, diagnostics, images, boundaries = self._render(conversation)
        plan = plan_turn(
            self._compiler,
            conversation,
            start,
            auto_constraint=self.auto_constraint,
            unknown_tools_as_text=self._unknown_tools_as_text,
        )
        return Prompt(
            tokens=tokens,
            constraint=TurnConstraint(plan) if plan.needs_matcher else None,
            new_parser=plan.new_parser,
            diagnostics=[*diagnostics, *plan.diagnostics],
            images=images,
            boundaries=boundaries,
        )

    def constrain(self, form: JsonAnswer | Grammar) -> tuple[Constraint, Sequence[Diagnostic]]:
        """A constraint on the whole output, for a raw prompt that has no chat template."""
        plan = plan_whole_output(self._compiler, form)
        return TurnConstraint(plan), plan.diagnostics

    def tokens(self, conversation: Conversation) -> list[int]:
        """The prompt alone, with no grammar compiled."""
        return self._render(conversation).tokens

    def _render(self, conversation: Conversation) -> _Rendered:
        if (renderer := self._renderer) is None:
            raise RequestError(
                "this model has no chat template; use /v1/completions, or start the server with "
                "--chat-template",
                param="messages",
            )
        messages = list(conversation.messages)
        check_prompt_text(sum(len(message.content) for message in messages), "messages")
        begun = messages.pop() if conversation.continue_last else None
        diagnostics: list[Diagnostic] = []
        if self._repair_history and conversation.tools:
            dialect = self._compiler.syntax.dialect
            messages, diagnostics = repair_calls(messages, Toolbox(conversation.all_tools), dialect)
        # Under "none" the tools stay in the prompt, so that its cached prefix can be reused.
        shown = conversation.tools if self.dialect or conversation.tool_choice != "none" else ()
        arguments = renderer.capabilities.thinking_arguments(conversation)
        arguments |= conversation.template_arguments
        messages = order_results(messages)
        images = self._images(messages)

        def render(more: Sequence[Message]) -> str:
            return renderer.render([*messages, *more], shown, arguments)

        text = render([])
        stable = stable_prefix(text, render) if self._is_recurrent else ""
        text, prefill = renderer.continue_reply(text, begun) if begun else (text, "")
        check_prompt_text(len(text) + len(prefill), "messages")
        start = ReplyStart(
            text, self._escaper.unescape(prefill), renderer.capabilities.thinks_by_default
        )
        tokens = self._escaper.encode(text + prefill)
        if self._pictures and images:
            tokens = self._pictures.form.expand(tokens, images)
        return _Rendered(tokens, start, diagnostics, images, self._boundaries(tokens, stable))

    def _boundaries(self, tokens: Sequence[int], stable: str) -> list[int]:
        if not (end := self._compiler.end_tokens[:1]):
            return []
        return message_boundaries(tokens, end[0], stable.count(self._tokenizer.decode(end)))

    def _images(self, messages: Sequence[Message]) -> list[Image]:
        sources = [picture.source for message in messages for picture in message.pictures]
        if sources and self._pictures is None:
            message = "the request has an image, and this model reads only text"
            raise RequestError(message, param="messages")
        return self._pictures.read_all(sources) if self._pictures else []
