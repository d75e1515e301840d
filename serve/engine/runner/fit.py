"""Whether a model fits a device, and what would, from arithmetic alone."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

from callwright.kernels_pallas.registry import kernels_for
from callwright.model.checkpoint.describe import quantization_of
from callwright.model.sharding.parameters import bytes_per_device
from callwright.model.transformer import Transformer
from callwright.serve.engine.runner.limits import plan_limits
from callwright.serve.options import EngineOptions, option_choices
from callwright.serve.startup_errors import EXPLAINED, StartupError


@dataclass(frozen=True)
class QuantizationFit:
    quantize: str
    weights: int
    """Bytes on each device."""
    max_context: int
    """0 if the model does not fit."""


def context_left(model: Transformer, options: EngineOptions, memory: int, platform: str) -> int:
    """The longest request that a device with this much memory could serve, or 0."""
    try:
        free = memory - bytes_per_device(model)
        return plan_limits(model, kernels_for("xla", platform), options, free).max_context
    except StartupError:
        return 0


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
            model = build(own)
        except EXPLAINED:  # a converted checkpoint stays as it is
            continue
        context = context_left(model, own, memory, platform)
        fits.append(QuantizationFit(name, bytes_per_device(model), context))
    return fits


def check_fit(
    model: Transformer,
    build: Callable[[EngineOptions], Transformer],
    options: EngineOptions,
    memory: int,
    platform: str,
) -> None:
    """Refuse a model before its weights are downloaded, and say what would fit."""
    if context_left(model, options, memory, platform):
        return
    fitting = [
        f"--quantize {one.quantize} (for a context of {one.max_context:,})"
        for one in quantization_fits(build, options, memory, platform)
        if one.max_context
    ]
    advice = "It needs more devices, a smaller quantization, or less for --cache-tokens"
    raise StartupError(
        f"the weights need {bytes_per_device(model) / 2**30:.1f} GiB on each device, which has "
        f"{memory / 2**30:.1f} GiB and must hold the steps and the cache too. "
        + (f"It would fit with {' or '.join(fitting)}" if fitting else advice)
    )
