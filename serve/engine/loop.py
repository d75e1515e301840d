"""The step loop: schedule, run the model, sample, report."""

import concurrent.futures
import dataclasses
import functools
import time
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from callwright.serve.engine.drawing import draw
from callwright.serve.engine.generation import Generation
from callwright.serve.engine.request import Output
from callwright.serve.engine.runner import Runner
from callwright.serve.engine.scheduler import Chunk, Scheduler
from callwright.serve.engine.slot_sampler import SlotSampler
from callwright.serve.engine.speculation import Speculator
from callwright.serve.engine.steering import Allowed
from callwright.serve.engine.steps import Slots

_IDLE_SECONDS = 0.01  # the longest that a step waits when every request is waiting for its mask


class _Pass(NamedTuple):
    """A forward pass that the device has been given. Row i is chunk i, of generation i."""

    chunks: Sequence[Chunk]
    generations: Sequence[Generation]
    is_decoding: bool
    logits: jax.Array
    hidden: jax.Array


class StepLoop:
    """While requests only decode, it can give the device the next pass before this one's tokens
    reach the host. That pass is right whatever they are: if text is injected it has read the first
    token, and if a request ends its row is dropped.
    """

    def __init__(
        self, scheduler: Scheduler, runner: Runner, sampler: SlotSampler, speculator: Speculator
    ) -> None:
        self.generations: dict[int, Generation] = {}
        # A CPU would run the pass on the host's own cores, and only add the rows that are dropped.
        self.runs_ahead = runner.takes_device_tokens and jax.default_backend() != "cpu"
        self._scheduler, self._speculator = scheduler, speculator
        self._runner, self._sampler = runner, sampler
        self._ahead: _Pass | None = None
        self._parked: dict[int, Slots] = {}  # the sampler rows of preempted requests
        self._slow_masks = concurrent.futures.ThreadPoolExecutor(thread_name_prefix="mask")

    def add(self, generation: Generation) -> None:
        self.generations[generation.job.id] = generation
        self._scheduler.add(generation.job)

    def remove(self, request_id: int) -> None:
        if generation := self.generations.pop(request_id, None):
            self._scheduler.remove(generation.job)
            self._parked.pop(request_id, None)
        if not self._scheduler.running:
            self._ahead = None

    def step(self) -> list[Output]:
        started = time.perf_counter()
        current, self._ahead = self._ahead or self._start(), None
        if current is None:
            return []
        chunks, generations, is_decoding, logits, _ = current
        rows = [row for row, chunk in enumerate(chunks) if chunk.job.id in self.generations]
        reporting = [generations[row] for row in rows if chunks[row].is_last]

        # The device is busy with the forward pass until its results are asked for.
        masks = self._masks(current, rows)
        self._commit(current, rows)
        meanwhile = None
        if len(masks) == len(chunks) and (following := self._following(current)):
            meanwhile = functools.partial(self._run_ahead, following, generations)
        right = draw(self._sampler, logits, chunks, generations, masks, meanwhile)

        for row, count in right.items():
            generations[row].rerun = self._scheduler.confirm(chunks[row].job, count)
            generations[row].steering.work_ahead(self._slow_masks)
        if is_decoding:
            seconds = time.perf_counter() - started
            self._speculator.ledger.record(chunks, sum(right.values()), seconds)
        self._speculator.draft(chunks, generations, right)
        outputs = [generation.report() for generation in reporting]
        for output in outputs:
            if output.finish_reason:
                self.remove(output.request_id)
        return outputs

    def _start(self) -> _Pass | None:
        if not (chunks := self._schedule()):
            return None
        generations = [self.generations[chunk.job.id] for chunk in chunks]
        pairs = zip(chunks, generations, strict=True)
        if is_decoding := all(one.is_last and one.size == 1 + own.rerun for one, own in pairs):
            chunks = self._speculator.with_guesses(chunks, generations)
        return _Pass(chunks, generations, is_decoding, *self._runner.forward(chunks))

    def _schedule(self) -> list[Chunk]:
        waits = {
            job: self.generations[job.id].steering.unfinished for job in self._scheduler.running
        }
        slots = {job: job.slot for job in waits}
        chunks = self._scheduler.schedule(paused=[job for job, wait in waits.items() if wait])
        # A processor's state may come from logits, so tokens alone could not restore it.
        readmitted = [chunk.job for chunk in chunks if chunk.admitted]
        for job, slot in slots.items():
            if job.slot != slot or job in readmitted:
                self._parked[job.id] = self._sampler.read(slot)
        if not chunks:
            concurrent.futures.wait(filter(None, waits.values()), _IDLE_SECONDS, "FIRST_COMPLETED")
        return chunks

    def _following(self, current: _Pass) -> list[Chunk]:
        """The next step's chunks, if they do not depend on this step's tokens."""
        chunks, generations = current.chunks, current.generations
        if (
            self.runs_ahead
            and all(chunk.size == 1 for chunk in chunks)
            and all(one.room_to_guess > 0 for one in generations)
            and not self._speculator.needs_tokens(generations)
        ):
            return self._scheduler.continued(chunks)
        return []

    def _run_ahead(
        self, chunks: Sequence[Chunk], generations: Sequence[Generation], tokens: jax.Array
    ) -> None:
        self._ahead = _Pass(chunks, generations, True, *self._runner.forward(chunks, tokens))

    def _masks(self, current: _Pass, rows: Sequence[int]) -> dict[int, Allowed]:
        masks = {}
        for row in rows:
            chunk, generation = current.chunks[row], current.generations[row]
            self._update_slot(chunk, generation)
            if chunk.is_last:
                with generation.failing_alone():
                    masks[row] = generation.steering.allowed()
        return masks

    def _commit(self, current: _Pass, rows: Sequence[int]) -> None:
        for row in rows:
            chunk = current.chunks[row]
            if chunk.job.reuse_limit is not None:
                offset = sum(one.size for one in current.chunks[:row])
                self._score(chunk, current.generations[row], np.asarray(current.hidden)[offset:])
            if (snapshot := self._scheduler.commit(chunk)) is not None:
                self._runner.copy_state(chunk.job.slot, snapshot)

    def _update_slot(self, chunk: Chunk, generation: Generation) -> None:
        job, request = chunk.job, generation.request
        if chunk.admitted:
            if generation.cached_tokens is None:
                generation.cached_tokens = min(chunk.start, len(request.prompt))
            params = dataclasses.replace(request.sampling, spans=generation.steering.spans)
            row = self._parked.pop(job.id, None)
            self._sampler.fill(
                job.slot, row or self._sampler.new_row(params, generation.seed, request.prompt)
            )
        self._sampler.observe(job.slot, generation.unobserved)
        generation.unobserved.clear()

    def _score(self, chunk: Chunk, generation: Generation, hidden: np.ndarray) -> None:
        # After a preemption, the chunk may start among tokens that are scored already.
        first = max(chunk.start, chunk.job.reuse_limit or 0)
        following = chunk.job.tokens[first + 1 : chunk.end + 1]
        top = generation.request.top_logprobs
        generation.add_scores(self._runner.score(hidden[first - chunk.start :], following, top))
