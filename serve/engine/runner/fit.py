"""Whether a model fits a device, and in which layout, from arithmetic alone."""

import bisect
import dataclasses
from collections.abc import Callable

from callwright.kernels_pallas.registry import Kernels, kernels_for
from callwright.model.layers.vision import estimated_scratch
from callwright.model.sharding.parameters import bytes_per_device, replace_nodes
from callwright.model.transformer import Transformer
from callwright.serve.engine.runner.adapter_room import adapter_bytes
from callwright.serve.engine.runner.limits import EngineLimits, plan_limits
from callwright.serve.options import EngineOptions
from callwright.serve.startup_errors import EXPLAINED, StartupError

_USABLE_CONTEXT = 1 << 11  # with less, a model does not count as fitting
_LEAST_CONTEXT, _USEFUL_CONTEXT = 1 << 14, 1 << 15  # for an agent
_WORTHWHILE_GAIN = 1.5  # in cached tokens, for which a single stream may decode more slowly
_MOST_HOST_SHARE = 1 / 4  # of the layers, unless more are asked for


def limits_within(
    model: Transformer,
    kernels: Kernels,
    options: EngineOptions,
    memory: int,
    *,
    keeps_reserve: bool = False,
) -> EngineLimits:
    """What `serve` would come to on a device with this much memory."""
    if (free := memory - bytes_per_device(model) - adapter_bytes(model, options)) < 0:
        raise StartupError("the weights alone need more memory than there is")
    tower_bytes = tower_reserve(model, options)
    return plan_limits(model, kernels, options, free, tower_bytes, keeps_reserve=keeps_reserve)


def tower_reserve(model: Transformer, options: EngineOptions) -> int:
    vision = model.config.vision
    return estimated_scratch(vision, options.image_tokens) if vision else 0


def context_left(model: Transformer, options: EngineOptions, memory: int, platform: str) -> int:
    """The longest request that a device with this much memory could serve, or 0."""
    limits = limits_by_arithmetic(model, options, memory, platform)
    return limits.max_context if limits and is_usable(limits, model, options) else 0


def is_usable(limits: EngineLimits, model: Transformer, options: EngineOptions) -> bool:
    return limits.max_context >= _wanted(model, options, _USABLE_CONTEXT)


def limits_by_arithmetic(
    model: Transformer,
    options: EngineOptions,
    memory: int,
    platform: str,
    *,
    keeps_reserve: bool = True,
) -> EngineLimits | None:
    kernels = kernels_for("xla", platform)
    try:
        return limits_within(model, kernels, options, memory, keeps_reserve=keeps_reserve)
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
    layers = host_layers_needed(model, options, memory, platform)
    is_few = layers and layers <= _MOST_HOST_SHARE * len(model.config.expert_layers)
    return with_host_experts(model, layers) if is_few else model


def _wanted(model: Transformer, options: EngineOptions, context: int) -> int:
    most = options.max_context or model.config.max_context
    return min(context, most, (options.cache_tokens or 0) // model.partition.ranks or context)


def host_layers_needed(
    model: Transformer,
    options: EngineOptions,
    memory: int,
    platform: str,
    context: int | None = None,
) -> int:
    """The fewest that leave this context, or else a useful one. It is 0 if no number does."""

    def is_enough(layers: int) -> bool:
        left = context_left(with_host_experts(model, layers), options, memory, platform)
        return left >= _wanted(model, options, context or _USEFUL_CONTEXT)

    counts = range(1, len(model.config.expert_layers) + 1)
    return [*counts, 0][bisect.bisect(counts, False, key=is_enough)]


def host_bytes_per_token(model: Transformer) -> int:
    """What one device fetches from host memory to decode a token."""
    if (experts := model.experts) is None:
        return 0
    return experts.host_bytes * experts.config.chosen // experts.expert_split.local
