"""One request's progress: what it has produced, and whether it is done."""

import dataclasses
import hashlib
import itertools
import logging
import math
import secrets
from collections.abc import Collection, Iterable, Sequence

from callwright.sampling.spans import Span
from callwright.serve.engine.constraint import ConstraintState
from callwright.serve.engine.detokenizer import Detokenizer
from callwright.serve.engine.request import FinishReason, Output, Request, ScoredToken
from callwright.serve.engine.scheduler.scheduler import Job
from callwright.serve.engine.speculative.ngram_proposer import NgramProposer
from callwright.serve.errors import GenerationError, RequestError
from callwright.serve.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


class RequestState:
    """Injected tokens join the job at once. The step that reads them scores them, if asked to."""

    def __init__(
        self,
        request_id: int,
        request: Request,
        max_context: int,
        tokenizer: Tokenizer,
        end_tokens: Collection[int],
    ) -> None:
        self.request = request
        self.job = Job(request_id, list(request.prompt), 0 if request.prompt_logprobs else None)
        self.job.boundaries = set(request.boundaries or [len(request.prompt) - 1])
        self.job.salt = hashlib.sha256(request.cache_salt.encode(errors="surrogatepass")).digest()
        self.seed = secrets.randbits(64) if request.sampling.seed is None else request.sampling.seed
        self.steering = ConstraintState(None, ())
        self.cached_tokens: int | None = None
        self.error: str | None = None
        self._refusal: RequestError | None = None
        self.unobserved: list[int] = []
        """Injected tokens that the sampler's state has yet to take in."""
        self.rerun = 0
        """Accepted guesses that the next step must run again."""
        self.draft: list[int] = []
        """What the drafter expects next."""
        self._lookup = NgramProposer()
        room = max_context - len(request.prompt)
        self._max_tokens = room if request.max_tokens is None else min(request.max_tokens, room)
        self.most_tokens = len(request.prompt) + self._max_tokens
        """With the prompt."""
        self._end_tokens = () if request.ignore_eos else end_tokens
        self._tokenizer = tokenizer
        self._text = Detokenizer(request.stop)
        self._prompt_scores: list[ScoredToken] = []
        self._output: list[ScoredToken] = []
        self._reported = 0

    @property
    def wants_more(self) -> bool:
        has_ended = bool(self._output) and self._output[-1].token in self._end_tokens
        return len(self._output) < self._max_tokens and not has_ended and not self.error

    def fail(self, error: Exception) -> None:
        """End this request alone."""
        logger.warning("A request failed: %r", error)
        self.error = str(error) or repr(error)
        self._refusal = error if isinstance(error, RequestError) else None

    def begin(self, spans: Sequence[Span]) -> None:
        """Start the constraint. The text that it opens with is read along with the prompt."""
        constraint = self.request.constraint
        self.steering = ConstraintState(constraint(self._max_tokens) if constraint else None, spans)
        self._inject_fixed()

    def accept(self, first: ScoredToken, rest_of_span: Sequence[int]) -> None:
        if math.isnan(first.logprob):
            raise GenerationError("the logits are not finite, or leave no token to draw")
        if not self.wants_more:
            return
        if len(first.top) > self.request.top_logprobs:
            first = dataclasses.replace(first, top=first.top[: self.request.top_logprobs])
        self._append(first)
        if rest_of_span:
            self._inject(rest_of_span)
        self._inject_fixed()

    @property
    def room_to_guess(self) -> int:
        """How many tokens could follow the next one without a step of the host's in between."""
        if not self.wants_more or self.job.reuse_limit is not None:
            return 0
        return self._max_tokens - len(self._output) - 1

    def verifiable(self, guess: Sequence[int]) -> list[int]:
        """The start of a guess, as far as the reply would go on after each token."""
        tokens = guess[: self.room_to_guess]
        return list(itertools.takewhile(lambda token: token not in self._end_tokens, tokens))

    def looked_up(self, unverified: Sequence[int] | None) -> list[int]:
        return self._lookup.guess(self.job.tokens, unverified)

    def drafted(self) -> list[int]:
        draft, self.draft = self.draft, []
        return draft

    def add_scores(self, scores: Iterable[ScoredToken]) -> None:
        """Take the scores of the tokens that follow position `job.reuse_limit`."""
        position, prompt_length = self.job.reuse_limit or 0, len(self.request.prompt)
        for score in scores:
            position += 1
            if position < prompt_length:
                self._prompt_scores.append(score)
            else:
                self._output[position - prompt_length] = dataclasses.replace(score, is_forced=True)
        self.job.reuse_limit = position if position < len(self.job.tokens) - 1 else None

    def report(self) -> Output:
        """All that is new and has its score."""
        if self.error:
            failure = Output(request_id=self.job.id, finish_reason="error", error=self.error)
            return dataclasses.replace(failure, refusal=self._refusal)
        first, limit = self._reported, self.job.reuse_limit
        scored = len(self._output) if limit is None else limit + 1 - len(self.request.prompt)
        text, last = "", len(self._output) if not self.wants_more else None
        while self._reported < scored and not self._text.stop_string:
            token = self._output[self._reported].token
            self._reported += 1
            data = b"" if token in self._end_tokens else self._tokenizer.token_bytes(token)
            text += self._text.push(data, final=self._reported == last)
        has_ended = self._text.stop_string or self._reported == last
        return Output(
            request_id=self.job.id,
            text=text,
            tokens=tuple(self._output[first : self._reported]),
            prompt_scores=() if first else tuple(self._prompt_scores),
            cached_tokens=self.cached_tokens or 0,
            finish_reason=self._finish_reason() if has_ended else None,
            stop_string=self._text.stop_string,
        )

    def _finish_reason(self) -> FinishReason:
        has_end_token = self._output and self._output[-1].token in self._end_tokens
        return "stop" if self._text.stop_string or has_end_token else "length"

    def _inject_fixed(self) -> None:
        guide = self.steering.guide
        while guide and self.wants_more and self._inject(guide.fixed_tokens()):
            pass

    def _inject(self, tokens: Sequence[int]) -> bool:
        """Append as many as fit and are allowed. Whether any were."""
        guide, before = self.steering.guide, len(self._output)
        for token in tokens:
            if not self.wants_more or (guide and not guide.allows([token])):
                break
            if self.request.logprobs and self.job.reuse_limit is None:
                self.job.reuse_limit = len(self.job.tokens) - 1
            self._append(ScoredToken(token, math.nan, is_forced=True))
        return len(self._output) > before

    def _append(self, token: ScoredToken) -> None:
        self._output.append(token)
        self.job.tokens.append(token.token)
        if token.is_forced:
            self.unobserved.append(token.token)
        if self.steering.guide:
            self.steering.guide.advance(token.token)
