"""The inference engine: it loads a model, takes requests as token ids, and steps them."""

import collections
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, get_args

from callwright.model.checkpoint.files import Checkpoint
from callwright.model.checkpoint.ngram_table import ngram_tables
from callwright.model.checkpoint.update import WeightUpdate
from callwright.model.errors import CheckpointError
from callwright.sampling.errors import as_int
from callwright.sampling.processors import Processor
from callwright.serve.engine.adapters import AdapterRegistry
from callwright.serve.engine.checks import RequestChecker, check_processors
from callwright.serve.engine.defaults import default_sampling, end_tokens
from callwright.serve.engine.groups import (
    check_ends_by_itself,
    couple,
    coupled_requests,
    is_twin,
    scoring_requests,
)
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
from callwright.serve.engine.runner.worker import own_copy
from callwright.serve.engine.sampler.batch_sampler import BatchSampler
from callwright.serve.engine.sampler.programs import SamplerPrograms
from callwright.serve.engine.sampler.slot_sampler import SlotSampler
from callwright.serve.engine.scheduler.scheduler import Scheduler
from callwright.serve.engine.sequence import RequestPlan, SequenceState
from callwright.serve.engine.speculative.speculator import Speculator
from callwright.serve.errors import GenerationError, RequestError
from callwright.serve.options import EngineOptions
from callwright.serve.tokenizer import tokenizer_of

