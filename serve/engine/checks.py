"""What the engine refuses before it starts: requests that it cannot run, and faulty processors."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import numpy as np

from callwright.sampling.errors import wrong_type
from callwright.sampling.logprobs import MAX_TOP_LOGPROBS
from callwright.sampling.processors import (
    Processor,
    apply_processor,
    make_processor_settings,
    make_processor_state,
    observe_token,
)
from callwright.sampling.spans import MAX_SPANS, Span
from callwright.serve.engine.images import ImageFormat, PlacedImage
from callwright.serve.engine.request import Request
from callwright.serve.errors import RequestError, too_long
from callwright.serve.startup_errors import StartupError
from callwright.serve.tokenizer import Tokenizer

MAX_OWN_SPANS = MAX_SPANS // 2  # the others are the constraint's


@dataclass(frozen=True)
class RequestChecker:
    max_context: int
    vocabulary_size: int
    processors: Sequence[Processor]
    tokenizer: Tokenizer
    image_format: ImageFormat | None

    def check(self, request: Request) -> list[Span]:
        """Raises RequestError, or returns the request's spans along with its processors'."""
        if not isinstance(request, Request):
            raise wrong_type("request", "a Request", request)
        limit = self.max_context - (request.max_tokens != 0)
        if len(request.prompt) > limit:
            raise too_long(len(request.prompt), limit)
        if not 0 <= request.top_logprobs <= MAX_TOP_LOGPROBS:
            raise RequestError(
                f"top_logprobs must be between 0 and {MAX_TOP_LOGPROBS}", param="top_logprobs"
            )
        spans = [*request.sampling.spans, *self._processor_spans(request)]
        if len(spans) > MAX_OWN_SPANS:
            raise RequestError(f"a request can have at most {MAX_OWN_SPANS} spans", param="spans")
        size = self.vocabulary_size
        for param, tokens in (
            ("prompt", request.prompt),
            ("logit_bias", request.sampling.logit_bias),
            ("stop_token_ids", request.stop_token_ids),
            ("bad_words", [token for word in request.bad_words for token in word]),
            ("spans", [token for span in spans for token in span.tokens]),
        ):
            for token in (min(tokens), max(tokens)) if tokens else ():
                if not 0 <= token < size:
                    message = f"{param} has the token id {token}, but ids run from 0 to {size - 1}"
                    raise RequestError(message, param=param)
        if not all(0 <= place <= len(request.prompt) for place in request.boundaries):
            raise RequestError("boundaries must lie within the prompt", param="boundaries")
        self.place_images(request)
        return spans

    def place_images(self, request: Request) -> list[PlacedImage]:
        if not request.images:
            return []
        if self.image_format is None:
            raise RequestError(
                "the request has images, and this model reads only text", param="images"
            )
        return self.image_format.place(request.images, request.prompt)

    def _processor_spans(self, request: Request) -> list[Span]:
        loaded = {one.name: one for one in self.processors}
        spans: list[Span] = []
        for name, given in request.sampling.processors.items():
            if (processor := loaded.get(name)) is None:
                message = f"processors names {name!r}, but --processor loaded only {list(loaded)}"
                raise RequestError(message, param="processors")
            try:
                settings = processor.resolve(given)
                if processor.spans:
                    spans += processor.spans(settings, self.tokenizer.encode)
            except Exception as error:  # `spans` is the researcher's code
                raise RequestError(f"processors: {error}", param="processors") from error
        return spans


def check_processors(processors: Sequence[Processor], vocabulary_size: int) -> None:
    """Trace each one, so that a fault in it shows before the weights are loaded."""
    names = [one.name for one in processors]
    if len(set(names)) < len(names):
        raise StartupError(f"two processors have the same name: {names}")
    logits, one_row = np.zeros((1, vocabulary_size), np.float32), np.ones(1, np.int32)

    def trace(processor: Processor) -> None:
        state, settings = make_processor_state(processor), make_processor_settings(processor, {})
        jax.eval_shape(lambda *parts: apply_processor(processor, *parts), logits, state, settings)
        jax.eval_shape(
            lambda *parts: observe_token(processor, *parts), state, one_row, settings, one_row > 0
        )

    for processor in processors:
        try:
            trace(processor)
        except Exception as error:
            raise StartupError(f"the processor {processor.name!r} fails: {error}") from error
