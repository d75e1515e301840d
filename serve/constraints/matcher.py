"""The grammar matcher for one reply, through its reasoning, free text, calls or answer.

A reply is a sequence of stages, each with its own token mask. The sequence is written as a
generator, which yields a stage and resumes when that stage has ended.
"""

import codecs
import contextlib
import functools
import itertools
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from callwright.sampling.grammar import GrammarError, Matcher
from callwright.sampling.spans import FOREVER, AtBudget, InsteadOfEnd, InsteadOfToken, Span
from callwright.serve.chat.conversation import INPUT
from callwright.serve.constraints.custom_input import JsonInputStage, XmlInputStage
from callwright.serve.constraints.plan import ConstraintPlan, HeaderGrammars
from callwright.serve.constraints.stages import RECENT, FixedStage, FreeStage, GrammarStage, Stage
from callwright.serve.engine.constraint import Allowed
from callwright.serve.errors import RequestError
from callwright.toolcalls.parser.readers.xml_exact import OPEN_FUNCTION
from callwright.toolcalls.parser.streaming import AFTER_REASONING, Parser, parse
from callwright.toolcalls.parser.tags import THINK_CLOSE, THINK_OPEN

_T = TypeVar("_T")
_Stages = Generator[Stage, None, _T]


@dataclass(frozen=True)
class TurnConstraint:
    """Starts a `TurnMatcher` for each reply that the engine runs."""

    plan: ConstraintPlan
    parser: Parser | None = None
    stop_after_call: Matcher | None = None

    def __call__(self, max_tokens: int) -> "TurnMatcher":
        return TurnMatcher(self, max_tokens)

    def for_reply(self, parser: Parser, stop: Sequence[str]) -> "TurnConstraint":
        """For one reply whose parser the engine feeds. This may compile a small grammar."""
        has_calls = self.plan.is_structured and self.plan.headers
        return TurnConstraint(
            self.plan, parser, self.plan.compiler.stop_after_call(stop if has_calls else ())
        )


@contextlib.contextmanager
def _as_request_error() -> Iterator[None]:
    try:
        yield
    except GrammarError as error:
        message = f"the request's grammar or schema cannot be followed: {error}"
        raise RequestError(message) from error


