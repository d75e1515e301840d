"""Starts the server. It listens at once, so that probes see it loading, and serves when warm."""

import contextlib
import logging
import os
import socket
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import uvicorn

from callwright.model.checkpoint import Checkpoint
from callwright.sampling.processors import Processor
from callwright.serve.api.app import create_app
from callwright.serve.api.service import Service
from callwright.serve.engine.engine import Engine
from callwright.serve.engine.worker import Worker
from callwright.serve.errors import StartupError
from callwright.serve.options import EngineOptions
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
) -> None:
    """Serve until interrupted. The main thread loads, so that Ctrl-C works at every stage."""
    _configure_jax()
    try:
        loaded = [load_plugin(reference, Processor) for reference in processors]
    except ValueError as error:
        raise StartupError(f"--processor: {error}") from error
    listener, url = _listen(host, port)
    app = create_app()
    server = uvicorn.Server(
        uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=_SHUTDOWN_SECONDS)
    )
    http = threading.Thread(target=server.run, args=([listener],), name="http", daemon=True)
    http.start()
    try:
        checkpoint = Checkpoint(model)
        checkpoint.read_json("config.json")  # the likeliest fault, so the first told
        prompts = PromptBuilder(checkpoint, options, **prompt_options)
        worker = Worker(Engine(checkpoint, options, processors=loaded))
        prompts.warm_up()
        app.state.service = Service(worker, prompts, int(time.time()))
        dialect = prompts.dialect.name if prompts.dialect else "none"
        logger.info("Serving %s at %s/v1 (tool format: %s)", model, url, dialect)
        with contextlib.suppress(KeyboardInterrupt):
            while http.is_alive():
                time.sleep(1)  # an interrupted join() would leave the thread marked as ended
    finally:
        server.should_exit = True
        http.join()
        if app.state.service:
            app.state.service.worker.stop()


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


def _configure_jax() -> None:
    """Defaults that suit a server. JAX's own environment variables override them."""
    if "XLA_PYTHON_CLIENT_MEM_FRACTION" not in os.environ:
        os.environ.setdefault("XLA_CLIENT_MEM_FRACTION", "0.92")  # JAX leaves a GPU 25% unused
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(home / "callwright" / "jax"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
