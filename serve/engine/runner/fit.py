"""Whether a model fits a device, and what would, from arithmetic alone."""

import bisect
import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

from callwright.kernels_pallas.registry import Kernels, kernels_for
from callwright.model.checkpoint.describe import quantization_of
from callwright.model.layers.vision import estimated_scratch
from callwright.model.sharding.parameters import bytes_per_device, replace_nodes
from callwright.model.transformer import Transformer
from callwright.serve.engine.runner.limits import EngineLimits, plan_limits
from callwright.serve.options import EngineOptions, option_choices
from callwright.serve.startup_errors import EXPLAINED, StartupError

_LEAST_CONTEXT, _USEFUL_CONTEXT = 1 << 14, 1 << 15  # for an agent
_WORTHWHILE_GAIN = 1.5  # in cached tokens, for which a single stream may decode more slowly
_MOST_HOST_SHARE = 1 / 4  # of the layers, unless more are asked for


@dataclass(frozen=True)
class QuantizationFit:
    quantize: str
    weights: int
    """Bytes on each device."""
    max_context: int
    """0 if the model does not fit."""
    host_expert_layers: int = 0


def limits_within(
    model: Transformer, kernels: Kernels, options: EngineOptions, memory: int
) -> EngineLimits:
    """What `serve` would come to on a device with this much memory."""
    if (weights := bytes_per_device(model)) > memory:
        raise StartupError(
            "the weights alone need more memory than there is. Try --quantize, or more chips"
        )
    return plan_limits(model, kernels, options, memory - weights, tower_reserve(model, options))


def tower_reserve(model: Transformer, options: EngineOptions) -> int:
    vision = model.config.vision
    return estimated_scratch(vision, options.image_tokens) if vision else 0


def context_left(model: Transformer, options: EngineOptions, memory: int, platform: str) -> int:
    """The longest request that a device with this much memory could serve, or 0."""
    limits = limits_by_arithmetic(model, options, memory, platform)
    return limits.max_context if limits else 0


def limits_by_arithmetic(
    model: Transformer, options: EngineOptions, memory: int, platform: str
) -> EngineLimits | None:
    try:
        return limits_within(model, kernels_for("xla", platform), options, memory)
    except StartupError:
        return None


def mesh_choices(
    build: Callable[[EngineOptions], Transformer], options: EngineOptions
) -> list[Transformer]:
    """The model without data-parallel attention, and with it if the options and devices allow."""
    plain = build(dataclasses.replace(options, data_parallel_attention="off"))
    return [plain, other] if (other := _data_parallel(build, options)) else [plain]


def _data_parallel(
    build: Callable[[EngineOptions], Transformer], options: EngineOptions
) -> Transformer | None:
    try:
        return build(dataclasses.replace(options, data_parallel_attention="on"))
    except EXPLAINED:
        return None


def with_best_mesh(
    model: Transformer,
    build: Callable[[EngineOptions], Transformer],
    options: EngineOptions,
    memory: int,
    platform: str,
) -> Transformer:
    """Data-parallel attention is the default if it caches far more, at no cost in context."""
    if options.data_parallel_attention != "auto" or model.partition.device_count == 1:
        return model
    other = _data_parallel(build, options)
    if other is None or other.partition.device_count != model.partition.device_count:
        return model
    before, after = (limits_by_arithmetic(one, options, memory, platform) for one in (model, other))
    if before and after and after.max_context >= before.max_context:
        return other if after.cache_tokens >= _WORTHWHILE_GAIN * before.cache_tokens else model
    return model


def with_host_experts(model: Transformer, layers: int) -> Transformer:
    """A copy of a model with no weights, with this many layers' experts in host memory."""
    most = len(model.config.expert_layers)
    if layers > most:
        raise StartupError(f"--host-expert-layers is {layers}, but {most} layers have experts")
    if not layers or model.experts is None:
        return model
    return replace_nodes(model, [(model.experts, model.experts.with_host_layers(layers))])


def host_layers_of(model: Transformer) -> int:
    return model.experts.host_layers if model.experts else 0


def fitted(model: Transformer, options: EngineOptions, memory: int, platform: str) -> Transformer:
    """Move a few layers' experts to the host, for a GPU that a 4-bit model nearly fits.

    A larger quantization is left as it is, because a smaller one would serve it better.
    """
    is_packed = model.experts and model.experts.down.formats[-1].rows_per_byte > 1
    if options.host_expert_layers is not None or platform != "gpu" or not is_packed:
        return model
    if context_left(model, options, memory, platform) >= _wanted(model, options, _LEAST_CONTEXT):
        return model
    layers = _host_layers_needed(model, options, memory, platform)
    is_few = layers and layers <= _MOST_HOST_SHARE * len(model.config.expert_layers)
    return with_host_experts(model, layers) if is_few else model


def _wanted(model: Transformer, options: EngineOptions, context: int) -> int:
    most = options.max_context or model.config.max_context
    return min(context, most, options.cache_tokens or context)


def _host_layers_needed(
    model: Transformer, options: EngineOptions, memory: int, platform: str
) -> int:
    """The fewest that leave a useful context, or 0 if no number does."""

    def is_enough(layers: int) -> bool:
        left = context_left(with_host_experts(model, layers), options, memory, platform)
        return left >= _wanted(model, options, _USEFUL_CONTEXT)

    counts = range(1, len(model.config.expert_layers) + 1)
    return [*counts, 0][bisect.bisect(counts, False, key=is_enough)]


def host_bytes_per_token(model: Transformer) -> int:
    """What one device fetches from host memory to decode a token."""
    if (experts := model.experts) is None:
        return 0
    return experts.host_bytes * experts.config.chosen // experts.expert_split.local


def advice_on_host_experts(
    model: Transformer, options: EngineOptions, memory: int, platform: str
) -> str:
    layers = _host_layers_needed(model, options, memory, platform)
    return f"--host-expert-layers {layers} would fit it, at a cost in speed" if layers else ""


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
    sentences = [
        f"the weights need {bytes_per_device(model) / 2**30:.1f} GiB on each device, which has "
        f"{memory / 2**30:.1f} GiB and must hold the steps and the cache too",
        advice_on_host_experts(model, options, memory, platform),
        f"It would fit with {' or '.join(fitting)}" if fitting else advice,
    ]
    raise StartupError(". ".join(filter(None, sentences)))
