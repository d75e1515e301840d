"""Leads one reply through its parts: reasoning, free text, calls, or an answer.

The course of a turn is written as a generator that yields a stage and resumes when the stage is
over. The sampler's mask, its spans and the text to inject all come from the current stage.
"""

import contextlib
import functools
import itertools
from collections.abc import Generator, Iterator, Sequence
from typing import TypeVar

from callwright.sampling.grammar import GrammarError, Matcher
from callwright.sampling.spans import FOREVER, AtBudget, InsteadOfEnd, InsteadOfToken, Span
from callwright.serve.chat.conversation import INPUT
from callwright.serve.constraints.embedded import JsonText, XmlText
from callwright.serve.constraints.plan import CallHeads, ConstraintPlan
from callwright.serve.constraints.stages import Fixed, Following, Free, Stage
from callwright.serve.engine.constraint import Allowed
from callwright.serve.errors import RequestError
from callwright.toolcalls.events import Call
from callwright.toolcalls.parser.readers.xml_exact import OPEN_FUNCTION
from callwright.toolcalls.parser.streaming import AFTER_REASONING, Parser, parse
from callwright.toolcalls.parser.tags import THINK_CLOSE, THINK_OPEN

_T = TypeVar("_T")
_Course = Generator[Stage, None, _T]


@contextlib.contextmanager
def _blaming_request() -> Iterator[None]:
    try:
        yield
    except GrammarError as error:
        raise RequestError(
            f"the request's grammar or schema cannot be followed: {error}"
        ) from error


