"""What goes into the engine, and what comes out."""

import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, get_args

import numpy as np

from callwright.sampling.context import Phase
from callwright.sampling.errors import RequestError, as_int, as_ints, wrong_type
from callwright.sampling.logprobs import Logprobs
from callwright.sampling.params import SamplingParams
from callwright.serve.engine.constraint import Constraint
from callwright.serve.engine.detokenizer import StopStrings
from callwright.serve.engine.images import Image

FinishReason = Literal["stop", "length", "error"]
Returned = Literal["logits", "hidden", "routed_experts"]


class ReplyParser(Protocol):
    """Reads one reply's text as it is generated. The engine passes its events on unread."""

    def stop_at(self, stops: StopStrings) -> None:
        """The parser applies the stop strings, since it knows which text is the answer."""

    def may_stop_at(self, text: str) -> bool:
        """Whether a stop token with this text may end the reply here."""

    def scan(self, text: str) -> list[Any]: ...

    def scan_end(self, is_at_limit: bool) -> list[Any]: ...


class PhaseReader(Protocol):
    """Follows one reply, and says where in it the next token will stand."""

    @property
    def phase(self) -> Phase: ...

    def push(self, data: bytes) -> None: ...


@dataclass(frozen=True, eq=False)
class Steering:
    """A vector that is added to the residual stream after one layer, at every token."""

    layer: int
    vector: Any
    """[hidden size]."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "layer", _count("steering", self.layer))
        try:
            with np.errstate(over="ignore"):
                vector = np.array(self.vector, np.float32)
        except (TypeError, ValueError, OverflowError):
            vector = np.array(np.nan)
        if vector.ndim != 1 or not np.isfinite(vector).all():
            raise RequestError("steering needs a vector of finite numbers", param="steering")
        object.__setattr__(self, "vector", vector)


@dataclass(frozen=True)
class Request:
    prompt: Sequence[int]
    sampling: SamplingParams = field(default_factory=SamplingParams, kw_only=True)
    max_tokens: int | None = field(default=None, kw_only=True)
    """None, or more than fits, runs to the end of the context. 0 only reads the prompt."""
    stop: Sequence[str] = field(default=(), kw_only=True)
    stop_token_ids: Sequence[int] = field(default=(), kw_only=True)
    """Each ends the reply, and its text is left out."""
    min_tokens: int = field(default=0, kw_only=True)
    """Until the reply has this many tokens, no end token, stop token or stop string ends it."""
    bad_words: Sequence[Sequence[int]] = field(default=(), kw_only=True)
    """Sequences of tokens that the reply must not hold."""
    ignore_eos: bool = field(default=False, kw_only=True)
    constraint: Constraint | None = field(default=None, kw_only=True)
    """From `PromptBuilder`."""
    parser: ReplyParser | None = field(default=None, kw_only=True)
    """For the server's own use. A parser has state, so such a request can run only once."""
    images: Sequence[Image] = field(default=(), kw_only=True)
    """In order. The prompt has a run of image tokens for each."""
    boundaries: Sequence[int] = field(default=(), kw_only=True)
    """Where later prompts may part from this one; by default, its end. A model with recurrent state
    can reuse a prefix only up to a place where that state was kept."""
    cache_salt: str = field(default="", kw_only=True)
    """Only requests with the same salt reuse each other's prefixes."""
    logprobs: bool = field(default=True, kw_only=True)
    """False saves scoring the injected tokens, whose log-probabilities are then NaN."""
    top_logprobs: int = field(default=0, kw_only=True)
    """How many of the likeliest tokens to report at each position."""
    prompt_logprobs: bool = field(default=False, kw_only=True)
    """Also score the prompt. All of it then runs through the model, cached or not."""
    scored_from: int = field(default=1, kw_only=True)
    """With `prompt_logprobs`, the first token of the prompt to score."""
    returns: Collection[Returned] = field(default=(), kw_only=True)
    """The arrays of `Output` that are wanted."""
    hidden_layer: int = field(default=-1, kw_only=True)
    """The layer whose output is returned as `hidden`. -1 is after the final norm."""
    adapter: str | None = field(default=None, kw_only=True)
    """The name of a loaded LoRA adapter."""
    steering: Steering | None = field(default=None, kw_only=True)
    coupled: Sequence["Request"] = field(default=(), kw_only=True)
    """These are given this request's tokens, and its processors see their logits."""
    stepwise: bool = field(default=False, kw_only=True)
    """Each draw is only proposed, and the request waits for `Engine.extend`."""
    priority: int = field(default=0, kw_only=True)
    """Of one client's requests, those with a lower number run first, and preempt the others."""
    client: str = field(default="", kw_only=True)
    """Clients get equal shares of the batch, and share no cached prefix."""
    phases: Callable[[], PhaseReader] | None = field(default=None, kw_only=True, repr=False)
    """From `PromptBuilder`. Without it, a processor sees every reply as prose."""

    def __post_init__(self) -> None:
        """Make every value plain Python, so that no later step meets a type that it cannot use."""
        for name, convert in _CONVERTERS.items():
            value, default = getattr(self, name), getattr(Request, name, None)
            is_unset = (value is None or value is default) and name != "prompt"
            object.__setattr__(self, name, default if is_unset else convert(name, value))
        if self.sampling is None:
            object.__setattr__(self, "sampling", SamplingParams())
        if not isinstance(self.sampling, SamplingParams):
            raise wrong_type("sampling", "a SamplingParams", self.sampling)
        if self.constraint is not None and not callable(self.constraint):
            raise wrong_type("constraint", "the `constraint` of a Prompt", self.constraint)
        if not isinstance(self.steering, Steering | None):
            raise wrong_type("steering", "a Steering", self.steering)
        if not self.prompt:
            raise RequestError("the prompt is empty", param="prompt")


