"""Starts the server. It listens at once, and answers 503 until the model is loaded and warm."""

import asyncio
import contextlib
import logging
import os
import socket
import time
from threading import Event, Thread

import uvicorn

from callwright.serve.api.access import is_loopback
from callwright.serve.api.app import create_app
from callwright.serve.api.connections import allow_open_files, limited_protocol
from callwright.serve.api.service import READER_SECONDS, SHUT_DOWN
from callwright.serve.cli.banner import banner
from callwright.serve.engine.async_engine import ShutdownError
from callwright.serve.engine.runner.deployment import follow, open_checkpoint
from callwright.serve.loading import load_service, on_devices
from callwright.serve.options import HostOptions, Launch, ServerOptions
from callwright.serve.startup_errors import StartupError
from callwright.serve.telemetry.request_stats import RequestStats

_GRACE_SECONDS = 3  # at shutdown: the time to send errors, and again for the last step to end
# Longer than the keep-alive of clients and load balancers, so we never close one that they reuse.
_IDLE_SECONDS = 620

logger = logging.getLogger(__name__)


def run_server(launch: Launch, host_options: HostOptions) -> None:
    """Serve until interrupted. The main thread loads, so that Ctrl-C works at every stage."""
    with on_devices(host_options) as (hosts, step_cache):
        if not hosts.is_first:
            follow(open_checkpoint(launch.model, launch.engine), launch.engine, hosts)
            return
        with contextlib.closing(HttpServer(launch.server)) as http:
            hosts.before_exit = http.close
            logger.info("Listening at %s, and loading %s", http.url, launch.model)
            service = load_service(launch, hosts, step_cache)
            with contextlib.suppress(KeyboardInterrupt):
                http.app.state.service = service
                if launch.server.log_format == "json":
                    logger.info("Serving %s at %s", service.model_name, http.url)
                else:
                    print(banner(service, http.url, has_key=launch.server.has_keys), flush=True)
                http.wait(unless=hosts.is_leaving)
            with contextlib.suppress(KeyboardInterrupt):  # a second signal skips the drain
                http.drain()
        if not service.async_engine.stop(_GRACE_SECONDS):
            hosts.stop()
            os._exit(0)  # an orderly exit would wait for the step, which may never end


class HttpServer:
    """uvicorn, on a thread of its own."""

    def __init__(self, options: ServerOptions) -> None:
        self.app, self._drain_seconds = create_app(options), options.drain_timeout
        listener = _listen(options.host, options.port)
        address, port = listener.getsockname()[:2]
        if not options.has_keys and not is_loopback(address):
            logger.warning("Anyone who can reach %s may use this server. Set --api-key", address)
        address = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address, address)
        self.url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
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

    def wait(self, unless: Event) -> None:
        while self._thread.is_alive() and not unless.is_set():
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
        if state.tracer:
            state.tracer.close()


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
