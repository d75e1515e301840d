"""The step loop: schedule, run the model, sample, report."""

import concurrent.futures
import dataclasses
import time
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import numpy as np

from callwright.serve.engine.request import Output
from callwright.serve.engine.request_state import RequestState
from callwright.serve.engine.runner.model_runner import ModelRunner
from callwright.serve.engine.sampler.drawing import Drawer
from callwright.serve.engine.sampler.slot_sampler import SlotSampler
from callwright.serve.engine.sampler.steps import Slots
from callwright.serve.engine.scheduler.scheduler import Chunk, Scheduler
from callwright.serve.engine.speculative.speculator import Speculator

_IDLE_SECONDS = 0.01  # the longest that a step waits when no request can go on


@dataclass
class _Pass:
    """A forward pass that the device has been given. Row i is chunk i, of generation i."""

    chunks: Sequence[Chunk]
    generations: Sequence[RequestState]
    is_decoding: bool
    started: float
    logits: jax.Array
    hidden: jax.Array


class StepLoop:
    """With asynchronous scheduling while requests only decode.

    The device gets the next forward pass before this one's tokens reach the host, and takes them
    from the sampler itself. No result can make that pass wrong. If text is injected, the pass has
    read the first token of it; if a request ends, its row is ignored.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        runner: ModelRunner,
        sampler: SlotSampler,
        speculator: Speculator,
    ) -> None:
        self.generations: dict[int, RequestState] = {}
        # A CPU would run the pass on the host's own cores, and only add the rows that are dropped.
        self.runs_ahead = jax.default_backend() != "cpu"
        self._scheduler, self._speculator = scheduler, speculator
        self._runner, self._sampler, self._drawer = runner, sampler, Drawer(sampler)
        self._ahead: _Pass | None = None
        self._parked: dict[int, Slots] = {}  # the sampler rows of preempted requests

    def add(self, generation: RequestState) -> None:
        self.generations[generation.job.id] = generation
        self._scheduler.add(generation.job)

    def remove(self, request_id: int) -> None:
        if generation := self.generations.pop(request_id, None):
            self._scheduler.remove(generation.job)
            self._parked.pop(request_id, None)
            self._drawer.forget(generation)
        if not self._scheduler.running:
            self._ahead = None

    def step(self) -> list[Output]:
        outputs = self._report(self._drawer.draw_held())
        current, self._ahead = self._ahead or self._start(), None
        if current is None:
            if not outputs and self.generations:
                self._wait_for_work()
            return outputs
        chunks, generations = current.chunks, current.generations
        rows = [row for row, chunk in enumerate(chunks) if chunk.job.id in self.generations]

        # This overlaps the forward pass. A plain decode step first waits for it in `accept`.
        for row in rows:
            self._update_slot(chunks[row], generations[row])
        self._commit(current, rows)
        wanted = {row: self._verifiable(current, row) for row in rows if chunks[row].is_last}
        draw = self._drawer.start(current.logits, chunks, generations, wanted)
        drafts = self._speculator.draft(chunks, draw)
        if following := self._following(current, draw.drafts, is_drafted=drafts is not None):
            feed = draw.feed if drafts is None else drafts
            self._ahead = self._forward(following, generations, feed, is_decoding=True)

        self._settle(current, draw.accept())
        if drafts is not None:
            self._speculator.take_drafts(drafts, generations, is_overlapped=bool(following))
        if self._ahead:
            self._ahead.chunks = self._speculator.as_fed(following, generations, draw.accepted)
        return outputs + self._report(draw.finished)

    def _start(self) -> _Pass | None:
        if not (chunks := self._schedule()):
            return None
        generations = [self.generations[chunk.job.id] for chunk in chunks]
        pairs = zip(chunks, generations, strict=True)
        if is_decoding := all(one.is_last and one.size == 1 + own.rerun for one, own in pairs):
            chunks = self._speculator.with_guesses(chunks, generations)
        return self._forward(chunks, generations, None, is_decoding=is_decoding)

    def _forward(
        self,
        chunks: Sequence[Chunk],
        generations: Sequence[RequestState],
        feed: jax.Array | None,
        *,
        is_decoding: bool,
    ) -> _Pass:
        started = time.perf_counter()
        self._speculator.reserve_for_drafts(chunks, generations)
        return _Pass(chunks, generations, is_decoding, started, *self._runner.forward(chunks, feed))

    def _schedule(self) -> list[Chunk]:
        scheduler = self._scheduler
        slots, preemptions = {job: job.slot for job in scheduler.running}, scheduler.preemptions
        chunks = scheduler.schedule(paused=self._drawer.held_jobs)
        if scheduler.preemptions > preemptions:
            # A processor's state may come from logits, so tokens alone could not restore it.
            readmitted = [chunk.job for chunk in chunks if chunk.admitted]
            for job, slot in slots.items():
                if job.slot != slot or job in readmitted:
                    self._parked[job.id] = self._sampler.read(slot)
                    self._drawer.forget(self.generations[job.id])
        return chunks

    def _wait_for_work(self) -> None:
        """For a slow mask, or an image."""
        if waits := [one for one in self._drawer.waits() + self._runner.waits() if not one.done()]:
            concurrent.futures.wait(waits, _IDLE_SECONDS, "FIRST_COMPLETED")

    def _verifiable(self, current: _Pass, row: int) -> Sequence[int]:
        chunk = current.chunks[row]
        if not chunk.guess:
            return ()
        guess = chunk.guess[: self._scheduler.most_accepted(chunk.job)]
        return current.generations[row].verifiable(guess)

    def _following(
        self, current: _Pass, unverified: dict[int, Sequence[int]], *, is_drafted: bool
    ) -> list[Chunk]:
        """The next step's chunks, if this one gives every request a token and leaves it going."""
        generations = current.generations
        if (
            not self.runs_ahead
            or len(unverified) < len(generations)
            or not all(one.room_to_guess > 0 for one in generations)
        ):
            return []
        chunks = self._scheduler.continued(current.chunks, unverified, self._drawer.late_jobs)
        return chunks and self._speculator.with_guesses(chunks, generations, is_drafted=is_drafted)

    def _settle(self, current: _Pass, accepted: dict[int, int]) -> None:
        for row, count in accepted.items():
            current.generations[row].rerun = self._scheduler.confirm(current.chunks[row].job, count)
        now = time.perf_counter()
        if current.is_decoding:
            ledger = self._speculator.ledger
            ledger.record(current.chunks, sum(accepted.values()), now - current.started)
        if self._ahead:
            self._ahead.started = now

    def _report(self, generations: Sequence[RequestState]) -> list[Output]:
        outputs = [generation.report() for generation in generations]
        for output in outputs:
            if output.finish_reason:
                self.remove(output.request_id)
        return outputs

    def _commit(self, current: _Pass, rows: Sequence[int]) -> None:
        for row in rows:
            chunk = current.chunks[row]
            if chunk.job.reuse_limit is not None:
                offset = sum(one.size for one in current.chunks[:row])
                self._score(chunk, current.generations[row], np.asarray(current.hidden)[offset:])
            if (snapshot := self._scheduler.commit(chunk)) is not None:
                self._runner.copy_state(chunk.job.slot, snapshot)

    def _update_slot(self, chunk: Chunk, generation: RequestState) -> None:
        job, request = chunk.job, generation.request
        if chunk.admitted:
            if generation.cached_tokens is None:
                generation.cached_tokens = min(chunk.start, len(request.prompt))
            params = dataclasses.replace(request.sampling, spans=generation.steering.spans)
            row = self._parked.pop(job.id, None)
            self._sampler.fill(
                job.slot, row or self._sampler.new_row(params, generation.seed, request.prompt)
            )
        if generation.unobserved:
            self._sampler.observe(job.slot, generation.unobserved)
            generation.unobserved.clear()

    def _score(self, chunk: Chunk, generation: RequestState, hidden: np.ndarray) -> None:
        # After a preemption, the chunk may start among tokens that are scored already.
        first = max(chunk.start, chunk.job.reuse_limit or 0)
        following = chunk.job.tokens[first + 1 : chunk.end + 1]
        top = generation.request.top_logprobs
        generation.add_scores(self._runner.score(hidden[first - chunk.start :], following, top))
