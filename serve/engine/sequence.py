"""All the state of one request, from `submit` until it ends."""

import dataclasses
import hashlib
import itertools
import json
import logging
import math
import secrets
from array import array
from collections.abc import Collection, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from callwright.model.batch import NO_LAYER
from callwright.model.layers.lora import NO_ADAPTER
from callwright.sampling.spans import Span
from callwright.serve.engine.bans import BanningMatcher
from callwright.serve.engine.constraint import ConstraintState
from callwright.serve.engine.images import PlacedImage
from callwright.serve.engine.output import OutputProcessor
from callwright.serve.engine.request import Output, Request, ScoredToken
from callwright.serve.engine.speculative.ngram_proposer import NgramProposer
from callwright.serve.engine.trace import Trace
from callwright.serve.errors import GenerationError, RequestError
from callwright.serve.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RequestPlan:
    """What a request's names and processors come to in this engine."""

    spans: Sequence[Span] = ()
    images: Sequence[PlacedImage] = ()
    adapter: int = NO_ADAPTER  # its slot
    tapped_layer: int = NO_LAYER
    is_controlled: bool = False  # whether it needs the steps that take `Controls`
    has_step: bool = False  # whether one of its processors has a `step`
    salt: bytes = b""  # equal for requests whose equal tokens give equal cache entries


