"""The step loop: schedule, run the model, sample, report."""

import itertools
import logging
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np

from callwright.kernels_pallas.selection import select_kernels
from callwright.model.checkpoint import Checkpoint
from callwright.model.families import read_config
from callwright.model.loading import load_model
from callwright.model.quantize import Precision
from callwright.model.transformer import abstract_model
from callwright.sampling.logprobs import MAX_TOP_LOGPROBS
from callwright.serve.engine.defaults import default_sampling, end_tokens
from callwright.serve.engine.generation import Generation
from callwright.serve.engine.limits import check_weights_fit, plan_limits
from callwright.serve.engine.request import Output, Request, fold
from callwright.serve.engine.runner import Runner
from callwright.serve.engine.scheduler import Chunk, Scheduler
from callwright.serve.errors import GenerationError, RequestError, StartupError
from callwright.serve.options import EngineOptions
from callwright.serve.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


class Engine:
    """A loaded, warm model. Use it from one thread; only `check` is safe from others."""

    def __init__(self, model: str | Path | Checkpoint, options: EngineOptions | None = None):
        """Load a model by hub name or folder, and compile every step that it will run."""
        self.options = options = options or EngineOptions()
        self.checkpoint = checkpoint = model if isinstance(model, Checkpoint) else Checkpoint(model)
        self.config = config = read_config(checkpoint.read_json("config.json"))
        if (options.max_context or 0) > config.max_context:
            raise StartupError(
                f"--max-context {options.max_context} is beyond this model's {config.max_context} "
                "tokens. A YaRN `rope_scaling` in its config.json extends that"
            )
        self.tokenizer = Tokenizer(checkpoint.folder)
        self.default_sampling = default_sampling(checkpoint)
        self.end_tokens = end_tokens(checkpoint, self.tokenizer)

        precision = Precision.named(options.dtype, options.quantize)
        abstract, device = abstract_model(config, precision), jax.devices()[0]
        check_weights_fit(abstract, device)
        self.kernels = select_kernels(options.kernels, abstract.workload(), device)
        for operation, entry in self.kernels.report().items():
            logger.info("Kernel %s: %s (%s)", operation, entry["implementation"], entry["reason"])
        transformer = load_model(checkpoint, config, precision)
        self.limits = limits = plan_limits(transformer, self.kernels, device, options)
        self._known_tokens = self.tokenizer.known_tokens(config.vocabulary_size)
        self._runner = Runner(transformer, self.kernels, limits, self._known_tokens)
        self._runner.warm_up()

        self.scheduler = Scheduler(
            page_count=limits.page_count,
            page_size=limits.page_size,
            max_batch=limits.max_batch,
            step_tokens=limits.step_tokens,
        )
        self._generations: dict[int, Generation] = {}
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
        limit = self.limits.max_context - (request.max_tokens != 0)
        if len(request.prompt) > limit:
            raise RequestError(
                f"prompt is too long: {len(request.prompt)} tokens > {limit} maximum",
                param="prompt",
                code="context_length_exceeded",
            )
        if not 0 <= request.top_logprobs <= MAX_TOP_LOGPROBS:
            raise RequestError(
                f"top_logprobs must be between 0 and {MAX_TOP_LOGPROBS}", param="top_logprobs"
            )
        size = self.config.vocabulary_size
        for param, tokens in (
            ("prompt", request.prompt),
            ("logit_bias", request.sampling.logit_bias),
            ("forced_prefix", request.sampling.forced_prefix),
        ):
            for token in tokens:
                if not 0 <= token < size:
                    message = f"{param} has the token id {token}, but ids run from 0 to {size - 1}"
                    raise RequestError(message, param=param)

    def submit(self, request: Request) -> int:
        """Queue a request. Its outputs from `step` carry the id that this returns."""
        self.check(request)
        request_id = next(self._ids)
        generation = Generation(
            request_id, request, self.limits.max_context, self.tokenizer, self.end_tokens
        )
        self._generations[request_id] = generation
        self.scheduler.add(generation.job)
        return request_id

    def cancel(self, request_id: int) -> None:
        """Drop a request and free its pages. One that has ended is ignored."""
        if generation := self._generations.pop(request_id, None):
            self.scheduler.remove(generation.job)

    def step(self) -> list[Output]:
        """Run one batch. Each request that got a token, or ended, gives one output."""
        chunks = self.scheduler.schedule()
        if not chunks:
            return []
        generations = [self._generations[chunk.job.id] for chunk in chunks]
        logits, hidden = self._runner.forward(chunks)

        # The device is busy with the forward pass until its results are asked for.
        offset = 0
        for chunk, generation in zip(chunks, generations, strict=True):
            if chunk.admitted:
                self._start(chunk, generation)
            if chunk.job.reuse_limit is not None:
                self._score_prompt(chunk, generation, np.asarray(hidden)[offset:])
            offset += chunk.end - chunk.start
            self.scheduler.commit(chunk)

        slot_of_row = {row: chunk.job.slot for row, chunk in enumerate(chunks) if chunk.is_last}
        top = max(generation.request.top_logprobs for generation in generations)
        sampled = self._runner.sample(logits, slot_of_row, top)
        outputs = [generations[row].accept(sampled[row]) for row in slot_of_row]
        for output in outputs:
            if output.finish_reason:
                self.cancel(output.request_id)
        return outputs

    def _start(self, chunk: Chunk, generation: Generation) -> None:
        if generation.cached_tokens is None:
            generation.cached_tokens = chunk.start
        request = generation.request
        self._runner.start(
            chunk.job.slot, request.sampling, generation.seed, request.prompt, generation.output
        )

    def _score_prompt(self, chunk: Chunk, generation: Generation, hidden: np.ndarray) -> None:
        # After a preemption, the chunk may start among tokens that are scored already.
        first = max(chunk.start, chunk.job.reuse_limit or 0)
        request = generation.request
        following = request.prompt[first + 1 : chunk.end + 1]
        generation.add_prompt_scores(
            self._runner.score(hidden[first - chunk.start :], following, request.top_logprobs)
        )
