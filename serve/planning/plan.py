"""Sizes a deployment as `serve` would, and compiles its steps to see what they need."""

import dataclasses
import functools
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.sharding import Mesh

from callwright.kernels_pallas.checks.compare import Checker
from callwright.kernels_pallas.registry import Kernels
from callwright.kernels_pallas.selection import select_kernels
from callwright.model.cache.layout import page_and_slot_bytes
from callwright.model.checkpoint.describe import quantization_of
from callwright.model.sharding.exchange import bytes_exchanged_per_token
from callwright.model.sharding.parameters import bytes_per_device
from callwright.model.transformer import Transformer
from callwright.model.workload import workload_of
from callwright.serve.engine.runner.adapter_room import adapter_bytes
from callwright.serve.engine.runner.advice import QuantizationFit
from callwright.serve.engine.runner.fit import (
    fitted,
    host_bytes_per_token,
    host_layers_of,
    is_usable,
    limits_by_arithmetic,
    limits_within,
    tower_reserve,
)
from callwright.serve.engine.runner.limits import (
    EngineLimits,
    check_cache_dtype,
    step_reserve,
    step_tokens_for,
)
from callwright.serve.engine.runner.programs import ModelPrograms
from callwright.serve.engine.sampler.programs import SamplerPrograms
from callwright.serve.options import EngineOptions
from callwright.serve.planning.compilers import (
    compile_for_one,
    compile_jitted,
    devices_of,
    missing_compiler,
    stand_in_for,
)
from callwright.serve.planning.launches import LaunchCounts, counted
from callwright.serve.planning.targets import Target
from callwright.serve.startup_errors import StartupError

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class MemoryPlan:
    """Bytes on each chip. The last three come from the compiler, and are None if it did not run."""

    available: int
    weights: int
    adapters: int = 0
    recurrent_state: int = 0
    cache: int = 0
    reserved_for_steps: int
    reserved_for_images: int = 0
    prefill_step: int | None = None
    decode_step: int | None = None
    sampler_step: int | None = None


@dataclass(frozen=True, kw_only=True)
class MeshPlan:
    """What a mesh would give, by arithmetic."""

    tensor_parallel: int
    expert_parallel: int
    data_parallel_attention: bool
    cache_tokens: int
    max_context: int
    bytes_exchanged_per_token: int


@dataclass(frozen=True, kw_only=True)
class DeploymentPlan:
    target: str
    fits: bool
    reason: str | None
    """Why it does not fit."""
    quantize: str
    tensor_parallel: int
    expert_parallel: int
    kernels: dict[str, dict[str, str]]
    memory_per_chip: MemoryPlan
    cache_tokens: int
    max_context: int
    max_batch: int
    programs: dict[str, LaunchCounts]
    """On a GPU, for each program that was compiled: `prefill`, `decode` and `sampler`."""
    bytes_read_per_token: int
    ms_per_token_lower_bound: float
    not_compiled: str | None = None
    """If the answer comes from arithmetic alone, why."""
    quantizations: Sequence[QuantizationFit] = ()
    """If none was asked for, what each `--quantize` would give, by arithmetic."""
    step_tokens: int = 0
    host_expert_layers: int = 0
    host_bytes_per_chip: int = 0
    host_bytes_per_token: int = 0
    data_parallel_attention: bool = False
    meshes: Sequence[MeshPlan] = ()
    """On several chips: without data-parallel attention, and with it."""


def mesh_plan(model: Transformer, options: EngineOptions, target: Target) -> MeshPlan:
    limits = limits_by_arithmetic(model, options, target.chip.memory, target.chip.platform)
    mesh = model.partition
    return MeshPlan(
        tensor_parallel=mesh.tensor,
        expert_parallel=mesh.expert,
        data_parallel_attention=mesh.is_data_parallel,
        cache_tokens=limits.cache_tokens if limits else 0,
        max_context=limits.max_context if limits else 0,
        bytes_exchanged_per_token=bytes_exchanged_per_token(model.config, model.precision, mesh),
    )


def make_plan(model: Transformer, options: EngineOptions, target: Target) -> DeploymentPlan:
    check_cache_dtype(options, target.chip.platform)
    not_compiled = missing_compiler(target)
    devices = [] if not_compiled else devices_of(target)
    room = options, target.chip.memory, target.chip.platform
    model = fitted(model, *room)
    kernels, weights = _kernels(model, options, target, devices), bytes_per_device(model)
    adapters = adapter_bytes(model, options)
    step_tokens = step_tokens_for(model, options, target.chip.memory - weights - adapters)
    memory = MemoryPlan(
        available=target.chip.memory,
        weights=weights,
        adapters=adapters,
        reserved_for_steps=step_reserve(model, step_tokens),
        reserved_for_images=tower_reserve(model, options),
    )
    limits, reason = _limits(model, kernels, options, memory, will_compile=bool(devices))
    if limits:
        page_bytes, slot_bytes = page_and_slot_bytes(model, kernels)
        memory = dataclasses.replace(
            memory,
            cache=limits.page_count * page_bytes,
            recurrent_state=limits.state_slots * slot_bytes,
        )
    counts: dict[str, LaunchCounts] = {}
    if limits and devices and not reason:
        mesh = model.partition.mesh(devices)
        memory, counts, reason = _with_steps(model, kernels, limits, mesh, memory)
    read = bytes_read_per_step(model, kernels)
    return DeploymentPlan(
        target=str(target),
        fits=reason is None,
        reason=reason,
        quantize=quantization_of(model),
        tensor_parallel=model.partition.tensor,
        expert_parallel=model.partition.expert,
        kernels=kernels.report(),
        memory_per_chip=memory,
        cache_tokens=limits.cache_tokens if limits else 0,
        max_context=limits.max_context if limits else 0,
        max_batch=limits.max_batch if limits else 0,
        programs=counts,
        bytes_read_per_token=read,
        ms_per_token_lower_bound=round(1000 * read / target.chip.bandwidth, 4),
        not_compiled=not_compiled,
        step_tokens=limits.step_tokens if limits else 0,
        host_expert_layers=host_layers_of(model),
        host_bytes_per_chip=bytes_per_device(model, on_host=True),
        host_bytes_per_token=host_bytes_per_token(model),
        data_parallel_attention=model.partition.is_data_parallel,
    )


