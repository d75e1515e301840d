"""Turns a request's tokens into the pieces of `Output` that the engine returns."""

import dataclasses
from collections.abc import Collection, Iterator
from typing import Any

from callwright.serve.engine.detokenizer import Detokenizer, StopStrings
from callwright.serve.engine.request import FinishReason, Output, Request, ScoredToken
from callwright.serve.tokenizer import Tokenizer


@dataclasses.dataclass
class _Piece:
    """One token, with the text and the parser's events that it completed."""

    token: ScoredToken
    text: str
    events: list[Any]
    version: str


class OutputProcessor:
    """It detokenizes and parses each token at once, since the next mask may depend on the parse."""

    def __init__(
        self, request_id: int, request: Request, tokenizer: Tokenizer, end_tokens: Collection[int]
    ) -> None:
        self._id, self._prompt_length = request_id, len(request.prompt)
        self._top, self._parser = request.top_logprobs, request.parser
        self._tokenizer, self._end_tokens = tokenizer, end_tokens
        self._stop_tokens, self._min_tokens = frozenset(request.stop_token_ids), request.min_tokens
        self._detokenizer = Detokenizer(() if self._parser else request.stop)
        self._stops = StopStrings(request.stop) if self._parser else self._detokenizer.stops
        if self._parser:
            self._parser.stop_at(self._stops)
        self._prompt_scores: list[ScoredToken] = []
        self._pieces: list[_Piece] = []
        self._reported = 0
        self.finish_reason: FinishReason | None = None
        self.reason_at_limit: FinishReason = "length"

    def append(self, token: ScoredToken, version: str, *, is_at_limit: bool) -> None:
        if len(token.top) > self._top:  # another request in the batch asked for more
            token = dataclasses.replace(token, top=token.top[: self._top])
        parser, stops = self._parser, self._stops
        stops.is_active = len(self._pieces) + 1 >= self._min_tokens
        is_stop = token.token in self._stop_tokens and len(self._pieces) >= self._min_tokens
        is_end = token.token in self._end_tokens or (is_stop and self._may_stop_at(token.token))
        data = b"" if is_end else self._tokenizer.token_bytes(token.token)
        text = self._detokenizer.push(data, final=is_end or is_at_limit)
        events = parser.scan(text) if parser else []
        is_end |= is_stop and self._may_stop_at(token.token)  # as when it is a call's closer
        if is_end or is_at_limit or stops.found:
            events += parser.scan_end(not is_end) if parser else []
            self.finish_reason = "stop" if is_end or stops.found else self.reason_at_limit
        self._pieces.append(_Piece(token, text, events, version))

    def set_score(self, position: int, score: ScoredToken) -> None:
        """For a token that was not sampled: one of the prompt, or an injected one."""
        if (index := position - self._prompt_length) < 0:
            self._prompt_scores.append(score)
        else:
            self._pieces[index].token = dataclasses.replace(
                score, is_forced=True, sampled_logprob=0.0
            )

    def take(self, position: int, **fields: Any) -> Output:
        """What is new before this position in the sequence."""
        first = self._reported
        pieces = self._pieces[first : max(position - self._prompt_length, 0)]
        self._reported += len(pieces)
        is_last = self._reported == len(self._pieces)
        return Output(
            request_id=self._id,
            text="".join(piece.text for piece in pieces),
            tokens=tuple(piece.token for piece in pieces),
            events=tuple(event for piece in pieces for event in piece.events),
            prompt_scores=() if first else tuple(self._prompt_scores),
            token_versions=tuple(piece.version for piece in pieces),
            finish_reason=self.finish_reason if is_last else None,
            stop_string=self._stops.found if is_last else None,
            **fields,
        )

    def continue_from(self, other: "OutputProcessor") -> Iterator[tuple[ScoredToken, str]]:
        """Take another's scores of the prompt. Yields its tokens and their versions, to append."""
        self._prompt_scores, self.reason_at_limit = [*other._prompt_scores], other.reason_at_limit
        return ((piece.token, piece.version) for piece in other._pieces)

    def _may_stop_at(self, token: int) -> bool:
        """A control token ends a reply anywhere. Any other token ends it only in the answer."""
        if self._parser is None or token in self._tokenizer.control_tokens.values():
            return True
        return self._parser.may_stop_at(self._tokenizer.decode([token]))
