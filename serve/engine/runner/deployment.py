"""Loads a model onto its devices. Every host does this, and all must make the same choices."""

import contextlib
import dataclasses
import logging
import signal
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
from jax.sharding import Mesh

from callwright.kernels_pallas.registry import Kernels
from callwright.kernels_pallas.selection import check_choice, select_kernels
from callwright.model.adapters import Adapters
from callwright.model.checkpoint.describe import describe_model
from callwright.model.checkpoint.files import Checkpoint
from callwright.model.checkpoint.formats.orbax.manifest import Manifest
from callwright.model.checkpoint.load import load_model
from callwright.model.checkpoint.random_weights import with_random_weights
from callwright.model.checkpoint.weight_loader import WeightLoader
from callwright.model.config import Precision
from callwright.model.families import read_config
from callwright.model.sharding.mesh import choose_partition, flags_of
from callwright.model.sharding.parameters import bytes_per_device, parameters_of
from callwright.model.transformer import Transformer
from callwright.model.workload import workload_of
from callwright.serve.engine.images import ImageFormat
from callwright.serve.engine.runner.adapter_room import adapter_sizes, without_adapter_files
from callwright.serve.engine.runner.advice import check_fit
from callwright.serve.engine.runner.executables import ExecutableCache
from callwright.serve.engine.runner.fit import (
    fitted,
    host_bytes_per_token,
    host_layers_of,
    with_best_mesh,
    with_host_experts,
)
from callwright.serve.engine.runner.hosts import Hosts
from callwright.serve.engine.runner.image_encoder import ImageEncoder
from callwright.serve.engine.runner.limits import (
    EngineLimits,
    check_cache_dtype,
    check_host_cache,
    check_weights_fit,
    free_bytes,
    plan_limits,
    report_cut_context,
)
from callwright.serve.engine.runner.worker import Worker, own_copy
from callwright.serve.options import EngineOptions
from callwright.serve.startup_errors import StartupError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Deployment:
    hosts: Hosts
    kernels: Kernels
    limits: EngineLimits
    worker: Worker
    encoder: ImageEncoder | None

    @property
    def model(self) -> Transformer:
        return self.worker.model


def abstract_model(
    values: dict[str, Any],
    manifest: Manifest | None,
    options: EngineOptions,
    device_count: int,
    *,
    use_all: bool = False,
) -> Transformer:
    """Build the model that config.json and the options describe, with shapes but no weights."""
    config = read_config(values)
    config = dataclasses.replace(config, vision=None) if options.text_only else config
    if options.speculate == "mtp":
        if config.delta is None or config.streams:
            raise StartupError(
                f"--speculate mtp is for the Qwen3.5 family, and this model is {config.family}. "
                "Try --speculate lookup"
            )
        config = dataclasses.replace(config, has_drafter=True)
    if (options.max_context or 0) > config.max_context:
        raise StartupError(
            f"--max-context {options.max_context} is beyond this model's {config.max_context} "
            "tokens. A YaRN `rope_scaling` in its config.json extends that"
        )
    sizes = {"tensor": options.tensor_parallel, "expert": options.expert_parallel}
    is_data_parallel = options.data_parallel_attention == "on"
    partition = choose_partition(
        config, device_count, use_all=use_all, is_data_parallel=is_data_parallel, **sizes
    )
    if (options.max_batch or 0) % partition.ranks:
        raise StartupError(
            f"--max-batch must be a multiple of {partition.ranks}, the number of ranks of "
            "--data-parallel-attention"
        )
    precision = Precision.named(options.dtype, options.quantize, options.kv_cache_dtype)
    model = describe_model(config, precision, partition, values=values, manifest=manifest)
    return with_host_experts(model, options.host_expert_layers or 0)


def open_checkpoint(model: str | Path | Checkpoint, options: EngineOptions) -> Checkpoint:
    if isinstance(model, Checkpoint):
        return model
    return Checkpoint(
        model, revision=options.revision, mmproj=options.mmproj, text_only=options.text_only
    )