class TurnMatcher:
    def __init__(self, plan: ConstraintPlan, max_tokens: int) -> None:
        self._plan, self._layout = plan, plan.grammars.layout
        self._vocabulary = vocabulary = plan.grammars.vocabulary
        self._follow = functools.partial(Following, vocabulary)
        self._end = [vocabulary.end_tokens[0]]
        self._opener = vocabulary(self._layout.dialect.opener)

        closing = vocabulary(f"\n{THINK_CLOSE}" + AFTER_REASONING * (not plan.is_governed))
        budget = plan.budget(max_tokens)
        self._at_budget = Span(closing, AtBudget(FOREVER if budget is None else budget))
        self._instead_of_stop = Span(closing, InsteadOfEnd())
        self._instead_of_opener = Span(closing, InsteadOfToken(self._opener[0]))
        self._after_spelled_opener = Span(closing, AtBudget(0))
        self._closers = [
            Span(vocabulary(text) + self._end, InsteadOfEnd(), times=FOREVER)
            for text in (self._layout.closers if plan.arguments else [])
        ]
        self.spans: Sequence[Span] = [
            self._at_budget,
            self._instead_of_stop,
            self._instead_of_opener,
            self._after_spelled_opener,
            *self._closers,
        ]

        # A twin of the reply's parser, so that the two agree on what is quoted or reasoned.
        self._parser = None if plan.is_governed else plan.new_parser()
        self._free = Free(vocabulary, self._opener if plan.must_not_call else [], plan.begun)
        self._marks = {*b"<>", *(head.encode()[0] for head in self._layout.heads)}
        self._has_called = self._seemed_whole = False
        self._course = self._free_turn(self._parser) if self._parser else self._governed_turn()
        self._stage = next(self._course)

    @_blaming_request()
    def allowed(self) -> Allowed:
        return self._allowed_in(self._stage)

    def preview(self, tokens: Sequence[int]) -> list[Allowed]:
        """The course cannot be copied, so this goes only as far as the stage is sure to last."""
        if isinstance(self._stage, Following):
            return self._preview_in(self._stage.copy(), tokens)
        if self._stage is self._free:
            return [self.allowed()] * self._plain_prose(tokens)
        return []

    @_blaming_request()
    def allows(self, tokens: Sequence[int]) -> bool:
        return self._stage.allows(tokens)

    @_blaming_request()
    def fixed_tokens(self) -> list[int]:
        return self._stage.fixed_tokens()

    @_blaming_request()
    def advance(self, token: int) -> None:
        if self._parser:
            events = self._parser.feed(self._free.record(token))
            self._has_called |= any(isinstance(event, Call) for event in events)
        if token in self._vocabulary.end_tokens and self._stage is not self._free:
            self._course = self._anything()  # only `ignore_eos` goes on from here
            self._stage = next(self._course)
        elif self._stage.advance(token):
            self._stage = next(self._course)

    def _allowed_in(self, stage: Stage) -> Allowed:
        mask, enabled = stage.offer()
        return Allowed(mask, [any(span is one for one in enabled) for span in self.spans])

    def _preview_in(self, stage: Following, tokens: Sequence[int]) -> list[Allowed]:
        offers, seemed_whole = [], self._seemed_whole
        # A grammar may fail on a draft that the model would not have written.
        with contextlib.suppress(GrammarError):
            for token in tokens:
                is_end = token in self._vocabulary.end_tokens
                if (
                    is_end
                    or not stage.allows([token])
                    or stage.advance(token)
                    or stage.fixed_tokens()
                ):
                    break
                offers.append(self._allowed_in(stage))
        self._seemed_whole = seemed_whole
        return offers

    def _plain_prose(self, tokens: Sequence[int]) -> int:
        """How many of the tokens can neither open a call, nor end the reasoning or the turn."""
        if self._plan.is_single_call or not (self._parser and self._parser.is_settled):
            return 0
        marks, pieces = self._marks, self._vocabulary.tokens
        is_plain = (token < len(pieces) and marks.isdisjoint(pieces[token]) for token in tokens)
        return sum(itertools.takewhile(bool, is_plain))

    def _governed_turn(self) -> _Course[None]:
        plan, heads = self._plan, self._plan.heads
        if plan.reasoning == "ahead":
            yield Fixed(self._vocabulary(f"{THINK_OPEN}\n"))
        if plan.reasoning != "none":
            yield self._follow([plan.grammars.reasoning], spans=self._reasoning_spans)
            yield Fixed(self._vocabulary(AFTER_REASONING))
        stage = self._follow(plan.starts, "" if plan.must_call else plan.begun)
        yield from stage.run()
        while heads and stage.winner is not plan.answer:
            if not (yield from self._block(heads, stage.text)):
                yield from self._anything()
            if heads.further is None or self._layout.link:
                break
            stage = self._follow([heads.further], may_end=lambda stage: not stage.data)
            yield stage
        yield Fixed(self._end)

    def _free_turn(self, parser: Parser) -> _Course[None]:
        heads, free = self._plan.heads, self._free
        last_tried = None
        while not (self._plan.is_single_call and self._has_called):
            begun, place = free.tail(parser.undecided), free.length - parser.undecided
            if heads and place != last_tried and self._opens_call(begun):
                last_tried = place
                stage = self._follow([heads.first, heads.prose], begun, way_out=heads.prose)
                yield from stage.run()
                if stage.winner is heads.first and (yield from self._block(heads, stage.text)):
                    self._has_called = True
            else:
                is_thinking = parser.in_reasoning and not free.has_closed_reasoning
                free.spans = [self._at_budget] * is_thinking
                yield free
        yield Fixed(self._end)

    def _block(self, heads: CallHeads, head: str) -> _Course[bool]:
        """Follow a block's calls, from its first head. False if one has no grammar to follow."""
        link = self._layout.link
        while True:
            name = self._name_in(head)
            if name in self._plan.inputs:
                yield from self._custom_input(self._plan.inputs[name])
                return True
            if name not in self._plan.arguments:
                return False
            self._seemed_whole = False
            stage = self._follow(
                [self._plan.arguments[name]],
                spans=self._closing_spans,
                may_end=functools.partial(self._is_recoverable, name),
            )
            yield stage
            if not (heads.further and link and stage.ends_with(link)):
                return True
            stage = self._follow([heads.further])
            yield stage
            head = stage.text

    def _custom_input(self, grammar: Matcher) -> _Course[None]:
        vocabulary = self._vocabulary
        before, after = self._layout.around_text(INPUT)
        text: XmlText | JsonText = XmlText(vocabulary, grammar)
        if self._layout.dialect.body == "json":
            before, text = (
                before.removesuffix(JsonText.OPENING),
                JsonText(vocabulary, grammar, after),
            )
        yield Fixed(vocabulary(before))
        yield text
        if rest := after[len(text.closed) :]:
            yield Fixed(vocabulary(rest))

    def _anything(self) -> _Course[None]:
        self._free.spans = []
        while True:
            yield self._free

    def _opens_call(self, text: str) -> bool:
        if text.startswith(OPEN_FUNCTION):  # a sentence can begin so too
            return OPEN_FUNCTION in self._layout.heads and text.endswith(">\n")
        return text.startswith(tuple(self._layout.heads))

    def _name_in(self, head: str) -> str:
        layout, tools, head = self._layout, self._plan.tools, head.lstrip()
        leads = map(str.lstrip, [*layout.heads.values(), layout.next_head])
        named = next(head.removeprefix(lead) for lead in leads if head.startswith(lead))
        escaped = (name for name in tools.names if layout.named(name) == named)
        return tools.resolve(named.removesuffix(layout.after_name)) or next(escaped, "")

    def _reasoning_spans(self, stage: Following) -> list[Span]:
        spans = [self._at_budget, self._instead_of_stop]
        if self._plan.heads:
            line = stage.last_line().lstrip()
            spans += [self._instead_of_opener] * (not line and len(self._opener) == 1)
            spans += [self._after_spelled_opener] * line.startswith(tuple(self._layout.heads))
        return spans

    def _closing_spans(self, stage: Following) -> list[Span]:
        is_in_number = stage.data[-1:].isdigit()
        return [] if is_in_number else [one for one in self._closers if stage.allows(one.tokens)]

    def _is_recoverable(self, name: str, stage: Following) -> bool:
        """Whether a call that lost an inner closer, and so seems to be in a value, is whole."""
        plan, dialect = self._plan, self._layout.dialect
        if dialect.body != "xml" or not stage.ends_with(self._layout.ending):
            # A free reply may go on after such a call, and must still be able to end.
            return self._seemed_whole and not plan.is_governed
        parsed = parse(
            dialect.begin_call(name) + stage.text, plan.tools, dialect, constrained="calls"
        )
        is_valid = all(
            call.arguments.keys() <= plan.tools.schema(call.name).properties
            and not plan.tools.breach(call)
            for call in parsed.calls
        )
        fits_turn = not parsed.content and (len(parsed.calls) == 1 or not plan.is_single_call)
        is_whole = bool(parsed.calls) and is_valid and fits_turn
        self._seemed_whole |= is_whole
        return is_whole or (self._seemed_whole and not plan.is_governed)
