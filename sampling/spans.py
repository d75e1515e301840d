"""Control spans: tokens that the sampler injects when a trigger fires."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from callwright.sampling.errors import RequestError, as_ints, wrong_type

Array = jax.Array | np.ndarray

MAX_SPANS = 16
MAX_SPAN_TOKENS = 64
FOREVER = 2**31 - 1
_NO_TOKEN = -1


@dataclass(frozen=True)
class AtStart:
    """Before the model's first choice."""


@dataclass(frozen=True)
class AtBudget:
    """Once the output has this many tokens."""

    tokens: int


@dataclass(frozen=True)
class AfterToken:
    token: int


@dataclass(frozen=True)
class InsteadOfToken:
    """The model chose this token, and the span takes its place."""

    token: int


@dataclass(frozen=True)
class InsteadOfEnd:
    """The model chose to end the turn, and the span takes the end token's place."""


@dataclass(frozen=True)
class ByProcessor:
    """The processor of this name asked for it, through `Result.span`."""

    name: str


Trigger = AtStart | AtBudget | AfterToken | InsteadOfToken | InsteadOfEnd | ByProcessor


@dataclass(frozen=True)
class Span:
    """If several spans could fire, the first does. One that a constraint forbids does not fire."""

    tokens: Sequence[int]
    trigger: Trigger
    times: int = field(default=1, kw_only=True)
    before: int = field(default=FOREVER, kw_only=True)
    """It fires only while the output has fewer tokens than this."""

    def __post_init__(self) -> None:
        if not isinstance(self.trigger, Trigger):
            raise wrong_type("spans", "given a trigger, such as AtStart()", self.trigger)
        numbers = () if isinstance(self.trigger, ByProcessor) else vars(self.trigger).values()
        as_ints("spans", [self.times, self.before, *numbers])
        if not 0 < (length := len(as_ints("spans", self.tokens))) <= MAX_SPAN_TOKENS:
            message = f"spans have 1 to {MAX_SPAN_TOKENS} tokens, not {length}"
            raise RequestError(message, param="spans")


class SpanTable(NamedTuple):
    """Each field is [rows, MAX_SPANS]. An unused entry has `times` 0."""

    tokens: Array  # [rows, MAX_SPANS, MAX_SPAN_TOKENS]
    length: Array
    times: Array
    earliest: Array
    before: Array
    after: Array
    instead_of: Array
    instead_of_end: Array
    only_at_start: Array


class SpanState(NamedTuple):
    fired: Array  # [rows, MAX_SPANS] how many times
    is_due: Array  # [rows, MAX_SPANS] its `after` token has come since the last choice
    has_begun: Array  # [rows]


def make_span_table(spans: Sequence[Span]) -> SpanTable:
    """One row."""
    if len(spans) > MAX_SPANS:
        raise ValueError(f"a request can have at most {MAX_SPANS} spans, not {len(spans)}")

    def column(values: Sequence[int], spare: int = 0) -> np.ndarray:
        padded = [*values, *[spare] * (MAX_SPANS - len(values))]
        return np.array([[max(_NO_TOKEN, min(int(value), FOREVER)) for value in padded]], np.int32)

    tokens = np.zeros((1, MAX_SPANS, MAX_SPAN_TOKENS), np.int32)
    for index, span in enumerate(spans):
        tokens[0, index, : len(span.tokens)] = span.tokens
    triggers = [span.trigger for span in spans]
    return SpanTable(
        tokens=tokens,
        length=column([len(span.tokens) for span in spans]),
        times=column([span.times for span in spans]),
        earliest=column([t.tokens if isinstance(t, AtBudget) else 0 for t in triggers]),
        before=column([span.before for span in spans]),
        after=column([t.token if isinstance(t, AfterToken) else _NO_TOKEN for t in triggers]),
        instead_of=column(
            [t.token if isinstance(t, InsteadOfToken) else _NO_TOKEN for t in triggers]
        ),
        instead_of_end=column([isinstance(t, InsteadOfEnd) for t in triggers]) > 0,
        only_at_start=column([isinstance(t, AtStart) for t in triggers]) > 0,
    )


def make_span_state() -> SpanState:
    shape = (1, MAX_SPANS)
    return SpanState(np.zeros(shape, np.int32), np.zeros(shape, bool), np.zeros(1, bool))


def fire(
    table: SpanTable,
    state: SpanState,
    allowed: Array,  # [rows, MAX_SPANS]
    step: Array,  # [rows]
    drawn: jax.Array,  # [rows]
    is_end: jax.Array,  # [rows]
) -> tuple[jax.Array, SpanState]:
    """The span that fires in each row, or -1, given the token that the row drew."""
    step = step[:, None]
    fires = (
        allowed
        & (state.fired < table.times)
        & (table.earliest <= step)
        & (step < table.before)
        & ((table.after == _NO_TOKEN) | state.is_due)
        & ((table.instead_of == _NO_TOKEN) | (table.instead_of == drawn[:, None]))
        & (~table.instead_of_end | is_end[:, None])
        & ~(table.only_at_start & state.has_begun[:, None])
    )
    index = jnp.where(fires.any(-1), jnp.argmax(fires, -1), -1)
    fired = state.fired + (index[:, None] == jnp.arange(MAX_SPANS))
    return index, SpanState(fired, jnp.zeros_like(fires), jnp.ones_like(is_end))