def describe(checkpoint: Checkpoint, options: EngineOptions, hosts: Hosts) -> Transformer:
    """Build the abstract model and check the options, before any weights are downloaded."""
    values = checkpoint.read_json("config.json")
    converted = checkpoint.manifest.id if checkpoint.manifest else None
    hosts.agree(options=options, config=values, conversion=converted)

    def build(own: EngineOptions) -> Transformer:
        count = jax.device_count()
        return abstract_model(values, checkpoint.manifest, own, count, use_all=hosts.count > 1)

    model, device = build(options), jax.local_devices()[0]
    if options.random_weights and model.config.ngrams:
        raise StartupError("--random-weights cannot make this model's n-gram table")
    check_cache_dtype(options, jax.default_backend())
    check_choice(options.kernels, device)
    check_host_cache(options)
    if device.platform != "cpu":
        memory = min(hosts.gather(device.memory_stats()["bytes_limit"]))
        room = without_adapter_files(model, options), memory, device.platform
        model = fitted(with_best_mesh(model, build, *room), *room)
        check_fit(model, build, *room)
    check_weights_fit(model, jax.local_devices()[: model.partition.device_count])
    return model


def deploy(
    checkpoint: Checkpoint,
    model: Transformer,
    options: EngineOptions,
    hosts: Hosts,
    image_format: ImageFormat | None = None,
    step_cache: Path | None = None,
) -> Deployment:
    """Load the weights and choose the kernels. Only the first host passes `image_format`."""
    partition, mesh = model.partition, model.partition.mesh(jax.devices())
    logger.info(
        "Using %d of %d devices (%s), each with %.1f GiB",
        *(mesh.size, jax.device_count(), flags_of(partition), bytes_per_device(model) / 2**30),
    )
    if layers := host_layers_of(model):
        logger.warning(
            "The experts of %d layers stay in host memory (--host-expert-layers), so each token "
            "fetches %d MB from there",
            *(layers, host_bytes_per_token(model) // 10**6),
        )
    adapters = _empty_adapters(model, options, mesh)
    if options.random_weights:
        logger.warning("The weights are random, so replies mean nothing")
        model = with_random_weights(model, mesh)
    else:
        model = load_model(checkpoint, model, mesh)
    kernels = select_kernels(
        options.kernels, workload_of(model), quantize_activations=options.quantize_activations
    )
    for operation, entry in kernels.report().items():
        logger.info("Kernel %s: %s (%s)", operation, entry["implementation"], entry["reason"])
    hosts.agree(kernels=[entry["implementation"] for entry in kernels.report().values()])

    with explaining_first_steps():
        encoder = ImageEncoder(own_copy(model.vision), image_format) if image_format else None
    tower_bytes = max(hosts.gather(encoder.working_bytes if encoder else 0))
    free = free_bytes(mesh.local_devices)
    limits = plan_limits(model, kernels, options, free and min(hosts.gather(free)), tower_bytes)
    if options.host_cache_mib:
        share = (options.host_cache_mib << 20) // max(hosts.gather(len(mesh.local_devices)))
        limits = dataclasses.replace(limits, host_cache_bytes=share)
    report_cut_context(limits, model.config, options)
    executables = None
    # An interpreted kernel calls back into this process, and several hosts compile together.
    if step_cache and hosts.count == 1 and not options.kernels.startswith("interpret"):
        settings = jax.tree.structure(model), kernels.report(), limits, options, mesh.shape
        executables = ExecutableCache(step_cache, list(mesh.devices.flat), *settings)
    worker = Worker(model, kernels, limits, mesh, executables, adapters)
    return Deployment(hosts, kernels, limits, worker, encoder)


def _empty_adapters(model: Transformer, options: EngineOptions, mesh: Mesh) -> Adapters | None:
    if (sizes := adapter_sizes(model, options)) is None:
        return None
    adapters = Adapters(model, sizes)
    logger.info("Room for %d adapters takes %d MiB", sizes.slots, bytes_per_device(adapters) >> 20)
    return WeightLoader(parameters_of(adapters).values(), mesh).finish(adapters)


@contextlib.contextmanager
def explaining_first_steps() -> Iterator[None]:
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        is_full = "RESOURCE_EXHAUSTED" in str(error)
        advice = "less for --step-tokens or --cache-tokens" if is_full else "--kernels xla"
        raise StartupError(
            f"a step failed to compile or run on {jax.local_devices()[0].device_kind}: "
            f"{' '.join(str(error).split())[:1000]}. Try {advice}"
        ) from error


def follow(checkpoint: Checkpoint, options: EngineOptions, hosts: Hosts) -> None:
    """Run on every other host: repeat the first host's worker calls until that host stops."""
    worker = deploy(checkpoint, describe(checkpoint, options, hosts), options, hosts).worker
    signal.signal(signal.SIGTERM, lambda *_: hosts.is_leaving.set())
    logger.info("Loaded, and stepping with the first host")
    for method, arguments in hosts.received():
        getattr(worker, method)(*arguments)
