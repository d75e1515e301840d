"""Loads all that `serve` and `batch` answer requests with."""

import contextlib
import dataclasses
import gc
import time
from collections.abc import Iterator
from pathlib import Path

import jax

from callwright.sampling.processors import Processor
from callwright.serve.api.common.thinking import normalize_template_arguments
from callwright.serve.api.responses.store import MemoryBackend, StoreBackend
from callwright.serve.api.service import Service
from callwright.serve.cli.plugins import load_plugin
from callwright.serve.engine.async_engine import AsyncEngine
from callwright.serve.engine.defaults import check_sampling_defaults
from callwright.serve.engine.engine import Engine
from callwright.serve.engine.runner.deployment import open_checkpoint
from callwright.serve.engine.runner.hosts import Hosts, joined
from callwright.serve.jax_defaults import keep_compiled_steps, take_gpu_memory
from callwright.serve.options import HostOptions, Launch, ServerOptions
from callwright.serve.prompts.builder import PromptBuilder
from callwright.serve.startup_errors import StartupError, needing_extra
from callwright.serve.telemetry.logs import configure_logs


@contextlib.contextmanager
def on_devices(options: HostOptions) -> Iterator[tuple[Hosts, Path | None]]:
    """Yields the hosts, once all have joined, and the folder of compiled steps."""
    take_gpu_memory()
    step_cache = keep_compiled_steps()
    with joined(options) as hosts:
        yield hosts, step_cache


def load_service(launch: Launch, hosts: Hosts, step_cache: Path | None) -> Service:
    """Whatever can fail quickly does so before the weights load."""
    options, server = launch.engine, launch.server
    try:
        processors = [load_plugin(reference, Processor) for reference in launch.processors]
    except ValueError as error:
        raise StartupError(f"--processor: {error}") from error
    check_sampling_defaults(sampling := server.default_sampling or {})
    if server.served_model_name in options.adapters:
        raise StartupError("--served-model-name is also the name of a --lora")
    store = _open_store(server)
    checkpoint = open_checkpoint(launch.model, options)
    checkpoint.read_json("config.json")  # the likeliest failure, so report it first
    settings = dict(launch.prompts)
    settings["template_arguments"] = normalize_template_arguments(
        settings.get("template_arguments")
    )
    prompts = PromptBuilder(checkpoint, options, **settings)
    engine = Engine(checkpoint, options, processors=processors, hosts=hosts, step_cache=step_cache)
    engine.default_sampling = dataclasses.replace(engine.default_sampling, **sampling)
    prompts.warm_up()
    # Otherwise each full garbage collection would stop the engine to visit all of JAX.
    gc.collect()
    gc.freeze()
    running = AsyncEngine(engine, server.stall_seconds(jax.default_backend(), options.kernels))
    configure_logs(server.log_format, log_prompts=server.log_prompts)
    return Service(running, prompts, int(time.time()), options=server, store=store)


def _open_store(options: ServerOptions) -> StoreBackend:
    if options.response_store is None:
        return MemoryBackend(options.response_store_mib << 20)
    with needing_extra("valkey", "--response-store"):
        from callwright.serve.api.responses.valkey_backend import ValkeyBackend
    return ValkeyBackend(options.response_store, options.response_store_days)
