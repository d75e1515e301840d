"""Starts the server. It listens at once, and answers 503 until the model is loaded and warm."""

import asyncio
import contextlib
import gc
import logging
import os
import socket
import time
from collections.abc import Mapping, Sequence
from threading import Thread
from typing import Any

import jax
import uvicorn

from callwright.sampling.processors import Processor
from callwright.serve.api.access import is_loopback
from callwright.serve.api.app import create_app
from callwright.serve.api.connections import allow_open_files, limited_protocol
from callwright.serve.api.service import READER_SECONDS, SHUT_DOWN, Service
from callwright.serve.cli.banner import banner
from callwright.serve.cli.plugins import load_plugin
from callwright.serve.devices import start_devices
from callwright.serve.engine.async_engine import AsyncEngine, ShutdownError
from callwright.serve.engine.engine import Engine
from callwright.serve.engine.runner.deployment import follow, open_checkpoint
from callwright.serve.engine.runner.hosts import joined
from callwright.serve.jax_defaults import keep_compiled_steps, take_gpu_memory
from callwright.serve.options import EngineOptions, HostOptions, ServerOptions
from callwright.serve.prompts.builder import PromptBuilder
from callwright.serve.startup_errors import StartupError
from callwright.serve.telemetry.logs import configure_redaction
from callwright.serve.telemetry.request_stats import RequestStats

_GRACE_SECONDS = 3  # at shutdown: the time to send errors, and again for the last step to end
# Longer than the keep-alive of clients and load balancers, so we never close one that they reuse.
_IDLE_SECONDS = 620

logger = logging.getLogger(__name__)


def run_server(
    model: str,
    options: EngineOptions,
    server_options: ServerOptions,
    host_options: HostOptions,
    processors: Sequence[str],
    prompt_options: Mapping[str, Any],
) -> None:
    """Serve until interrupted. The main thread loads, so that Ctrl-C works at every stage."""
    take_gpu_memory()
    step_cache = keep_compiled_steps()
    with joined(host_options) as hosts:
        start_devices()
        if not hosts.is_first:
            follow(open_checkpoint(model, options), options, hosts)
            return
        try:
            loaded = [load_plugin(reference, Processor) for reference in processors]
        except ValueError as error:
            raise StartupError(f"--processor: {error}") from error
        with contextlib.closing(HttpServer(server_options)) as http:
            hosts.before_exit = http.close
            logger.info("Listening at %s, and loading %s", http.url, model)
            checkpoint = open_checkpoint(model, options)
            checkpoint.read_json("config.json")  # the likeliest failure, so report it first
            prompts = PromptBuilder(checkpoint, options, **prompt_options)
            engine = Engine(
                checkpoint, options, processors=loaded, hosts=hosts, step_cache=step_cache
            )
            prompts.warm_up()
            # Otherwise each full garbage collection would stop the engine to visit all of JAX.
            gc.collect()
            gc.freeze()
            stall_seconds = server_options.stall_seconds(jax.default_backend(), options.kernels)
            service = Service(AsyncEngine(engine, stall_seconds), prompts, int(time.time()))
            configure_redaction(log_prompts=server_options.log_prompts)
            with contextlib.suppress(KeyboardInterrupt):
                http.app.state.service = service
                has_key = server_options.api_key is not None
                print(banner(service, http.url, has_key=has_key), flush=True)
                http.wait()
            with contextlib.suppress(KeyboardInterrupt):  # a second signal skips the drain
                http.drain()
        if not service.async_engine.stop(_GRACE_SECONDS):
            hosts.stop()
            os._exit(0)  # an orderly exit would wait for the step, which may never end


class HttpServer:
    """uvicorn, on a thread of its own."""

    def __init__(self, options: ServerOptions) -> None:
        listener = _listen(options.host, options.port)
        address, port = listener.getsockname()[:2]
        if options.api_key is None and not is_loopback(address):
            logger.warning("Anyone who can reach %s may use this server. Set --api-key", address)
        address = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address, address)
        self.url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
        self.app, self._drain_seconds = create_app(options), options.drain_timeout
        allow_open_files(options.connection_limit)
        config = uvicorn.Config(
            self.app,
            http=limited_protocol(options.connection_limit),
            ws="none",
            log_config=None,
            access_log=False,
            timeout_keep_alive=_IDLE_SECONDS,
            timeout_graceful_shutdown=_GRACE_SECONDS,
        )
        self._server = uvicorn.Server(config)
        self._thread = Thread(target=self._server.run, args=([listener],), name="http", daemon=True)
        self._thread.start()

    def wait(self) -> None:
        while self._thread.is_alive():
            time.sleep(1)  # an interrupted join() would leave the thread marked as ended

    def drain(self) -> None:
        """Waits for open requests to end. New ones, and health checks, get a 503 meanwhile."""
        state, deadline = self.app.state, time.monotonic() + self._drain_seconds
        state.is_draining = True
        accepted = set(state.open_requests.copy())
        logger.info("Stopping, once %d open requests have ended", len(accepted))
        while accepted.intersection(state.open_requests.copy()) and time.monotonic() < deadline:
            time.sleep(0.05)

    def close(self, reason: str = SHUT_DOWN) -> None:
        """Fails the requests that are still open, and returns once their errors are sent."""
        state = self.app.state
        state.is_draining, state.shutdown_reason = True, reason
        if state.service:
            state.service.async_engine.fail(reason, ShutdownError)
        for stats, task in state.open_requests.copy().items():
            task.get_loop().call_soon_threadsafe(_cancel_if_unanswered, stats, task)
        self._server.should_exit = True
        self._thread.join()


def _cancel_if_unanswered(stats: RequestStats, task: asyncio.Task[None]) -> None:
    """This ends reading and preparation too. A stream is left to send its error as an event."""
    if stats.status is None:
        task.cancel()


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except (OSError, OverflowError) as error:
        raise StartupError(f"cannot listen on {host} port {port}: {error}") from error
    # Accepted sockets inherit these options. Nagle's algorithm would delay tokens by up to 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        # Otherwise closing a connection could wait for ever on a client that has stopped reading.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * READER_SECONDS)
    return listener