def _kernels(
    model: Transformer, options: EngineOptions, target: Target, devices: Sequence[Any]
) -> Kernels:
    if devices:
        logger.info("Compiling the kernels for %s", target)
        device = devices[0]
        checker = Checker(
            "compiles for", lambda run, _, given: compile_for_one(device, run, *given)
        )
    else:
        device, checker = stand_in_for(target), Checker("not compiled for", None)
    choices = options.kernels, workload_of(model), device, checker
    return select_kernels(*choices, quantize_activations=options.quantize_activations)


def compile_step(
    model: Transformer,
    kernels: Kernels,
    limits: EngineLimits,
    mesh: Mesh,
    tokens: int,
    **options: Any,
) -> Any:
    programs = ModelPrograms(model, kernels, limits, mesh)
    return compile_jitted(programs.forward, mesh, *programs.forward_operands(tokens), **options)


def compile_sampler(
    model: Transformer,
    kernels: Kernels,
    limits: EngineLimits,
    mesh: Mesh,
    tokens: int,
    **options: Any,
) -> Any:
    programs = ModelPrograms(model, kernels, limits, mesh)
    words = model.config.vocabulary_size, programs.logits_width, programs.logits_placement
    sampler = SamplerPrograms(limits.max_batch, *words)
    return compile_jitted(
        sampler.sample, mesh, *sampler.sample_operands(limits.rows_for(tokens)), **options
    )


def _limits(
    model: Transformer,
    kernels: Kernels,
    options: EngineOptions,
    memory: MemoryPlan,
    *,
    will_compile: bool,
) -> tuple[EngineLimits | None, str | None]:
    try:
        limits = limits_within(
            model, kernels, options, memory.available, keeps_reserve=not will_compile
        )
    except StartupError as error:
        return None, str(error)
    if limits.max_context < (options.max_context or 0):
        return limits, f"the cache holds {limits.max_context} tokens, fewer than --max-context"
    if not is_usable(limits, model, options):
        return limits, f"the cache holds only {limits.max_context} tokens"
    return limits, None


def _with_steps(
    model: Transformer, kernels: Kernels, limits: EngineLimits, mesh: Mesh, memory: MemoryPlan
) -> tuple[MemoryPlan, dict[str, LaunchCounts], str | None]:
    too_large = (
        "a step needs more memory than is left. Try less for --step-tokens or --cache-tokens"
    )
    decoded = min(limits.slots_per_rank, limits.step_tokens)
    programs = {
        "prefill": (compile_step, limits.step_tokens),
        "decode": (compile_step, decoded),
        "sampler": (compile_sampler, decoded),
    }
    needs, counts = {}, {}
    for name, (compile_one, tokens) in programs.items():
        logger.info("Compiling %s, for %d tokens", name, tokens)
        compiling = functools.partial(compile_one, model, kernels, limits, mesh, tokens)
        try:
            if mesh.devices.flat[0].platform == "gpu":
                compiled, counts[name] = counted(compiling)
            else:
                compiled = compiling()
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            return memory, counts, f"{too_large}. The compiler says: {str(error).splitlines()[0]}"
        usage = compiled.memory_analysis()
        results = usage.output_size_in_bytes - usage.alias_size_in_bytes
        needs[f"{name}_step"] = usage.temp_size_in_bytes + results
    taken = memory.weights + memory.adapters + memory.cache + memory.recurrent_state
    reason = too_large if max(needs.values()) > memory.available - taken else None
    return dataclasses.replace(memory, **needs), counts, reason


def bytes_read_per_step(model: Transformer, kernels: Kernels, streams: int = 1) -> int:
    """The weights and state that one chip reads to decode, if tokens choose experts uniformly.

    It leaves out the KV cache, whose share depends on the length of the context.
    """
    unread = [model.vision, model.drafter, None if model.head is None else model.embedding]
    total = bytes_per_device(model) - sum(
        bytes_per_device(one) for one in unread if one is not None
    )
    if (experts := model.experts) is not None:
        routed = bytes_per_device(experts.gate_up) + bytes_per_device(experts.down)
        total -= round(routed * (1 - experts.config.chosen / experts.config.count) ** streams)
    return total + streams * page_and_slot_bytes(model, kernels)[1]