class SequenceState:
    """A request's tokens, its place in the cache, its constraint and its output.

    Tokens that a span or a constraint injects are appended at once, with no log-probability. The
    next step runs them through the model as a short prefill, and scores them if the request asks.
    """

    def __init__(
        self,
        request_id: int,
        request: Request,
        max_context: int,
        tokenizer: Tokenizer,
        end_tokens: Collection[int],
        plan: RequestPlan | None = None,
    ) -> None:
        self.id, self.request, self.plan = request_id, request, plan or RequestPlan()
        self.weights_version, self._tokenizer = "0", tokenizer
        self.tokens = list(request.prompt)  # the prompt, then the output
        wanted = max_context if request.max_tokens is None else request.max_tokens
        self.max_length = min(len(self.tokens) + wanted, max_context)
        self.images = self.plan.images
        self.image_features: dict[int, Future[Any]] = {}  # by start, until the model has read them
        self.constraint = ConstraintState(None, ())
        self.error: Exception | None = None
        self._end_tokens = () if request.ignore_eos else end_tokens
        self._output = OutputProcessor(request_id, request, tokenizer, self._end_tokens)
        if self.max_length <= len(self.tokens):  # the request only reads its prompt
            self._output.finish_reason = "length"
        self.trace = Trace(request) if request.returns else None
        self.phases = request.phases() if request.phases and self.plan.has_step else None
        self.proposal: ScoredToken | None = None  # while a stepwise request waits for its token
        self._proposal_version = ""  # of the weights that made it
        self.coupled: list[SequenceState] = []  # these get its tokens, and have its id
        self.leader: SequenceState | None = None  # the one that it is coupled to
        self.twins: dict[SequenceState, int] = {}
        """Sequences that wait to be forked from it, with how many tokens each has in common."""

        # The scheduler keeps these.
        self.computed = 0  # how many of the tokens are in the cache
        self.cached_tokens: int | None = None  # the prefix cache's hit, on first admission
        self.started_at: float | None = None  # and the time of that admission
        self.ticket = 0  # orders the moments at which sequences last began to wait, or to run
        self.rank = 0  # while it runs, the index of its pool
        self.slot = -1  # while it runs, its row in the per-request arrays on the device
        self.pages = array("i")
        self.page_hashes: list[bytes] = []
        owner = json.dumps([request.client, request.cache_salt]).encode()
        self.salt = hashlib.sha256(self.plan.salt + owner).digest()
        self.boundaries = set(request.boundaries or [len(self.tokens) - 1])
        self.rolling_snapshots: dict[bool, bytes] = {}

        # The sampler keeps these.
        self.seed = secrets.randbits(64) if request.sampling.seed is None else request.sampling.seed
        self.saved_sampler_row: Any = None  # while it is preempted
        self.unobserved: list[int] = []  # injected tokens that its sampler row has not seen
        self.score_from = max(request.scored_from - 1, 0) if request.prompt_logprobs else None
        """The first position whose next token still needs a log-probability, if there is one."""

        # Speculative decoding keeps these.
        self.ngram_proposer = NgramProposer()
        self.mtp_drafts: list[int] = []
        self.replay_count = 0  # accepted draft tokens that recurrent state has not taken in yet

    @property
    def is_generating(self) -> bool:
        return not self._output.finish_reason and not self.error

    @property
    def is_caught_up(self) -> bool:
        return self.slot >= 0 and self.computed == len(self.tokens)

    @property
    def group(self) -> list["SequenceState"]:
        """All the sequences of its request."""
        leader = self.leader or self
        return [leader, *leader.coupled]

    @property
    def has_started(self) -> bool:
        return any(one.cached_tokens is not None for one in self.group)

    @property
    def last_read(self) -> int:
        """How many tokens a trace covers. A reply's last one has nothing after it to predict."""
        return len(self.tokens) - (
            not self.is_generating and len(self.tokens) > len(self.request.prompt)
        )

    @property
    def reusable_tokens(self) -> int:
        return self.tokens_reusable_from(None)

    def tokens_reusable_from(self, parent: "SequenceState | None") -> int:
        """Logits are not cached, so the last token runs, as do those to be scored or traced."""
        tokens = len(self.tokens) - 1 if self.score_from is None else self.score_from
        if not self.trace:
            return tokens
        return min([tokens, *self.trace.first_missing(parent.trace if parent else None)])

    @property
    def max_drafts(self) -> int:
        """How many draft tokens may follow the next sampled token."""
        is_watched = self.trace or self.request.stepwise or self.coupled or self.leader
        if not self.is_generating or self.score_from is not None or is_watched:
            return 0
        return self.max_length - len(self.tokens) - 1

    def start(self, spans: Sequence[Span], vocabulary_size: int) -> None:
        """Start the constraint. Any text that it opens with is prefilled along with the prompt."""
        self._start_constraint(spans, vocabulary_size)
        self._jump_forward()

    def start_from(self, parent: "SequenceState", vocabulary_size: int) -> None:
        """Become a copy, by reading the parent's reply: a matcher is a generator, and has none."""
        self._start_constraint(self.plan.spans, vocabulary_size)
        self.max_length, self.weights_version = parent.max_length, parent.weights_version
        for token, version in self._output.continue_from(parent._output):
            self._append(token, version)
        self.unobserved, self.score_from = list(parent.unobserved), parent.score_from
        self.proposal, self.cached_tokens = parent.proposal, parent.cached_tokens
        self.page_hashes, self._proposal_version = [*parent.page_hashes], parent._proposal_version
        if self.trace and parent.trace:
            self.trace.continue_from(parent.trace)

    def fail(self, error: Exception) -> None:
        """End this request, and no other."""
        logger.warning("A request failed: %r", error)
        self.error = error

    def append_sampled(
        self, token: ScoredToken, rest_of_span: Sequence[int], ends: bool = False
    ) -> None:
        """`ends` says that a processor wants these to be the last tokens."""
        if math.isnan(token.logprob):
            raise GenerationError("the logits are not finite, or leave no token to draw")
        if not self.is_generating:
            return
        if ends and (length := len(self.tokens) + 1 + len(rest_of_span)) <= self.max_length:
            self.max_length, self._output.reason_at_limit = length, "stop"
        if self.request.stepwise and not token.is_forced:
            top = (one for one in token.top[: self.request.top_logprobs] if one[1] > -math.inf)
            self.proposal = dataclasses.replace(token, top=tuple(top))
            self._proposal_version = self.weights_version
            return
        self._append(token)
        if rest_of_span:
            self._inject(rest_of_span)
        self._jump_forward()

    def check_extension(self, token: int) -> None:
        if self.proposal is None:
            raise RequestError("only a stepwise request that has made a proposal takes a token")
        is_proposed = token == self.proposal.token or token in dict(self.proposal.top)
        if (
            not is_proposed
            and self.constraint.matcher
            and not self.constraint.matcher.allows([token])
        ):
            raise RequestError(f"the constraint forbids the token {token} here", param="token")

    def extend(self, token: int) -> None:
        """A stepwise request's next token. Only those of the proposal have a log-probability."""
        proposal, self.proposal = self.proposal, None
        assert proposal is not None
        if token != proposal.token:
            logprob = dict(proposal.top).get(token, math.nan)
            proposal = dataclasses.replace(
                proposal, token=token, logprob=logprob, sampled_logprob=None
            )
        self.unobserved.append(token)
        self._append(proposal, self._proposal_version)
        self._jump_forward()

    def verifiable(self, drafts: Sequence[int]) -> list[int]:
        """The draft tokens up to the first that would end the reply."""
        allowed = drafts[: self.max_drafts]
        endings = {*self._end_tokens, *self.request.stop_token_ids}
        return list(itertools.takewhile(lambda token: token not in endings, allowed))

    def take_mtp_drafts(self) -> list[int]:
        drafts, self.mtp_drafts = self.mtp_drafts, []
        return drafts

    def add_scores(self, scores: Iterable[ScoredToken]) -> None:
        """Take the log-probabilities of the tokens after position `score_from`."""
        position = self.score_from or 0
        for score in scores:
            position += 1
            self._output.set_score(position, score)
        self.score_from = position if position < len(self.tokens) - 1 else None

    def report(self) -> Output:
        """The output since the last report, as far as its tokens have their log-probabilities."""
        if error := self.error:
            return Output(
                request_id=self.id,
                finish_reason="error",
                error=str(error) or repr(error),
                refusal=error if isinstance(error, RequestError) else None,
                weights_version=self.weights_version,
            )
        scored = len(self.tokens) if self.score_from is None else self.score_from + 1
        return self._output.take(
            scored,
            cached_tokens=self.cached_tokens or 0,
            started_at=self.started_at,
            proposal=self.proposal,
            weights_version=self.weights_version,
            **self.trace.take() if self.trace else {},
        )

    def _start_constraint(self, spans: Sequence[Span], vocabulary_size: int) -> None:
        request, room = self.request, self.max_length - len(self.tokens)
        matcher = request.constraint(room) if request.constraint else None
        if request.min_tokens or request.bad_words:
            matcher = BanningMatcher(matcher, request, self._end_tokens, vocabulary_size)
        self.constraint = ConstraintState(matcher, spans)

    def _jump_forward(self) -> None:
        """Append the text that the constraint leaves no choice about, with no sampling."""
        matcher = self.constraint.matcher
        while matcher and self.is_generating and self._inject(matcher.fixed_tokens()):
            pass

    def _inject(self, tokens: Sequence[int]) -> bool:
        """Append as many as fit and are allowed, and return whether any were."""
        matcher, before = self.constraint.matcher, len(self.tokens)
        for token in tokens:
            if not self.is_generating or (matcher and not matcher.allows([token])):
                break
            if (self.request.logprobs or self.trace) and self.score_from is None:
                self.score_from = len(self.tokens) - 1
            self._append(ScoredToken(token, math.nan, is_forced=True, sampled_logprob=0.0))
        return len(self.tokens) > before

    def _append(self, token: ScoredToken, version: str | None = None) -> None:
        for one in (self, *self.coupled):
            one.tokens.append(token.token)
        is_at_limit = len(self.tokens) == self.max_length
        self._output.append(token, version or self.weights_version, is_at_limit=is_at_limit)
        if self.phases:
            self.phases.push(self._tokenizer.token_bytes(token.token))
        if token.is_forced:
            self.unobserved.append(token.token)
        if self.constraint.matcher:
            self.constraint.matcher.advance(token.token)
