"""Starts the server. It listens at once, so that probes see it loading, and serves when warm."""

import contextlib
import logging
import socket
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any

import uvicorn

from callwright.model.checkpoint import Checkpoint
from callwright.sampling.processors import Processor
from callwright.serve.api.app import create_app
from callwright.serve.api.service import Service
from callwright.serve.engine.deployment import follow
from callwright.serve.engine.engine import Engine
from callwright.serve.engine.hosts import joined
from callwright.serve.engine.worker import Worker
from callwright.serve.errors import StartupError
from callwright.serve.jax_defaults import keep_compiled_steps, take_gpu_memory
from callwright.serve.options import EngineOptions, HostOptions
from callwright.serve.plugins import load_plugin
from callwright.serve.prompts.builder import PromptBuilder

_SHUTDOWN_SECONDS = 10

logger = logging.getLogger(__name__)


def run_server(
    model: str,
    options: EngineOptions,
    *,
    host: str,
    port: int,
    processors: Sequence[str],
    prompt_options: Mapping[str, Any],
    host_options: HostOptions,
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
        with contextlib.closing(_Http(host, port)) as http:
            hosts.before_exit = http.fail
            checkpoint = Checkpoint(model)
            checkpoint.read_json("config.json")  # the likeliest fault, so the first told
            prompts = PromptBuilder(checkpoint, options, **prompt_options)
            worker = Worker(Engine(checkpoint, options, processors=loaded, hosts=hosts))
            prompts.warm_up()
            dialect = prompts.dialect.name if prompts.dialect else "none"
            logger.info("Serving %s at %s/v1 (tool format: %s)", model, http.url, dialect)
            http.serve(Service(worker, prompts, int(time.time())))


class _Http:
    """uvicorn, on a thread of its own."""

    def __init__(self, host: str, port: int) -> None:
        listener, self.url = _listen(host, port)
        self._app = create_app()
        self._server = uvicorn.Server(
            uvicorn.Config(
                self._app, log_level="warning", timeout_graceful_shutdown=_SHUTDOWN_SECONDS
            )
        )
        self._thread = threading.Thread(
            target=self._server.run, args=([listener],), name="http", daemon=True
        )
        self._thread.start()

    def serve(self, service: Service) -> None:
        with contextlib.suppress(KeyboardInterrupt):
            self._app.state.service = service
            while self._thread.is_alive():
                time.sleep(1)  # an interrupted join() would leave the thread marked as ended

    def fail(self, reason: str) -> None:
        """Returns once open requests have had their errors."""
        if service := self._app.state.service:
            service.worker.fail(reason)
        self._drain()

    def close(self) -> None:
        self._drain()
        if service := self._app.state.service:
            service.worker.stop()

    def _drain(self) -> None:
        self._server.should_exit = True
        self._thread.join()


def _listen(host: str, port: int) -> tuple[socket.socket, str]:
    is_ipv6 = ":" in host
    try:
        family = socket.AF_INET6 if is_ipv6 else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except (OSError, OverflowError) as error:
        raise StartupError(f"cannot listen on {host} port {port}: {error}") from error
    # Accepted sockets inherit this; without it, a streamed token can wait 40 ms for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener, f"http://{f'[{host}]' if is_ipv6 else host}:{listener.getsockname()[1]}"
