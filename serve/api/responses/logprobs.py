"""Picks out the log-probabilities of the tokens that spell a reply's text."""

import bisect
from collections.abc import Iterable

from callwright.serve.api.common.completions import logprob_json
from callwright.serve.api.common.wire import Json
from callwright.serve.chat.blocks import Change
from callwright.serve.engine.request import ScoredToken
from callwright.serve.tokenizer import Tokenizer


class TextLogprobs:
    """Responses reports tokens with the text that they spell, and none for reasoning or calls.

    The parser drops markup and may hold text back, so each piece of text is looked up in the bytes
    of the tokens so far.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._scores: list[ScoredToken] = []
        self._data = bytearray()
        self._starts: list[int] = []  # where each token begins in `_data`
        self._searched = 0  # how many bytes earlier pieces of text have passed
        self._taken = 0  # how many tokens they have passed
        self._is_first_piece = False

    def add(self, scores: Iterable[ScoredToken]) -> None:
        for score in scores:
            self._scores.append(score)
            self._starts.append(len(self._data))
            self._data += self._tokenizer.token_bytes(score.token)

    def take(self, change: Change) -> list[Json]:
        """The entries for the text that this change adds. No token is returned twice."""
        if change.block.kind != "text" or change.stage != "grow":
            self._is_first_piece = True
            return []
        # A first piece may begin with whitespace from both sides of a call.
        piece = (change.text.lstrip() if self._is_first_piece else change.text).encode()
        # The reasoning or a call may hold the same text, so a first piece is its latest occurrence.
        find = self._data.rfind if self._is_first_piece else self._data.find
        start = find(piece, self._searched)
        end = start + len(piece)
        if start < 0:  # the piece has a replacement character, or markup was cut out of it
            end = len(self._data)
            start = max(end - len(piece), 0) if self._is_first_piece else self._searched
        first = max(bisect.bisect_right(self._starts, start) - 1, self._taken)
        self._searched, self._taken = end, bisect.bisect_left(self._starts, end)
        self._is_first_piece = False
        return [logprob_json(self._tokenizer, one) for one in self._scores[first : self._taken]]
