"""Several hosts as one engine.

`jax.distributed` joins their devices. The first host also holds a connection to each other one, to
send it every step's inputs. A collective would wait for a lost host for ever; a connection shows
the loss, and the process then ends.
"""

import contextlib
import hashlib
import json
import logging
import os
import pickle
import queue
import re
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import jax
from jax._src import distributed  # nothing public tells what was detected

from callwright.serve.devices import start_devices
from callwright.serve.options import HostOptions
from callwright.serve.startup_errors import EXPLAINED, StartupError

SILENCE_SECONDS = 30
"""A host that sends nothing for this long is lost."""
_BEAT, _BEAT_SECONDS = b"", 1
_LEAVING = b"leaving"  # a beat of a host that has been told to stop
_STOP = pickle.dumps(None)
_GREETING = b"callwright host"
_LOOPBACK = ("127.0.0.1", "localhost", "::1")

logger = logging.getLogger(__name__)


class Hosts:
    """By default, a single host. `joined` makes one that is connected to the others."""

    def __init__(
        self, peers: dict[int, Connection] | None = None, index: int = 0, count: int = 1
    ) -> None:
        self._peers = peers or {}
        self.is_first, self.count = index == 0, count
        self.before_exit: Callable[[str], None] = lambda reason: None
        """Called on another thread when a host is lost."""
        self.is_leaving = threading.Event()
        """Set on any host, it soon is on the first, which then drains and stops them all."""
        self._inboxes = {number: queue.SimpleQueue[bytes]() for number in self._peers}
        self._sending, self._exiting = threading.Lock(), threading.Lock()
        self._has_stopped = threading.Event()
        for number in self._peers:
            threading.Thread(target=self._listen, args=(number,), daemon=True).start()
        if peers:
            threading.Thread(target=self._beat, daemon=True).start()

    def gather(self, value: Any) -> list[Any]:
        """A JSON value from each host."""
        if not self.is_first:
            self._send_bytes(json.dumps(value).encode())
            return list(next(self.received()))
        values = [value, *(json.loads(inbox.get()) for inbox in self._inboxes.values())]
        self.send(values)
        return values

    def agree(self, **values: object) -> None:
        for name, value in values.items():
            if len(set(self.gather(hashlib.sha256(repr(value).encode()).hexdigest()))) > 1:
                raise StartupError(
                    f"the hosts differ in their {name}. Run the same command, on the same "
                    "checkpoint and kind of device, on each"
                )

    def send(self, message: Any) -> None:
        """From the first host to all the others."""
        if self._peers:
            self._send_bytes(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))

    def received(self) -> Iterator[Any]:
        for message in iter(self._inboxes[0].get, _STOP):
            yield pickle.loads(message)

    def stop(self) -> None:
        with self._exiting, contextlib.suppress(OSError):
            self._has_stopped.set()
            if self.is_first:
                self._send_bytes(_STOP)

    def abort(self, reason: str) -> NoReturn:
        with self._exiting:
            logger.error("Stopping: %s", reason)
            try:
                self.before_exit(reason)
            finally:
                os._exit(1)  # an orderly exit would wait for the other hosts

    def _send_bytes(self, message: bytes) -> None:
        with self._sending:
            for peer in self._peers.values():
                peer.send_bytes(message)

    def _beat(self) -> None:
        with contextlib.suppress(OSError):  # `_listen` reports it
            while not self._has_stopped.wait(_BEAT_SECONDS):
                self._send_bytes(_LEAVING if self.is_leaving.is_set() else _BEAT)

    def _listen(self, number: int) -> None:
        peer, cause = self._peers[number], f"it was silent for {SILENCE_SECONDS} seconds"
        try:
            while peer.poll(SILENCE_SECONDS):
                if (message := peer.recv_bytes()) == _LEAVING:
                    self.is_leaving.set()
                elif message != _BEAT:
                    self._inboxes[number].put(message)
                if message == _STOP:
                    return
        except BlockingIOError:
            pass
        except (EOFError, OSError):
            cause = "its connection closed"
        if not self._has_stopped.is_set():
            self.abort(f"host {number} was lost: {cause}")


