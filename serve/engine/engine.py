"""The inference engine: it loads a model, takes requests as token ids, and steps them."""

import itertools
from collections.abc import Sequence
from pathlib import Path

from callwright.model.checkpoint.files import Checkpoint
from callwright.model.checkpoint.ngram_table import ngram_tables
from callwright.sampling.processors import Processor
from callwright.serve.engine.checks import RequestChecker, check_processors
from callwright.serve.engine.defaults import default_sampling, end_tokens
from callwright.serve.engine.images import image_format
from callwright.serve.engine.loop import StepLoop
from callwright.serve.engine.request import Output, Request, fold
from callwright.serve.engine.runner.deployment import (
    deploy,
    describe,
    explaining_first_steps,
    open_checkpoint,
)
from callwright.serve.engine.runner.hosts import Hosts
from callwright.serve.engine.runner.model_runner import ModelRunner
from callwright.serve.engine.sampler.batch_sampler import BatchSampler
from callwright.serve.engine.sampler.programs import SamplerPrograms
from callwright.serve.engine.sampler.slot_sampler import SlotSampler
from callwright.serve.engine.scheduler.scheduler import Scheduler
from callwright.serve.engine.scheduler.snapshots import Snapshots
from callwright.serve.engine.sequence import SequenceState
from callwright.serve.engine.speculative.speculator import Speculator
from callwright.serve.errors import GenerationError
from callwright.serve.options import EngineOptions
from callwright.serve.tokenizer import tokenizer_of


class Engine:
    """A loaded, warm model. Use it from one thread; only `check` is safe from others."""

    def __init__(
        self,
        model: str | Path | Checkpoint,
        options: EngineOptions | None = None,
        *,
        processors: Sequence[Processor] = (),
        hosts: Hosts | None = None,
        step_cache: Path | None = None,
    ) -> None:
        """Load a model by hub name, folder or bucket path, and compile every step it will run.

        `step_cache` is a folder that keeps the compiled steps. It notices edits to the source, but
        not code that is patched at run time.
        """
        self.options = options = options or EngineOptions()
        self.checkpoint = checkpoint = open_checkpoint(model, options)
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

        self.deployment = deploy(
            checkpoint, described, options, hosts, self.image_format, step_cache
        )
        self.kernels = self.deployment.kernels
        self.limits = limits = self.deployment.limits
        known_tokens = self.tokenizer.known_tokens(config.vocabulary_size)
        runner = ModelRunner(self.deployment, tables)
        worker, encoder = self.deployment.worker, self.deployment.encoder
        vocabulary = config.vocabulary_size, worker.programs.logits_width, worker.logits_placement
        programs = SamplerPrograms(limits.max_batch, *vocabulary, self.end_tokens, processors)
        slots = SlotSampler(programs, known_tokens)
        # Every shape is dispatched before any is sampled, so that running overlaps with tracing.
        dummy = self._new_sequence(0, Request([0]))
        with explaining_first_steps():
            for logits in {len(one): one for one in runner.warm_up(dummy)}.values():
                slots.warm_up(logits)
        sampler = BatchSampler(slots)

        self.scheduler = Scheduler(
            page_count=limits.page_count,
            page_size=limits.page_size,
            max_batch=limits.max_batch,
            step_tokens=limits.step_tokens,
            snapshots=Snapshots(limits.max_batch, range(limits.max_batch + 1, limits.state_slots))
            if limits.state_slots
            else None,
            is_ready=lambda seq, start: encoder is None or encoder.has_encoded(seq, start),
            on_preempt=sampler.preempt,
        )
        self._checker = RequestChecker(
            limits.max_context,
            config.vocabulary_size,
            processors,
            self.tokenizer,
            self.image_format,
        )
        self._speculator = Speculator(options.speculate, self.scheduler, runner)
        self.speculation = self._speculator.policy
        self._loop = StepLoop(self.scheduler, runner, sampler, self._speculator)
        self._ids = itertools.count()

    @property
    def is_idle(self) -> bool:
        return not self._loop.sequences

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
                        raise piece.refusal or GenerationError(piece.error)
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
        seq = self._new_sequence(next(self._ids), request)
        seq.images = self._checker.place_images(request)
        try:
            seq.start(spans, self.config.vocabulary_size)
        except Exception as error:  # a constraint is the caller's code, and can fail in any way
            seq.fail(error)
        self._loop.add(seq)
        return seq.id

    def cancel(self, request_id: int) -> None:
        """Drop a request and free its pages. One that has ended is ignored."""
        self._loop.remove(request_id)

    def step(self) -> list[Output]:
        """Run one batch. Each request that got tokens, or ended, gives one output."""
        return self._loop.step()

    def _new_sequence(self, request_id: int, request: Request) -> SequenceState:
        context = self.limits.max_context
        return SequenceState(request_id, request, context, self.tokenizer, self.end_tokens)