def _count(name: str, value: Any) -> int:
    if (count := as_int(name, value)) < 0:
        raise RequestError(f"{name} must not be negative", param=name)
    return count


def _text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise wrong_type(name, "a string", value)
    return value


def _list_of(kind: type, name: str, values: Any) -> list[Any]:
    items = list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [None]
    if not all(isinstance(item, kind) and item != "" for item in items):
        wanted = "strings, none of them empty" if kind is str else kind.__name__
        raise RequestError(f"{name} must be a list of {wanted}", param=name)
    return items


def _token_lists(name: str, values: Any) -> list[list[int]]:
    if not isinstance(values, Iterable):
        raise wrong_type(name, "a sequence of token sequences", values)
    return [tokens for one in values if (tokens := as_ints(name, one))]


def _returned(name: str, values: Any) -> frozenset[str]:
    names = frozenset(_list_of(str, name, [values] if isinstance(values, str) else values))
    if not names.issubset(known := get_args(Returned)):
        raise RequestError(f"{name} may have only {', '.join(known)}", param=name)
    return names


_CONVERTERS: dict[str, Callable[[str, Any], Any]] = {
    **dict.fromkeys(("prompt", "stop_token_ids", "boundaries"), as_ints),
    **dict.fromkeys(("max_tokens", "min_tokens", "top_logprobs", "scored_from"), _count),
    "stop": functools.partial(_list_of, str),
    "images": functools.partial(_list_of, Image),
    "bad_words": _token_lists,
    **dict.fromkeys(("cache_salt", "adapter", "client"), _text),
    **dict.fromkeys(("hidden_layer", "priority"), as_int),
    "returns": _returned,
    "coupled": functools.partial(_list_of, Request),
}


@dataclass(frozen=True)
class ScoredToken:
    token: int
    logprob: float
    top: tuple[tuple[int, float], ...] = ()
    """The likeliest tokens at this position, with their log-probabilities."""
    is_forced: bool = False
    """A span or a constraint injected it, in place of a draw."""
    sampled_logprob: float | None = None
    """After the mask, processors, temperature and truncation. 0 if forced; None in a prompt."""
    values: Mapping[str, float] = field(default_factory=dict, hash=False)
    """What processors emitted with it, as `processor.name`."""


@dataclass(frozen=True, kw_only=True)
class Output:
    """A piece of one request's result. `fold` joins the pieces into the whole."""

    request_id: int
    text: str = ""
    tokens: tuple[ScoredToken, ...] = ()
    events: tuple[Any, ...] = ()
    """What the request's `parser` found in the text."""
    prompt_scores: tuple[ScoredToken, ...] = ()
    """With `prompt_logprobs`, the first piece scores every prompt token but the first."""
    cached_tokens: int = 0
    finish_reason: FinishReason | None = None
    stop_string: str | None = None
    """The stop string that ended the text, if one did."""
    error: str | None = None
    refusal: RequestError | None = None
    """Beside `error`, if the request itself was at fault, as when its grammar leads nowhere."""
    proposal: ScoredToken | None = None
    """A stepwise request's draw. Its `top` has only tokens that are allowed."""
    weights_version: str = "0"
    token_versions: tuple[str, ...] = ()
    """The weights that gave each of `tokens`. They differ if an update paused the request."""
    started_at: float | None = field(default=None, compare=False)
    """When the request left the queue, by `time.monotonic`."""
    logits: np.ndarray | None = field(default=None, compare=False)
    """[tokens, vocabulary], from those that precede the first token that is scored or drawn."""
    hidden: np.ndarray | None = field(default=None, compare=False)
    """[tokens, hidden size], for the prompt and for each output token but the last."""
    routed_experts: np.ndarray | None = field(default=None, compare=False)
    """[the same tokens, layers that have experts, top-k]."""

    @property
    def token_ids(self) -> list[int]:
        return [one.token for one in self.tokens]


def scored_tokens(
    tokens: np.ndarray, logprobs: Logprobs, top: int, *more_fields: np.ndarray
) -> list[ScoredToken]:
    """From arrays on the host, with a row for each token."""
    alternatives: Iterable[tuple[tuple[int, float], ...]] = itertools.repeat(())
    if top:
        columns = logprobs.top_tokens[:, :top].tolist(), logprobs.top_values[:, :top].tolist()
        alternatives = map(tuple, map(zip, *columns))
    scores = tokens.tolist(), logprobs.chosen.tolist()
    return list(map(ScoredToken, *scores, alternatives, *(one.tolist() for one in more_fields)))


def fold(pieces: Sequence[Output]) -> Output:
    def joined(name: str) -> Any:
        arrays = [one for piece in pieces if (one := getattr(piece, name)) is not None]
        return np.concatenate(arrays) if arrays else None

    return Output(
        request_id=pieces[0].request_id,
        text="".join(piece.text for piece in pieces),
        tokens=tuple(token for piece in pieces for token in piece.tokens),
        events=tuple(event for piece in pieces for event in piece.events),
        prompt_scores=pieces[0].prompt_scores,
        cached_tokens=pieces[0].cached_tokens,
        started_at=pieces[0].started_at,
        finish_reason=pieces[-1].finish_reason,
        stop_string=pieces[-1].stop_string,
        error=pieces[-1].error,
        refusal=pieces[-1].refusal,
        proposal=pieces[-1].proposal,
        weights_version=pieces[-1].weights_version,
        token_versions=tuple(one for piece in pieces for one in piece.token_versions),
        **{name: joined(name) for name in get_args(Returned)},
    )