InFlight = Literal["finish", "pause"]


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
        sizes = config.vocabulary_size, config.hidden_size, config.layer_count
        check_processors(processors, *sizes, options.max_context or config.max_context)
        self.vocabulary_size, self.weights_version = config.vocabulary_size, "0"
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
        self._runner = runner = ModelRunner(self.deployment, tables)
        worker, encoder = self.deployment.worker, self.deployment.encoder
        self._adapters = AdapterRegistry(worker, runner)
        for name, folder in options.adapters.items():
            self._adapters.load(name, folder, ())
        reads_layers = any(one.hidden_layer is not None for one in processors)
        has_controls = options.introspect or reads_layers or worker.adapters is not None
        vocabulary = config.vocabulary_size, worker.programs.logits_width, worker.logits_placement
        programs = SamplerPrograms(
            limits.max_batch, *vocabulary, self.end_tokens, processors, limits.max_context
        )
        slots = SlotSampler(programs, known_tokens)
        # Every shape is dispatched before any is sampled, so that running overlaps with tracing.
        with explaining_first_steps():
            passes = runner.warm_up(self._new_sequence(0, Request([0])), with_controls=has_controls)
            for one in {len(one.logits): one for one in passes}.values():
                slots.warm_up(one.logits, one.tapped_rows)
        sampler = BatchSampler(slots)

        self.scheduler = Scheduler(
            runner.cache_pools(),
            limits.step_tokens,
            is_ready=lambda seq, start: encoder is None or encoder.has_encoded(seq, start),
            on_preempt=sampler.preempt,
        )
        self._checker = RequestChecker(
            limits.max_context,
            config,
            processors,
            self.tokenizer,
            self.image_format,
            self._adapters.find,
            has_controls,
        )
        self._speculator = Speculator(options.speculate, self.scheduler, runner)
        self.speculation = self._speculator.policy
        self._loop = StepLoop(self.scheduler, runner, sampler, self._speculator)
        self._ids, self._versions = itertools.count(), {self.weights_version}
        self._numbers = map(str, itertools.count())  # for versions that the caller does not name
        self.listeners: Mapping[int, Callable[[Output], None]] = {}
        """By request id. These get their requests' outputs, which `step` and `run` leave out."""
        self._has_cache = True

    @property
    def is_idle(self) -> bool:
        return not self._loop.sequences and not self._loop.unread

    @property
    def can_step(self) -> bool:
        """False if it is idle, if its cache is released, or if all requests wait for `extend`."""
        return self._has_cache and self._loop.has_work()

    @property
    def adapters(self) -> list[str]:
        return list(self._adapters.loaded)

    def generate(self, requests: Sequence[Request]) -> list[Output]:
        """Run requests together to their ends, and return each one's whole result."""
        if not self.is_idle:
            raise RuntimeError("generate() would take the output of requests submitted earlier")
        if self.scheduler.is_draining:
            raise RuntimeError("after drain(), no request starts until update_weights() is called")
        ids: list[int] = []
        try:
            last = None
            for request in requests:
                check_ends_by_itself(request)
                ids.append(self.submit(request, beside=ids[-1] if is_twin(last, request) else None))
                last = request
            outputs = {one.request_id: one for one in self.run()}
        finally:
            for request_id in ids:
                self.cancel(request_id)
        return [outputs[request_id] for request_id in ids]

    def score(
        self, prompt: Sequence[int], continuations: Iterable[Sequence[int]], **fields: Any
    ) -> list[Output]:
        """Each continuation's log-probabilities, as `prompt_scores`. The prompt runs once."""
        return self.generate(scoring_requests(prompt, continuations, **fields))

    def run(self) -> list[Output]:
        """Step until every request has ended or waits for `extend`, and join each one's outputs."""
        outputs: list[Output] = []
        while self._loop.has_work(excepted=self.listeners):
            outputs += (new := self.step())
            if failed := next((one for one in new if one.error), None):
                self._loop.unread = [one for one in outputs if one.request_id != failed.request_id]
                raise failed.refusal or GenerationError(failed.error)
        pieces: dict[int, list[Output]] = collections.defaultdict(list)
        for piece in outputs:
            pieces[piece.request_id].append(piece)
        return [fold(own) for _, own in sorted(pieces.items())]

    def check(self, request: Request) -> None:
        """Raise RequestError unless this model can run the request."""
        self._plans(request)

    def submit(self, request: Request, *, beside: int | None = None) -> int:
        """Queue a request. Its outputs from `step` carry the id that this returns.

        `beside` is the id of one whose prompt starts alike. Their common part is computed once.
        """
        request_id, plans = next(self._ids), self._plans(request)
        seq, *coupled = (self._new_sequence(request_id, *pair) for pair in plans)
        couple(seq, coupled, self.limits)
        try:
            seq.start(seq.plan.spans, self.vocabulary_size)
        except Exception as error:  # a constraint is the caller's code, and can fail in any way
            seq.fail(error)
        self._loop.add(seq, None if beside is None else self._loop.sequences.get(beside))
        return request_id

    def fork(self, request_id: int, token: int | None = None, *, seed: int | None = None) -> int:
        """Copy a request as it is now, and return the copy's id. Its outputs repeat the reply.

        A stepwise copy may be given its next `token`. Without a `seed`, the copy of a seeded
        request draws as that one does.
        """
        parent = self._open(request_id)
        if parent.request.parser or parent.coupled:
            raise RequestError("a request with a parser or coupled requests cannot be forked")
        token = None if token is None else self._checked_token(parent, token)
        request = parent.request
        if seed is not None:
            request = replace(request, sampling=replace(request.sampling, seed=seed))
        child = self._new_sequence(next(self._ids), request, parent.plan)
        child.start_from(parent, self.vocabulary_size)
        self._loop.fork(parent, child)
        if token is not None:
            child.extend(token)
        self._loop.announce(child)
        return child.id

    def extend(self, request_id: int, token: int) -> None:
        """Give a stepwise request its next token, after its proposal."""
        seq = self._open(request_id)
        seq.extend(self._checked_token(seq, token))
        self._loop.announce(seq)

    def cancel(self, request_id: int) -> None:
        """Drop a request and free its pages. One that has ended is ignored."""
        self._loop.remove(request_id)
        if self._loop.unread:
            self._loop.unread = [one for one in self._loop.unread if one.request_id != request_id]

    def step(self) -> list[Output]:
        """Run one batch. Each request that got tokens, or ended, gives one output."""
        if not self._has_cache and not self.is_idle:
            raise RuntimeError("the cache is released; call restore_cache() first")
        outputs = self._loop.step()
        for one in outputs:
            if listener := self.listeners.get(one.request_id):
                listener(one)
        return [one for one in outputs if one.request_id not in self.listeners]

    def update_weights(
        self,
        weights: Mapping[str, Any] | str | Path,
        *,
        in_flight: InFlight = "finish",
        version: str | None = None,
    ) -> str:
        """Replace weights from arrays by name, or from a checkpoint. Returns their version.

        Requests that have started finish first, with their outputs left for `step`, or they pause
        and go on under the new weights.
        """
        try:  # a refusal changes nothing, but does end a drain
            check_in_flight(in_flight)
            source = weights if isinstance(weights, Mapping) else Checkpoint(weights)
            if isinstance(source, Mapping) and self.deployment.hosts.count > 1:
                raise CheckpointError("on several hosts, weights must come from a checkpoint")
            WeightUpdate(self.deployment.model, source)
            tables = (
                ngram_tables(source, self.config.ngrams) if isinstance(source, Checkpoint) else []
            )
            while in_flight == "finish" and self.drain():
                self._loop.unread = self._loop.step()
        finally:
            self.scheduler.is_draining = False
        self._loop.clear_cache()
        self._runner.ngram_tables = tables or self._runner.ngram_tables
        if encoder := self.deployment.encoder:
            encoder.forget()
        unused = (one for one in self._numbers if one not in self._versions)
        self.weights_version = next(unused) if version is None else str(version)
        self._versions.add(self.weights_version)
        for seq in self._loop.sequences.values():
            seq.weights_version = self.weights_version
        try:
            self._runner.call("update_weights", source if source is weights else str(weights))
        finally:
            if encoder:
                encoder.tower = own_copy(self.deployment.model.vision)
        return self.weights_version

    def drain(self) -> bool:
        """Start no new request until the next update. Returns whether some have yet to finish."""
        sequences = self._loop.sequences.values()
        has_unfinished = any(seq.has_started and not seq.proposal for seq in sequences)
        if has_unfinished and not self._has_cache:
            message = (
                "requests cannot finish while the cache is released. Restore it, or pause them"
            )
            raise RequestError(message, param="in_flight")
        self.scheduler.is_draining = True
        return has_unfinished

    def release_cache(self) -> None:
        """Free the cache's device memory. Requests pause until `restore_cache`."""
        if self._has_cache:
            self._loop.clear_cache()
            self._runner.call("release_cache")
            self._has_cache = False

    def restore_cache(self) -> None:
        if not self._has_cache:
            self._runner.call("restore_cache")
            self._has_cache = True

    def load_adapter(self, name: str, folder: str | Path) -> None:
        """From a folder in PEFT's format. Requests choose it with `adapter=name`."""
        in_use = {one.plan.adapter for seq in self._loop.sequences.values() for one in seq.group}
        self._adapters.load(name, folder, in_use)

    def unload_adapter(self, name: str) -> None:
        """Requests that are open keep it until they end."""
        self._adapters.unload(name)

    def knows_adapter(self, name: str) -> bool:
        """Whether an adapter of this name is loaded, or once was."""
        return name in self._adapters.loaded or name in self._adapters.dropped

    def _plans(self, request: Request) -> list[tuple[Request, RequestPlan]]:
        """For the request, and for each that is coupled to it."""
        own = self._checker.check(request)
        coupled = coupled_requests(request, self.limits)
        return [(request, own), *((one, self._checker.check(one)) for one in coupled)]

    def _open(self, request_id: int) -> SequenceState:
        if (seq := self._loop.sequences.get(request_id)) is None or seq.error:
            raise RequestError(f"the request {request_id} has ended, or was never submitted")
        return seq

    def _checked_token(self, seq: SequenceState, token: Any) -> int:
        if not 0 <= (token := as_int("token", token)) < self.vocabulary_size:
            raise RequestError(f"token ids run from 0 to {self.vocabulary_size - 1}", param="token")
        seq.check_extension(token)
        return int(token)

    def _new_sequence(
        self, request_id: int, request: Request, plan: RequestPlan | None = None
    ) -> SequenceState:
        context = self.limits.max_context
        seq = SequenceState(request_id, request, context, self.tokenizer, self.end_tokens, plan)
        seq.weights_version = self.weights_version
        return seq


def check_in_flight(choice: str) -> None:
    if choice not in get_args(InFlight):
        raise RequestError(f"in_flight must be finish or pause, not {choice!r}", param="in_flight")
