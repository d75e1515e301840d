"""Starts the server. It listens at once, so that probes see it loading, and serves when warm."""

import contextlib
import logging
import os
import socket
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import uvicorn

from callwright.model.checkpoint.files import Checkpoint
from callwright.sampling.processors import Processor
from callwright.serve.api.access import is_loopback
from callwright.serve.api.app import create_app
from callwright.serve.api.service import READER_SECONDS, Service
from callwright.serve.cli.banner import banner
from callwright.serve.cli.plugins import load_plugin
from callwright.serve.engine.async_engine import AsyncEngine
from callwright.serve.engine.engine import Engine
from callwright.serve.engine.runner.deployment import follow
from callwright.serve.engine.runner.hosts import joined
from callwright.serve.errors import StartupError
from callwright.serve.jax_defaults import keep_compiled_steps, take_gpu_memory
from callwright.serve.options import EngineOptions, HostOptions
from callwright.serve.prompts.builder import PromptBuilder
from callwright.serve.server_options import ServerOptions
from callwright.serve.telemetry.logs import guard_log

_LAST_SECONDS = 3  # for errors to be sent, and again for a step to end
# Longer than clients and load balancers keep a connection, or one could close as it is reused.
_IDLE_SECONDS = 620

logger = logging.getLogger(__name__)


def run_server(
    model: str,
    options: EngineOptions,
    server_options: ServerOptions,
    host_options: HostOptions,
    *,
    processors: Sequence[str],
    prompt_options: Mapping[str, Any],
) -> None:
    """Serve until interrupted. The main thread loads, so that Ctrl-C works at every stage."""
    take_gpu_memory()
    keep_compiled_steps()
    with joined(host_options) as hosts:
        if not hosts.is_first:
            follow(Checkpoint(model), options, hosts)
            return
        try:
            loaded = [load_plugin(reference, Processor) for reference in processors]
        except ValueError as error:
            raise StartupError(f"--processor: {error}") from error
        with contextlib.closing(HttpServer(server_options)) as http:
            hosts.before_exit = http.close
            logger.info("Listening at %s, and loading %s", http.url, model)
            checkpoint = Checkpoint(model)
            checkpoint.read_json("config.json")  # the likeliest fault, so the first told
            prompts = PromptBuilder(checkpoint, options, **prompt_options)
            engine = Engine(checkpoint, options, processors=loaded, hosts=hosts)
            prompts.warm_up()
            stall_seconds = server_options.stall_seconds(jax.default_backend(), options.kernels)
            service = Service(AsyncEngine(engine, stall_seconds), prompts, int(time.time()))
            guard_log(log_prompts=server_options.log_prompts)
            with contextlib.suppress(KeyboardInterrupt):
                http.app.state.service = service
                has_key = server_options.api_key is not None
                print(banner(service, http.url, has_key=has_key), flush=True)
                http.wait()
            with contextlib.suppress(KeyboardInterrupt):  # a second signal cuts it short
                http.drain()
        if not service.worker.stop(_LAST_SECONDS):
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
        config = uvicorn.Config(
            self.app,
            log_config=None,
            access_log=False,
            timeout_keep_alive=_IDLE_SECONDS,
            timeout_graceful_shutdown=_LAST_SECONDS,
        )
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(
            target=self._server.run, args=([listener],), name="http", daemon=True
        )
        self._thread.start()

    def wait(self) -> None:
        while self._thread.is_alive():
            time.sleep(1)  # an interrupted join() would leave the thread marked as ended

    def drain(self) -> None:
        """Refuse new work, and wait for what is open. It listens on, so that probes see why."""
        state, deadline = self.app.state, time.monotonic() + self._drain_seconds
        state.is_draining = True
        accepted = state.open.copy()
        logger.info("Stopping, once %d open requests have ended", len(accepted))
        while accepted & state.open and time.monotonic() < deadline:
            time.sleep(0.05)

    def close(self, reason: str = "the server shut down before the reply ended") -> None:
        """Returns once open requests have had their errors."""
        if service := self.app.state.service:
            service.worker.fail(reason)
        self._server.should_exit = True
        self._thread.join()


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except (OSError, OverflowError) as error:
        raise StartupError(f"cannot listen on {host} port {port}: {error}") from error
    # Accepted sockets inherit these. Without the first, a streamed token can wait 40 ms for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        # Closing a connection first waits for the client to take what has been written to it.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * READER_SECONDS)
    return listener
