"""What the engine refuses before it starts: requests that it cannot run, and faulty processors."""

import functools
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax
import numpy as np

from callwright.model.batch import FINAL_NORM, NO_LAYER
from callwright.model.config import ModelConfig
from callwright.model.layers.lora import NO_ADAPTER
from callwright.sampling.errors import wrong_type
from callwright.sampling.logprobs import MAX_TOP_LOGPROBS
from callwright.sampling.processors import Processor
from callwright.sampling.spans import MAX_SPANS, ByProcessor, Span
from callwright.sampling.trial import run_processor
from callwright.serve.engine.adapters import LoadedAdapter
from callwright.serve.engine.images import ImageFormat, PlacedImage
from callwright.serve.engine.request import Request
from callwright.serve.engine.sequence import RequestPlan
from callwright.serve.errors import RequestError, too_long
from callwright.serve.startup_errors import StartupError
from callwright.serve.tokenizer import Tokenizer

MAX_OWN_SPANS = MAX_SPANS // 2  # the others are the constraint's


@dataclass(frozen=True)
class RequestChecker:
    max_context: int
    config: ModelConfig
    processors: Sequence[Processor]
    tokenizer: Tokenizer
    image_format: ImageFormat | None
    find_adapter: Callable[[str], LoadedAdapter]
    has_controls: bool
    """Whether the steps that take `Controls` are compiled."""

    def check(self, request: Request) -> RequestPlan:
        """Raises RequestError, or says what the request needs."""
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
        size = self.config.vocabulary_size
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
        if request.scored_from > len(request.prompt):
            raise RequestError("scored_from must lie within the prompt", param="scored_from")
        stepping = [
            one for one in self.processors if one.step and one.name in request.sampling.processors
        ]
        _check_partners(request, spans, stepping)
        adapter = None if request.adapter is None else self.find_adapter(request.adapter)
        tapped_layer = self._tapped_layer(request, stepping)
        return RequestPlan(
            spans=spans,
            images=self._place_images(request),
            adapter=adapter.slot if adapter else NO_ADAPTER,
            tapped_layer=tapped_layer,
            is_controlled=self._needs_controls(request, tapped_layer) or adapter is not None,
            has_step=bool(stepping),
            salt=_salt(request, adapter),
        )

    def _tapped_layer(self, request: Request, stepping: Sequence[Processor]) -> int:
        layers = {one.hidden_layer for one in stepping if one.hidden_layer is not None}
        if "hidden" in request.returns and request.hidden_layer != FINAL_NORM:
            self._check_layer("hidden_layer", request.hidden_layer)
            layers.add(request.hidden_layer)
        if len(layers) > 1:
            message = f"a request and its processors can read one layer, not {sorted(layers)}"
            raise RequestError(message, param="hidden_layer")
        return min(layers, default=NO_LAYER)

    def _needs_controls(self, request: Request, tapped_layer: int) -> bool:
        if steering := request.steering:
            self._check_layer("steering", steering.layer)
            if len(steering.vector) != (size := self.config.hidden_size):
                message = f"the steering vector needs {size} numbers, not {len(steering.vector)}"
                raise RequestError(message, param="steering")
        if (routes := "routed_experts" in request.returns) and not self.config.experts:
            raise RequestError("this model has no experts to route to", param="returns")
        is_needed = bool(steering or routes or tapped_layer != NO_LAYER)
        if is_needed and not self.has_controls:
            message = "steering, a layer's output and the routed experts need --introspect"
            raise RequestError(message, param="steering" if steering else "returns")
        return is_needed

    def _check_layer(self, param: str, layer: int) -> None:
        if not 0 <= layer < (count := self.config.layer_count):
            message = f"{param} names layer {layer}, but layers run from 0 to {count - 1}"
            raise RequestError(message, param=param)

    def _place_images(self, request: Request) -> list[PlacedImage]:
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


def _check_partners(request: Request, spans: Sequence[Span], stepping: Sequence[Processor]) -> None:
    """A span or a coupled request that needs a processor must have it on."""
    for span in spans:
        if isinstance(trigger := span.trigger, ByProcessor) and all(
            one.name != trigger.name for one in stepping
        ):
            message = f"a span waits for {trigger.name!r}, which is not on, or has no step"
            raise RequestError(message, param="spans")
    if len(request.coupled) != (wanted := max((one.coupled for one in stepping), default=0)):
        message = (
            f"its processors take {wanted} coupled requests, but it has {len(request.coupled)}"
        )
        raise RequestError(message, param="coupled")


def _salt(request: Request, adapter: LoadedAdapter | None) -> bytes:
    """What else than the tokens decides a request's entries in the cache."""
    steering = request.steering and (request.steering.layer, request.steering.vector.tobytes())
    return hashlib.sha256(repr((adapter, steering)).encode()).digest()


def check_processors(
    processors: Sequence[Processor],
    size: int,
    hidden_size: int = 1,
    layer_count: int = 0,
    max_context: int = 1,
) -> None:
    """Trace each one, so that a fault in it shows before the weights are loaded.

    `size` is the vocabulary's.
    """
    names = [one.name for one in processors]
    if len(set(names)) < len(names):
        raise StartupError(f"two processors have the same name: {names}")

    def trace(one: Processor) -> None:
        if one.hidden_layer not in (None, *range(FINAL_NORM, layer_count)):
            raise ValueError(f"its hidden_layer must be from -1 to {layer_count - 1}")
        hidden, coupled = (
            np.zeros(hidden_size, np.float32),
            np.zeros((one.coupled, size), np.float32),
        )
        trial = functools.partial(run_processor, one, np.zeros(size), max_context=max_context)
        jax.eval_shape(lambda: trial(hidden=hidden, coupled=coupled).logits)

    for processor in processors:
        try:
            trace(processor)
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            raise StartupError(f"the processor {processor.name!r} fails: {cause}") from error
