"""Decides when a step carries guesses, and where they come from.

A guess is never output: the sampler draws each token as it would have, and while the draws agree
with the guess, the logits for the next one are at hand.
"""

import functools
import time
from collections.abc import Mapping, Sequence

import jax
import numpy as np

from callwright.model.mtp_draft import DRAFT_LENGTH
from callwright.serve.engine.request_state import RequestState
from callwright.serve.engine.runner.model_runner import ModelRunner
from callwright.serve.engine.runner.packing import FIRST_DRAFT
from callwright.serve.engine.sampler.drawing import Draw
from callwright.serve.engine.scheduler.scheduler import ON_DEVICE, Chunk, Scheduler
from callwright.serve.engine.speculative.policy import SpeculationPolicy


class Speculator:
    def __init__(self, mode: str, scheduler: Scheduler, runner: ModelRunner) -> None:
        self.mode, self.ledger = mode, SpeculationPolicy()
        self._scheduler, self._runner = scheduler, runner
        self._has_room = False

    def with_guesses(
        self, chunks: list[Chunk], generations: Sequence[RequestState], *, is_drafted: bool = False
    ) -> list[Chunk]:
        """For a step in which every request is decoding. Drafts may still be on the device."""

        def guess(chunk: Chunk, generation: RequestState) -> Sequence[int]:
            if not generation.steering.takes_drafts:
                return ()
            if self.mode == "lookup":
                tokens = generation.looked_up(chunk.unverified)
            else:
                tokens = [ON_DEVICE] * DRAFT_LENGTH if is_drafted else generation.drafted()
            unknown = 0 if chunk.unverified is None else len(chunk.unverified) + 1
            return tokens[: max(generation.room_to_guess - unknown, 0)]

        if self.mode == "off" or (self.mode == "lookup" and not self._may_guess(len(chunks))):
            return chunks
        guessers = [
            functools.partial(guess, *pair) for pair in zip(chunks, generations, strict=True)
        ]
        return self._scheduler.with_guesses(chunks, guessers)

    def reserve_for_drafts(
        self, chunks: Sequence[Chunk], generations: Sequence[RequestState]
    ) -> None:
        """Before a forward pass, which tells the device the pages that the drafter may write."""
        if self.mode == "mtp":
            self._has_room = all(
                self._scheduler.reserve(
                    chunk.job, min(chunk.start + chunk.size + 1, one.most_tokens)
                )
                for chunk, one in zip(chunks, generations, strict=True)
            )

    def draft(self, chunks: Sequence[Chunk], draw: Draw) -> jax.Array | None:
        """The draw's feed with MTP's drafts in it, if it is to guess. It must read every token."""
        if self.mode != "mtp":
            return None
        pays = self._has_room and len(draw.drafts) == len(chunks) and self._may_guess(len(chunks))
        feed = self._runner.draft(draw.feed, is_wanted=pays)
        return feed if pays else None

    def take_drafts(
        self, feed: jax.Array, generations: Sequence[RequestState], *, is_overlapped: bool
    ) -> None:
        started = time.perf_counter()
        rows = np.asarray(feed)[:, FIRST_DRAFT:].tolist()
        for generation, row in zip(generations, rows, strict=False):
            generation.draft = row
        if not is_overlapped:  # or else it is part of the next step's time
            self.ledger.charge(time.perf_counter() - started)

    def as_fed(
        self,
        chunks: Sequence[Chunk],
        generations: Sequence[RequestState],
        accepted: Mapping[int, int],
    ) -> list[Chunk]:
        """What the device has made of chunks that it was given before their tokens were known."""
        return [
            self._scheduler.as_fed(
                chunk,
                accepted[row],
                generation.drafted()[: len(chunk.guess)] if self.mode == "mtp" else chunk.guess,
            )
            for row, (chunk, generation) in enumerate(zip(chunks, generations, strict=True))
        ]

    def _may_guess(self, requests: int) -> bool:
        return self._scheduler.spare_rows(requests) > 0 and self.ledger.allows(requests)
