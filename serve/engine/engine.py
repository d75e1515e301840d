"""The step loop: schedule, run the model, sample, report."""

import concurrent.futures
import dataclasses
import itertools
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from callwright.model.checkpoint import Checkpoint
from callwright.model.ngram_table import ngram_tables
from callwright.sampling.processors import Processor
from callwright.serve.engine.checks import RequestChecker, check_processors
from callwright.serve.engine.defaults import default_sampling, end_tokens
from callwright.serve.engine.deployment import deploy, describe
from callwright.serve.engine.drawing import draw
from callwright.serve.engine.generation import Generation
from callwright.serve.engine.hosts import Hosts
from callwright.serve.engine.images import image_format
from callwright.serve.engine.request import Output, Request, fold
from callwright.serve.engine.runner import Runner
from callwright.serve.engine.scheduler import Chunk, Scheduler
from callwright.serve.engine.slot_sampler import SlotSampler
from callwright.serve.engine.snapshots import Snapshots
from callwright.serve.engine.speculation import Ledger
from callwright.serve.engine.steps import Slots
from callwright.serve.errors import GenerationError
from callwright.serve.options import EngineOptions
from callwright.serve.tokenizer import tokenizer_of

_IDLE_SECONDS = 0.01  # the longest that a step waits when every request is waiting for its mask


