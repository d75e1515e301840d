"""All the state of one request, from `submit` until it ends."""

import hashlib
import itertools
import logging
import math
import secrets
from array import array
from collections.abc import Collection, Iterable, Sequence
from concurrent.futures import Future
from typing import Any

from callwright.sampling.spans import Span
from callwright.serve.engine.bans import BanningMatcher
from callwright.serve.engine.constraint import ConstraintState
from callwright.serve.engine.images import PlacedImage
from callwright.serve.engine.output import OutputProcessor
from callwright.serve.engine.request import Output, Request, ScoredToken
from callwright.serve.engine.speculative.ngram_proposer import NgramProposer
from callwright.serve.errors import GenerationError, RequestError
from callwright.serve.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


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
    ) -> None:
        self.id, self.request = request_id, request
        self.tokens = list(request.prompt)  # the prompt, then the output
        wanted = max_context if request.max_tokens is None else request.max_tokens
        self.max_length = min(len(self.tokens) + wanted, max_context)
        self.images: Sequence[PlacedImage] = ()
        self.image_features: dict[int, Future[Any]] = {}  # by start, until the model has read them
        self.constraint = ConstraintState(None, ())
        self.error: Exception | None = None
        self._end_tokens = () if request.ignore_eos else end_tokens
        self._output = OutputProcessor(request_id, request, tokenizer, self._end_tokens)
        if self.max_length <= len(self.tokens):  # the request only reads its prompt
            self._output.finish_reason = "length"

        # The scheduler keeps these.
        self.computed = 0  # how many of the tokens are in the cache
        self.cached_tokens: int | None = None  # the prefix cache's hit, on first admission
        self.slot = -1  # while it runs, its row in the per-request arrays on the device
        self.pages = array("i")
        self.page_hashes: list[bytes] = []
        self.salt = hashlib.sha256(request.cache_salt.encode(errors="surrogatepass")).digest()
        self.boundaries = set(request.boundaries or [len(self.tokens) - 1])
        self.rolling_snapshots: dict[bool, bytes] = {}

        # The sampler keeps these.
        self.seed = secrets.randbits(64) if request.sampling.seed is None else request.sampling.seed
        self.saved_sampler_row: Any = None  # while it is preempted
        self.unobserved: list[int] = []  # injected tokens that its sampler row has not seen
        self.score_from = 0 if request.prompt_logprobs else None
        """The first position whose next token still needs a log-probability, if there is one."""

        # Speculative decoding keeps these.
        self.ngram_proposer = NgramProposer()
        self.mtp_drafts: list[int] = []
        self.replay_count = 0  # accepted draft tokens that recurrent state has not taken in yet

    @property
    def is_generating(self) -> bool:
        return not self._output.finish_reason and not self.error

    @property
    def max_drafts(self) -> int:
        """How many draft tokens may follow the next sampled token."""
        if not self.is_generating or self.score_from is not None:
            return 0
        return self.max_length - len(self.tokens) - 1

    def start(self, spans: Sequence[Span], vocabulary_size: int) -> None:
        """Start the constraint. Any text that it opens with is prefilled along with the prompt."""
        request, room = self.request, self.max_length - len(self.tokens)
        matcher = request.constraint(room) if request.constraint else None
        if request.min_tokens or request.bad_words:
            matcher = BanningMatcher(matcher, request, self._end_tokens, vocabulary_size)
        self.constraint = ConstraintState(matcher, spans)
        self._jump_forward()

    def fail(self, error: Exception) -> None:
        """End this request, and no other."""
        logger.warning("A request failed: %r", error)
        self.error = error

    def append_sampled(self, token: ScoredToken, rest_of_span: Sequence[int]) -> None:
        if math.isnan(token.logprob):
            raise GenerationError("the logits are not finite, or leave no token to draw")
        if self.is_generating:
            self._append(token)
            if rest_of_span:
                self._inject(rest_of_span)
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
            )
        scored = len(self.tokens) if self.score_from is None else self.score_from + 1
        return self._output.take(scored, self.cached_tokens or 0)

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
            if self.request.logprobs and self.score_from is None:
                self.score_from = len(self.tokens) - 1
            self._append(ScoredToken(token, math.nan, is_forced=True))
        return len(self.tokens) > before

    def _append(self, token: ScoredToken) -> None:
        self.tokens.append(token.token)
        self._output.append(token, is_at_limit=len(self.tokens) == self.max_length)
        if token.is_forced:
            self.unobserved.append(token.token)
        if self.constraint.matcher:
            self.constraint.matcher.advance(token.token)
