"""Builds all that a chat turn needs: prompt tokens, the constraint, and how to parse the reply."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from callwright.model.checkpoint.files import Checkpoint
from callwright.model.families import read_config
from callwright.sampling.errors import as_ints
from callwright.serve.chat.conversation import Conversation, Grammar, JsonAnswer, Message
from callwright.serve.constraints.compiler import GrammarCompiler
from callwright.serve.constraints.matcher import TurnConstraint
from callwright.serve.constraints.phases import PhaseTracker
from callwright.serve.constraints.plan import ReplyStart
from callwright.serve.constraints.planner import plan_turn, plan_whole_output
from callwright.serve.engine.constraint import Constraint
from callwright.serve.engine.defaults import end_tokens
from callwright.serve.engine.images import Image, image_format
from callwright.serve.engine.request import Request
from callwright.serve.errors import RequestError, too_long
from callwright.serve.limits import check_prompt_text
from callwright.serve.options import EngineOptions
from callwright.serve.prompts.boundaries import message_boundaries, stable_prefix
from callwright.serve.prompts.capabilities import probe_template
from callwright.serve.prompts.continuation import begun_reply, text_after_last_reply
from callwright.serve.prompts.control_tokens import ControlTokens
from callwright.serve.prompts.history import order_results, repair_calls
from callwright.serve.prompts.pictures import PictureReader
from callwright.serve.prompts.renderer import Renderer
from callwright.serve.prompts.template import ChatTemplate, TemplateSources, template_sources
from callwright.serve.startup_errors import StartupError
from callwright.serve.tokenizer import named_tokens, tokenizer_of
from callwright.toolcalls.dialects import HERMES_JSON, Dialect
from callwright.toolcalls.events import Diagnostic
from callwright.toolcalls.parser.streaming import Parser
from callwright.toolcalls.toolbox import Toolbox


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
        phases = functools.partial(PhaseTracker, self.new_parser)
        return Request(self.tokens, constraint=constraint, phases=phases, **fields)


class _Renderers(NamedTuple):
    default: Renderer
    tool_use: Renderer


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
        template_arguments: Mapping[str, Any] | None = None,
    ) -> None:
        """`options` must be the engine's, since they say how large an image may be."""
        options = options or EngineOptions()
        values = checkpoint.read_json("config.json", required=False)
        config = read_config(values) if values else None
        self._is_recurrent = config is not None and config.delta is not None
        self._max_context = options.max_context or (config.max_context if config else None)
        self._pictures = PictureReader(image_format(checkpoint, options), may_fetch=fetch_images)
        self._tokenizer = tokenizer_of(checkpoint)
        self._control = ControlTokens(self._tokenizer)
        self._repair_history, self.auto_constraint = repair_history, auto_constraint
        self._unknown_tools_as_text = unknown_tools_as_text
        self._default_arguments = dict(template_arguments or {})
        self._renderers: _Renderers | None = None
        self.dialect, self.template = tool_format, None
        if sources := template_sources(checkpoint, chat_template):
            try:
                self._renderers = self._make_renderers(sources, named_tokens(checkpoint))
            except StartupError as error:
                raise StartupError(f"{chat_template or checkpoint.folder}: {error}") from error
            self.dialect = self._renderers.tool_use.capabilities.dialect
            self.template = sources.default
        # With no dialect there are no tools, and any will do for reading the reasoning.
        self._compiler = GrammarCompiler(
            self._tokenizer, end_tokens(checkpoint), self.dialect or HERMES_JSON
        )

    def warm_up(self) -> None:
        """Index the vocabulary before serving, because parts of that work hold the GIL."""
        if self._compiler.end_tokens:
            self._compiler.reasoning.copy()

    def build(self, conversation: Conversation, *, max_context: int | None = None) -> Prompt:
        """Refuses a prompt that is longer than `max_context` before it compiles any grammar."""
        tokens, start, diagnostics, images, boundaries = self._render(conversation, max_context)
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
        """The prompt alone, however long, with no grammar compiled."""
        return self._render(conversation, None).tokens

    def _make_renderers(self, sources: TemplateSources, variables: dict[str, str]) -> _Renderers:
        template = ChatTemplate(sources.tool_use, variables, self._control)
        tool_use = Renderer(template, probe_template(template, self.dialect))
        if sources.default == sources.tool_use:
            return _Renderers(tool_use, tool_use)
        # A conversation that has no tools can still have calls in its history.
        template = ChatTemplate(sources.default, variables, self._control)
        dialect = tool_use.capabilities.dialect
        default = Renderer(template, dataclasses.replace(probe_template(template), dialect=dialect))
        return _Renderers(default, tool_use)

    def _render(self, conversation: Conversation, max_context: int | None) -> _Rendered:
        if self._renderers is None:
            raise RequestError(
                "this model has no chat template; use /v1/completions, or start the server with "
                "--chat-template",
                param="messages",
            )
        renderer = self._renderers.tool_use if conversation.tools else self._renderers.default
        control, capabilities = self._control, renderer.capabilities
        check_prompt_text(sum(len(one.content) for one in conversation.messages), "messages")
        messages, images, diagnostics = self._pictures.read_all(
            order_results(conversation.messages),
            capabilities.image_roles,
            max_context or self._max_context,
        )
        past = as_ints("past_token_ids", conversation.past_tokens)
        has_ended = bool(past) and past[-1] in self._compiler.end_tokens
        begun = messages.pop() if conversation.continue_last and not has_ended else None
        if self._repair_history and conversation.tools:
            dialect = self._compiler.syntax.dialect
            messages, repairs = repair_calls(messages, Toolbox(conversation.all_tools), dialect)
            diagnostics += repairs
        # Under "none" the tools stay in the prompt, so that its cached prefix can be reused.
        shown = conversation.tools if self.dialect or conversation.tool_choice != "none" else ()
        arguments = self._default_arguments | capabilities.thinking_arguments(conversation)
        arguments |= {"add_generation_prompt": conversation.add_generation_prompt}
        arguments |= conversation.template_arguments
        if begun:  # a prefill follows the header of the assistant's turn
            arguments["add_generation_prompt"] = True

        def render_all(own: Sequence[Message]) -> str:
            return renderer.render(own, shown, arguments)

        def render(more: Sequence[Message]) -> str:
            return render_all([*messages, *more])

        history = text = render([])
        prefill = ""
        if past and begun:
            ends = self._compiler.end_tokens
            prefill = begun_reply(control.unmark(text), past, ends, self._tokenizer)
        elif past:
            text = text_after_last_reply(messages, render_all, self._closers(), past[-1])
        elif begun:
            text, prefill = renderer.continue_reply(text, begun)
        start = ReplyStart(
            control.unmark(text), control.unmark(prefill), capabilities.thinks_by_default
        )
        check_prompt_text(len(start.prompt) + len(start.prefill), "messages")
        # Past tokens stand for all of the assistant's last message, even one that is to go on.
        tokens = [] if past and begun else control.encode(text + prefill, max_context)
        if (form := self._pictures.form) and images:
            new = tokens.count(form.vision.image_token) if past else len(images)
            tokens = form.expand(tokens, images[len(images) - new :])
        tokens[:0] = past
        if max_context and len(tokens) > max_context:
            raise too_long(len(tokens), max_context - 1)
        stable = stable_prefix(history, render) if self._is_recurrent else ""
        return _Rendered(tokens, start, diagnostics, images, self._boundaries(tokens, stable))

    def _closers(self) -> dict[int, str]:
        """The end tokens, as a template's text has them."""
        decode = self._tokenizer.decode
        return {one: self._control.mark(decode([one])) for one in self._compiler.end_tokens}

    def _boundaries(self, tokens: Sequence[int], stable: str) -> list[int]:
        for end, closer in self._closers().items():
            return message_boundaries(tokens, end, stable.count(closer))
        return []