class TurnMatcher:
    def __init__(self, constraint: TurnConstraint, max_tokens: int) -> None:
        """In free text, the reply's parser tells a call from one that is quoted or reasoned about.

        The engine feeds that parser before each `advance`. Without one, the matcher feeds its own.
        """
        plan, parser = constraint.plan, constraint.parser
        self._stop_after_call = constraint.stop_after_call
        self._plan, self._syntax = plan, plan.compiler.syntax
        self._vocabulary = vocabulary = plan.compiler.vocabulary
        self._match = functools.partial(GrammarStage, vocabulary)
        self._end = [vocabulary.end_tokens[0]]
        self._opener = vocabulary(self._syntax.dialect.opener)

        closing = vocabulary(f"\n{THINK_CLOSE}" + AFTER_REASONING * (not plan.is_structured))
        budget = plan.budget(max_tokens)
        self._at_budget = Span(closing, AtBudget(FOREVER if budget is None else budget))
        self._instead_of_stop = Span(closing, InsteadOfEnd())
        self._instead_of_opener = Span(closing, InsteadOfToken(self._opener[0]))
        self._after_spelled_opener = Span(closing, AtBudget(0))
        self._closers = [
            Span(vocabulary(text) + self._end, InsteadOfEnd(), times=FOREVER)
            for text in (self._syntax.closers if plan.arguments else [])
        ]
        self.spans: Sequence[Span] = [
            self._at_budget,
            self._instead_of_stop,
            self._instead_of_opener,
            self._after_spelled_opener,
            *self._closers,
        ]

        self._parser, self._feeds_parser = parser or plan.new_parser(), parser is None
        self._recent = plan.prefix[-RECENT:]
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        markers = tuple(filter(None, [*self._syntax.headers, self._syntax.dialect.closer]))
        self._free = FreeStage(vocabulary, markers if plan.must_not_call else ())
        self._marker_bytes = {*b"<>", *(header.encode()[0] for header in self._syntax.headers)}
        self._has_called = self._has_closed_reasoning = self._was_recoverable = False
        self._stages = self._structured_turn() if plan.is_structured else self._free_turn()
        self._stage = next(self._stages)

    @_as_request_error()
    def allowed(self) -> Allowed:
        return self._allowed_in(self._stage)

    def preview(self, tokens: Sequence[int]) -> list[Allowed]:
        """Lookahead masks for draft tokens. A generator has no copy, so it ends with the stage."""
        if isinstance(self._stage, GrammarStage):
            return self._lookahead_in(self._stage.copy(), tokens)
        if self._stage is self._free:
            return [self.allowed()] * self._count_plain_text(tokens)
        return []

    @_as_request_error()
    def allows(self, tokens: Sequence[int]) -> bool:
        return self._stage.allows(tokens)

    @_as_request_error()
    def fixed_tokens(self) -> list[int]:
        return self._stage.fixed_tokens()

    @_as_request_error()
    def advance(self, token: int) -> None:
        if not self._plan.is_structured:
            self._record(self._decoder.decode(self._vocabulary.tokens[token]))
        if token in self._vocabulary.end_tokens and self._stage is not self._free:
            self._stages = self._unconstrained()  # only `ignore_eos` goes on from here
            self._stage = next(self._stages)
        elif self._stage.advance(token):
            self._stage = next(self._stages)

    def _record(self, text: str) -> None:
        if self._feeds_parser:
            self._parser.scan(text)
        self._recent = (self._recent + text)[-RECENT:]
        self._has_closed_reasoning |= f"\n{THINK_CLOSE}" in self._recent
        self._has_called |= self._parser.has_call

    def _allowed_in(self, stage: Stage) -> Allowed:
        mask, enabled, only_if_top = stage.next_mask()
        spans = [any(span is one for one in enabled) for span in self.spans]
        return Allowed(mask, spans, only_if_top)

    def _lookahead_in(self, stage: GrammarStage, tokens: Sequence[int]) -> list[Allowed]:
        masks, was_recoverable = [], self._was_recoverable
        # A grammar may fail on a draft that the model would not have written.
        with contextlib.suppress(GrammarError):
            for token in tokens:
                if token in self._vocabulary.end_tokens or not stage.allows([token]):
                    break
                if stage.advance(token) or stage.fixed_tokens():
                    break
                masks.append(self._allowed_in(stage))
        self._was_recoverable = was_recoverable
        return masks

    def _count_plain_text(self, tokens: Sequence[int]) -> int:
        """How many of the tokens can neither open a call, nor end the reasoning or the turn."""
        is_settled = self._parser.is_settled and not self._free.is_in_marker
        if self._plan.is_single_call or self._plan.is_structured or not is_settled:
            return 0
        marks, pieces = self._marker_bytes, self._vocabulary.tokens
        is_plain = (token < len(pieces) and marks.isdisjoint(pieces[token]) for token in tokens)
        return sum(itertools.takewhile(bool, is_plain))

    def _structured_turn(self) -> _Stages[None]:
        """Reasoning, and then calls or an answer, with grammars all the way."""
        plan, headers = self._plan, self._plan.headers
        if plan.reasoning == "ahead":
            yield FixedStage(self._vocabulary(f"{THINK_OPEN}\n"))
        if plan.reasoning != "none":
            yield self._match([plan.compiler.reasoning], spans=self._reasoning_spans)
            yield FixedStage(self._vocabulary(AFTER_REASONING))
        stage = self._match(plan.starts, "" if plan.must_call else plan.prefix)
        yield from stage.run()
        while headers and stage.matched is not plan.answer:
            if not (yield from self._block(headers, stage.text)):
                yield from self._unconstrained()
            if headers.further is None or self._syntax.link:
                break
            following = [headers.further, *filter(None, [self._stop_after_call])]
            stage = self._match(following, may_end=lambda stage: not stage.data)
            yield stage
            if stage.matched is self._stop_after_call:
                break
        yield FixedStage(self._end)

    def _free_turn(self) -> _Stages[None]:
        """Free text, with a grammar for each call that the model chooses to open."""
        headers, parser, last_tried = self._plan.headers, self._parser, None
        while not (self._plan.is_single_call and self._has_called):
            start, held = parser.length - parser.undecided, parser.undecided
            prefix = self._recent[-held:] if 0 < held <= len(self._recent) else ""
            if headers and prefix and start != last_tried and self._opens_call(prefix):
                last_tried = start
                grammars = [headers.first, headers.prose]
                stage = self._match(grammars, prefix, early_exit=headers.prose)
                yield from stage.run()
                if stage.matched is headers.first and (yield from self._block(headers, stage.text)):
                    self._has_called = True
            else:
                is_thinking = parser.in_reasoning and not self._has_closed_reasoning
                self._free.spans = [self._at_budget] * is_thinking
                yield self._free
        yield FixedStage(self._end)

    def _block(self, headers: HeaderGrammars, header: str) -> _Stages[bool]:
        """The calls of one block, after its first header. False if a tool has no grammar."""
        link, opener = self._syntax.link, self._syntax.dialect.opener
        while True:
            name = self._name_in(header)
            if name in self._plan.inputs:
                yield from self._custom_input(self._plan.inputs[name])
                return True
            if name not in self._plan.arguments:
                return False
            self._was_recoverable = False
            stage = self._match(
                [self._plan.arguments[name]],
                spans=self._closing_spans,
                may_end=functools.partial(self._is_recoverable, name),
                only_if_top=self._restart_token,
            )
            yield stage
            if headers.restarted and stage.ends_with(opener):
                stage = self._match([headers.restarted], opener)
            elif headers.further and link and stage.ends_with(link):
                stage = self._match([headers.further])
            else:
                return True
            yield stage
            header = stage.text

    def _custom_input(self, grammar: Matcher) -> _Stages[None]:
        vocabulary = self._vocabulary
        before, after = self._syntax.around_text(INPUT)
        text: XmlInputStage | JsonInputStage = XmlInputStage(vocabulary, grammar)
        if self._syntax.dialect.body == "json":
            before = before.removesuffix(JsonInputStage.OPENING)
            text = JsonInputStage(vocabulary, grammar, after)
        yield FixedStage(vocabulary(before))
        yield text
        if rest := after[len(text.closed) :]:
            yield FixedStage(vocabulary(rest))

    def _unconstrained(self) -> _Stages[None]:
        self._free.spans = []
        while True:
            yield self._free

    def _opens_call(self, text: str) -> bool:
        if text.startswith(OPEN_FUNCTION):  # a sentence can begin with this too
            return OPEN_FUNCTION in self._syntax.headers and text.endswith(">\n")
        return text.startswith(tuple(self._syntax.headers))

    def _name_in(self, header: str) -> str:
        syntax, tools, header = self._syntax, self._plan.tools, header.lstrip()
        leads = map(str.lstrip, [*syntax.headers.values(), syntax.next_header])
        named = next(header.removeprefix(lead) for lead in leads if header.startswith(lead))
        escaped = (name for name in tools.names if syntax.named(name) == named)
        return tools.resolve(named.removesuffix(syntax.after_name)) or next(escaped, "")

    def _reasoning_spans(self, stage: GrammarStage) -> list[Span]:
        spans = [self._at_budget, self._instead_of_stop]
        if self._plan.headers:
            line = stage.last_line().lstrip()
            spans += [self._instead_of_opener] * (not line and len(self._opener) == 1)
            spans += [self._after_spelled_opener] * line.startswith(tuple(self._syntax.headers))
        return spans

    def _closing_spans(self, stage: GrammarStage) -> list[Span]:
        """The closers that may replace an early end token. A number may be unfinished."""
        is_in_number = stage.data[-1:].isdigit()
        return [] if is_in_number else [one for one in self._closers if stage.allows(one.tokens)]

    def _restart_token(self, stage: GrammarStage) -> int:
        """The opener, between parameters. A model that was only kept from closing must not draw it.

        Inside a value it is text, and only there can the same text follow it.
        """
        token = self._plan.restart_token
        if token is None or not stage.allows([token]) or stage.allows([token, token]):
            return -1
        return token

    def _is_recoverable(self, name: str, stage: GrammarStage) -> bool:
        """Whether the turn may end here: the call lost an inner closer, but can be repaired."""
        plan, dialect = self._plan, self._syntax.dialect
        if dialect.body != "xml" or not stage.ends_with(self._syntax.ending):
            # A free reply may go on after such a call, and must still be able to end.
            return self._was_recoverable and not plan.is_structured
        text = dialect.begin_call(name) + stage.text
        parsed = parse(text, plan.tools, dialect, constrained="calls")
        is_valid = all(
            call.arguments.keys() <= plan.tools.schema(call.name).properties
            and not plan.tools.breach(call)
            for call in parsed.calls
        )
        fits_turn = not parsed.content and (len(parsed.calls) == 1 or not plan.is_single_call)
        is_whole = bool(parsed.calls) and is_valid and fits_turn
        self._was_recoverable |= is_whole
        return is_whole or (self._was_recoverable and not plan.is_structured)
