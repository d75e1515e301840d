"""What would make a model fit a device, from arithmetic alone."""

import dataclasses
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from callwright.model.checkpoint.describe import quantization_of
from callwright.model.sharding.parameters import bytes_per_device
from callwright.model.transformer import Transformer
from callwright.serve.engine.runner.adapter_room import adapter_bytes
from callwright.serve.engine.runner.fit import (
    context_left,
    fitted,
    host_layers_needed,
    host_layers_of,
    limits_by_arithmetic,
    with_host_experts,
)
from callwright.serve.options import EngineOptions, option_choices
from callwright.serve.startup_errors import EXPLAINED, StartupError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class QuantizationFit:
    quantize: str
    weights: int
    """Bytes on each device."""
    max_context: int
    """0 if the model does not fit."""
    host_expert_layers: int = 0


def quantization_fits(
    build: Callable[[EngineOptions], Transformer],
    options: EngineOptions,
    memory: int,
    platform: str,
) -> list[QuantizationFit]:
    """One for each `--quantize`. There are none for a checkpoint that is quantized already."""
    if quantization_of(build(dataclasses.replace(options, quantize="none"))) != "none":
        return []
    fits = []
    for name in option_choices("quantize"):
        own = dataclasses.replace(options, quantize=name)  # type: ignore[arg-type]
        try:
            model = fitted(build(own), own, memory, platform)
        except EXPLAINED:  # a converted checkpoint stays as it is
            continue
        context = context_left(model, own, memory, platform)
        fits.append(QuantizationFit(name, bytes_per_device(model), context, host_layers_of(model)))
    return fits


def remedies(
    fits: Sequence[QuantizationFit],
    build: Callable[[EngineOptions], Transformer],
    options: EngineOptions,
    memory: int,
    platform: str,
) -> str:
    """Sentences that name flags which would make it fit."""
    room, least = (memory, platform), options.max_context or 1
    contexts = {f"--quantize {one.quantize}": one.max_context for one in fits}
    contexts.pop(f"--quantize {options.quantize}", None)
    if build(options).config.vision:
        own = dataclasses.replace(options, text_only=True)
        contexts["--text-only"] = context_left(fitted(build(own), own, *room), own, *room)
    fitting = [
        f"{flag} (for a context of {context:,})"
        for flag, context in contexts.items()
        if context >= least
    ]
    sentences = [f"It would fit with {' or '.join(fitting)}"] if fitting else []

    own, flags = options, ""
    if not fitting and options.quantize == "none" and "--quantize int4" in contexts:
        own, flags = dataclasses.replace(options, quantize="int4"), "--quantize int4 "
    if layers := host_layers_needed(model := build(own), own, *room, options.max_context):
        size = bytes_per_device(with_host_experts(model, layers), on_host=True) / 2**30
        sentences.append(
            f"{flags}--host-expert-layers {layers} would fit it, at a cost in speed and "
            f"{size:.0f} GiB of host memory for each device"
        )
    return ". ".join(sentences) or "It needs more devices, or less for the cache or adapters"


def check_fit(
    model: Transformer,
    build: Callable[[EngineOptions], Transformer],
    options: EngineOptions,
    memory: int,
    platform: str,
) -> None:
    """Refuse a model before its weights are downloaded, and say what would fit."""
    room = options, memory, platform
    if context_left(model, *room):
        return
    if options.cache_tokens and limits_by_arithmetic(model, *room, keeps_reserve=False):
        logger.warning("--cache-tokens takes memory that the steps may need")
        return
    weights = bytes_per_device(model) + adapter_bytes(model, options)
    raise StartupError(
        f"the weights need {weights / 2**30:.1f} GiB on each device, which has "
        f"{memory / 2**30:.1f} GiB and must hold the steps and the cache too. "
        + remedies(quantization_fits(build, *room), build, *room)
    )