def _is_alone_on_host() -> bool:
    """Whether Slurm or Open MPI says that it has started one process on each host."""
    if (count := os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE")) is not None:
        return count == "1"
    return (
        re.fullmatch(r"1(\(x\d+\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")) is not None
    )


@contextlib.contextmanager
def joined(options: HostOptions) -> Iterator[Hosts]:
    """Wait for every host, and start the devices. JAX must not have looked at them yet."""
    if options.coordinator is None:
        start_devices()
        yield Hosts()
        return
    logger.info("Waiting for the other hosts")
    address = None if options.coordinator == "auto" else options.coordinator
    is_local = _split(address)[0] in _LOOPBACK if address else False
    # Otherwise JAX takes SIGTERM for itself.
    jax.config.update("jax_enable_preemption_service", False)
    # Hosts trace a step from different call stacks. With those in its debug data, the compiled
    # step would differ between hosts, and their collectives would never match.
    jax.config.update("jax_traceback_in_locations_limit", 0)
    try:
        jax.distributed.initialize(
            address,
            options.num_processes,
            options.process_id,
            cluster_detection_method=None if options.needs_detection else "deactivate",
            coordinator_bind_address=address if is_local else None,
        )
    except (RuntimeError, ValueError) as error:
        raise StartupError(f"cannot join the other hosts: {error}") from error
    if _is_alone_on_host() and "JAX_LOCAL_DEVICE_IDS" not in os.environ:
        # Under Slurm or MPI, JAX expects a process for each GPU, and has hidden the others.
        for kind in ("cuda", "rocm"):
            jax.config.update(f"jax_{kind}_visible_devices", "all")
    hosts, state = Hosts(), distributed.global_state
    try:
        host, port = _split(str(state.coordinator_address))
        index, count = state.process_id, state.num_processes
        peers = _connect(host, port + 1, index) if index else _accept(host, port + 1, count - 1)
        hosts = Hosts(peers, index, count)
        start_devices()
        if jax.default_backend() == "cpu":
            # On a CPU, a cached step also differs from the same step newly compiled.
            jax.config.update("jax_enable_compilation_cache", False)
        yield hosts
    except BaseException as error:
        if not isinstance(error, (*EXPLAINED, KeyboardInterrupt)):
            logger.exception("This host failed")
        hosts.abort(str(error) or "this host was told to stop")
    hosts.stop()


def _connect(host: str, port: int, index: int) -> dict[int, Connection]:
    deadline = time.monotonic() + SILENCE_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            link = socket.create_connection((host, port), SILENCE_SECONDS)
            link.sendall(_GREETING + index.to_bytes(4))
            return {0: _as_connection(link)}
        time.sleep(0.1)
    raise StartupError(f"cannot reach the first host at {host} port {port}")


def _accept(host: str, port: int, count: int) -> dict[int, Connection]:
    peers: dict[int, Connection] = {}
    deadline, family = time.monotonic() + SILENCE_SECONDS, socket.getaddrinfo(host, port)[0][0]
    try:
        with socket.create_server(
            (host if host in _LOOPBACK else "", port), family=family
        ) as listener:
            while len(peers) < count:
                listener.settimeout(max(deadline - time.monotonic(), 0.001))
                link, _ = listener.accept()
                link.settimeout(5)
                with link, contextlib.suppress(OSError):  # it may only be a health check
                    if (greeting := link.recv(len(_GREETING) + 4))[:-4] == _GREETING:
                        peers[int.from_bytes(greeting[-4:])] = _as_connection(link)
    except OSError as error:
        raise StartupError(f"the other hosts could not connect to port {port}: {error}") from error
    return peers


def _as_connection(link: socket.socket) -> Connection:
    link.setblocking(True)
    # For a host that falls silent in the middle of a message.
    link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", SILENCE_SECONDS, 0))
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return Connection(link.detach())


def _split(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)
