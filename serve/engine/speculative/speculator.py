"""Speculative decoding: when a step carries draft tokens, and which proposer they come from.

A draft token is never output as such. The sampler draws each token as it would without
speculation; while its draws equal the draft tokens, the logits for the next draw are already
there. `callwright.sampling.verify` does that on the device.
"""

import functools
import time
from collections.abc import Mapping, Sequence

import jax
import numpy as np

from callwright.model.mtp_draft import DRAFT_LENGTH
from callwright.serve.engine.runner.model_runner import ModelRunner
from callwright.serve.engine.runner.packing import FIRST_DRAFT
from callwright.serve.engine.sampler.batch_sampler import PendingSample
from callwright.serve.engine.scheduler.scheduler import ON_DEVICE, Chunk, Scheduler
from callwright.serve.engine.speculative.policy import SpeculationPolicy


class Speculator:
    def __init__(self, mode: str, scheduler: Scheduler, runner: ModelRunner) -> None:
        self.mode, self.policy = mode, SpeculationPolicy()
        self._scheduler, self._runner = scheduler, runner
        self._has_mtp_pages = False

    def add_drafts(self, chunks: list[Chunk], *, are_on_device: bool = False) -> list[Chunk]:
        """For a decode step. MTP's draft tokens may not have reached the host yet."""
        if self.mode == "off" or (self.mode == "lookup" and not self._is_worthwhile(len(chunks))):
            return chunks
        return self._scheduler.add_drafts(chunks, functools.partial(self._propose, are_on_device))

    def reserve_pages(self, chunks: Sequence[Chunk]) -> None:
        """The MTP head writes one position further, and reuses the forward pass's page table."""
        if self.mode == "mtp":
            self._has_mtp_pages = all(
                self._scheduler.reserve(one.seq, min(one.start + one.size + 1, one.seq.max_length))
                for one in chunks
            )

    def run_mtp(self, chunks: Sequence[Chunk], sample: PendingSample) -> jax.Array | None:
        """The sampler's feed with MTP's draft tokens added, if the next step should speculate.

        The feed is the table on the device that has each row's next tokens; see `packing.py`.
        The head runs after every step either way, since its own KV cache needs every token.
        """
        if self.mode != "mtp":
            return None
        all_sampled = len(sample.drafts) == len(chunks)
        is_wanted = self._has_mtp_pages and all_sampled and self._is_worthwhile(len(chunks))
        feed = self._runner.draft(sample.feed, is_wanted=is_wanted)
        return feed if is_wanted else None

    def collect_mtp_drafts(
        self, feed: jax.Array, chunks: Sequence[Chunk], *, is_overlapped: bool
    ) -> None:
        started = time.perf_counter()
        for chunk, drafts in zip(chunks, np.asarray(feed)[:, FIRST_DRAFT:].tolist(), strict=False):
            chunk.seq.mtp_drafts = drafts
        if not is_overlapped:  # otherwise this wait counts in the next step's time
            self.policy.charge(time.perf_counter() - started)

    def resolve(self, chunks: Sequence[Chunk], accepted: Mapping[int, int]) -> list[Chunk]:
        """Correct asynchronously scheduled chunks with the accepted counts and the draft tokens."""
        return [
            self._scheduler.resolve(
                one,
                accepted[row],
                one.seq.take_mtp_drafts()[: len(one.drafts)] if self.mode == "mtp" else one.drafts,
            )
            for row, one in enumerate(chunks)
        ]

    def _propose(self, are_on_device: bool, chunk: Chunk) -> Sequence[int]:
        seq, in_flight = chunk.seq, chunk.in_flight
        if not seq.constraint.takes_drafts or seq.plan.has_step:
            return ()
        if self.mode == "lookup":
            tokens = seq.ngram_proposer.propose(seq.tokens, in_flight)
        else:
            tokens = [ON_DEVICE] * DRAFT_LENGTH if are_on_device else seq.take_mtp_drafts()
        unknown = 0 if in_flight is None else len(in_flight) + 1
        return tokens[: max(seq.max_drafts - unknown, 0)]

    def _is_worthwhile(self, requests: int) -> bool:
        return self._scheduler.spare_rows(requests) > 0 and self.policy.allows(requests)