class Engine:
    """A loaded, warm model. Use it from one thread; only `check` is safe from others."""

    def __init__(
        self,
        model: str | Path | Checkpoint,
        options: EngineOptions | None = None,
        *,
        processors: Sequence[Processor] = (),
        hosts: Hosts | None = None,
    ) -> None:
        """Load a model by hub name, folder or bucket path, and compile every step it will run."""
        self.options = options = options or EngineOptions()
        self.checkpoint = checkpoint = model if isinstance(model, Checkpoint) else Checkpoint(model)
        hosts = hosts or Hosts()
        described = describe(checkpoint, options, hosts)
        self.config = config = described.config
        self.image_format = image_format(checkpoint, options)
        self.processors = tuple(processors)
        check_processors(processors, config.vocabulary_size)
        self.tokenizer = tokenizer_of(checkpoint)
        self.default_sampling = default_sampling(checkpoint)
        self.end_tokens = end_tokens(checkpoint)
        tables = ngram_tables(checkpoint, config.ngrams)

        self.deployment = deploy(checkpoint, described, options, hosts, self.image_format)
        self.kernels = self.deployment.kernels
        self.limits = limits = self.deployment.limits
        known_tokens = self.tokenizer.known_tokens(config.vocabulary_size)
        self._runner = Runner(self.deployment, tables)
        self._sampler = SlotSampler(limits.max_batch, known_tokens, self.end_tokens, processors)
        for logits in self._runner.warm_up():
            self._sampler.warm_up(logits)

        self.scheduler = Scheduler(
            page_count=limits.page_count,
            page_size=limits.page_size,
            max_batch=limits.max_batch,
            step_tokens=limits.step_tokens,
            snapshots=Snapshots(limits.max_batch, range(limits.max_batch + 1, limits.state_slots))
            if limits.state_slots
            else None,
        )
        self._checker = RequestChecker(
            limits.max_context,
            config.vocabulary_size,
            processors,
            self.tokenizer,
            self.image_format,
        )
        self.ledger = Ledger()
        self._generations: dict[int, Generation] = {}
        self._parked: dict[int, Slots] = {}  # the sampler rows of preempted requests
        self._slow_masks = concurrent.futures.ThreadPoolExecutor(thread_name_prefix="mask")
        self._ids = itertools.count()

    @property
    def is_idle(self) -> bool:
        return not self._generations

    def generate(self, requests: Sequence[Request]) -> list[Output]:
        """Run requests together to their ends, and return each one's whole result."""
        if not self.is_idle:
            raise RuntimeError("generate() would take the output of requests submitted earlier")
        pieces: dict[int, list[Output]] = {}
        try:
            for request in requests:
                pieces[self.submit(request)] = []
            while not self.is_idle:
                for piece in self.step():
                    if piece.error:
                        raise GenerationError(piece.error)
                    pieces[piece.request_id].append(piece)
        finally:
            for request_id in pieces:
                self.cancel(request_id)
        return [fold(own) for own in pieces.values()]

    def check(self, request: Request) -> None:
        """Raise RequestError unless this model can run the request."""
        self._checker.check(request)

    def submit(self, request: Request) -> int:
        """Queue a request. Its outputs from `step` carry the id that this returns."""
        spans = self._checker.check(request)
        request_id = next(self._ids)
        generation = Generation(
            request_id, request, self.limits.max_context, self.tokenizer, self.end_tokens
        )
        generation.job.images = self._checker.place_images(request)
        with generation.failing_alone():
            generation.begin(spans)
        self._generations[request_id] = generation
        self.scheduler.add(generation.job)
        return request_id

    def cancel(self, request_id: int) -> None:
        """Drop a request and free its pages. One that has ended is ignored."""
        if generation := self._generations.pop(request_id, None):
            self.scheduler.remove(generation.job)
            self._parked.pop(request_id, None)

    def step(self) -> list[Output]:
        """Run one batch. Each request that got tokens, or ended, gives one output."""
        started = time.perf_counter()
        if not (chunks := self._schedule()):
            return []
        generations = [self._generations[chunk.job.id] for chunk in chunks]
        pairs = zip(chunks, generations, strict=True)
        is_decoding = all(one.is_last and one.size == 1 + own.rerun for one, own in pairs)
        if is_decoding and self.options.speculate != "off" and self.ledger.allows(len(chunks)):
            chunks = self.scheduler.with_guesses(chunks, [one.guess for one in generations])
        logits, hidden = self._runner.forward(chunks)

        # The device is busy with the forward pass until its results are asked for.
        masks, offset = {}, 0
        for row, (chunk, generation) in enumerate(zip(chunks, generations, strict=True)):
            self._update_slot(chunk, generation)
            if chunk.is_last:
                with generation.failing_alone():
                    masks[row] = generation.steering.allowed()
        for chunk, generation in zip(chunks, generations, strict=True):
            if chunk.job.reuse_limit is not None:
                self._score(chunk, generation, np.asarray(hidden)[offset:])
            offset += chunk.size
            if (snapshot := self.scheduler.commit(chunk)) is not None:
                self._runner.copy_state(chunk.job.slot, snapshot)

        reporting = [one for one, chunk in zip(generations, chunks, strict=True) if chunk.is_last]
        right = draw(self._sampler, logits, chunks, generations, masks)
        for index, count in right.items():
            generations[index].rerun = self.scheduler.confirm(chunks[index].job, count)
            generations[index].steering.work_ahead(self._slow_masks)
        outputs = [generation.report() for generation in reporting]
        for output in outputs:
            if output.finish_reason:
                self.cancel(output.request_id)
        if is_decoding:
            self.ledger.record(chunks, sum(right.values()), time.perf_counter() - started)
        return outputs

    def _schedule(self) -> list[Chunk]:
        waits = {
            job: self._generations[job.id].steering.unfinished for job in self.scheduler.running
        }
        slots = {job: job.slot for job in waits}
        chunks = self.scheduler.schedule(paused=[job for job, wait in waits.items() if wait])
        # A processor's state may come from logits, so tokens alone could not restore it.
        readmitted = [chunk.job for chunk in chunks if chunk.admitted]
        for job, slot in slots.items():
            if job.slot != slot or job in readmitted:
                self._parked[job.id] = self._sampler.read(slot)
        if not chunks:
            concurrent.futures.wait(filter(None, waits.values()), _IDLE_SECONDS, "FIRST_COMPLETED")
        return chunks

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
