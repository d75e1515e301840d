"""Decides when a step carries guesses, and where they come from.

A guess is never output: the sampler draws each token as it would have, and while the draws agree
with the guess, the logits for the next one are at hand.
"""

import time
from collections.abc import Mapping, Sequence

import numpy as np

from callwright.model.drafting import DRAFT_LENGTH
from callwright.serve.engine.generation import Generation
from callwright.serve.engine.ledger import Ledger
from callwright.serve.engine.runner import Runner
from callwright.serve.engine.scheduler import Chunk, Scheduler


class Speculator:
    def __init__(self, mode: str, scheduler: Scheduler, runner: Runner) -> None:
        self.mode, self.ledger = mode, Ledger()
        self._scheduler, self._runner = scheduler, runner

    def with_guesses(self, chunks: list[Chunk], generations: Sequence[Generation]) -> list[Chunk]:
        """For a step in which every request is decoding."""
        if self.mode == "mtp":
            return self._scheduler.with_guesses(chunks, [one.drafted for one in generations])
        if self._looks_up(len(chunks)):
            return self._scheduler.with_guesses(chunks, [one.looked_up for one in generations])
        return chunks

    def needs_tokens(self, generations: Sequence[Generation]) -> bool:
        """Whether the next step is likely to have guesses, and so must wait for this one's draw."""
        if self.mode == "mtp":
            return True
        return self._looks_up(len(generations)) and any(one.looked_up() for one in generations)

    def draft(
        self, chunks: Sequence[Chunk], generations: Sequence[Generation], right: Mapping[int, int]
    ) -> None:
        """After a step's draw. Even when it is not to guess, the drafter must read every token."""
        if self.mode != "mtp":
            return
        started = time.perf_counter()
        pays = len(right) == len(chunks) and self._may_guess(len(chunks))
        pays = pays and all(self._scheduler.reserve(c.job, len(c.job.tokens)) for c in chunks)
        accepted = [right.get(row, 0) for row in range(len(chunks))]
        guesses = self._runner.draft(chunks, accepted, DRAFT_LENGTH * pays)
        rows = np.asarray(guesses).tolist() if pays else [[]] * len(chunks)
        for generation, row in zip(generations, rows, strict=False):
            generation.draft = row
        if pays:
            self.ledger.charge(time.perf_counter() - started)

    def _looks_up(self, requests: int) -> bool:
        return self.mode == "lookup" and self._may_guess(requests)

    def _may_guess(self, requests: int) -> bool:
        return self._scheduler.spare_rows(requests) > 0 and self.ledger.allows(requests)
