"""The outside programs that these tests run, and the HAProxy router as it is shipped."""

import contextlib
import shutil
import socket
import socketserver
import struct
import subprocess
import threading
from pathlib import Path

import httpx

from tests.conftest import unavailable
from tests.servers import HTTP, free_port, wait_until

ROOT = Path(__file__).resolve().parents[2]
_SERVICE = "_http._tcp.replicas.test"
_A, _SRV = 1, 33


def program(name):
    return shutil.which(name) or unavailable(f"needs {name}; run scripts/test-deploy")


def _encoded(name):
    return b"".join(bytes([len(label)]) + label.encode() for label in [*name.split("."), ""])


def _record(name, kind, value):
    return name + struct.pack("!HHIH", kind, 1, 5, len(value)) + value


@contextlib.contextmanager
def _name_server(urls):
    """Lists the replicas as a headless Service does. Yields its own address."""
    loopback = socket.inet_aton("127.0.0.1")

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            query, connection = self.request
            end = query.index(0, 12) + 1
            name, answers, extras = query[12:end], [], []
            if name == _encoded(_SERVICE):
                for port in (httpx.URL(url).port for url in urls):
                    pod = _encoded(f"pod-{port}.replicas.test")
                    answers.append(_record(name, _SRV, struct.pack("!HHH", 0, 50, port) + pod))
                    extras.append(_record(pod, _A, loopback))
            header = query[:2] + struct.pack("!5H", 0x8180, 1, len(answers), 0, len(extras))
            reply = b"".join([header, query[12 : end + 4], *answers, *extras])
            connection.sendto(reply, self.client_address)

    with socketserver.UDPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()


@contextlib.contextmanager
def routing(urls, **variables):
    """Yields the router's URL once a replica answers through it. It follows changes to `urls`."""
    command = [program("haproxy"), "-f", ROOT / "deploy/router/haproxy.cfg"]
    address = f"127.0.0.1:{free_port()}"
    with _name_server(urls) as name_server:
        settings = {"LISTEN": address, "REPLICAS": _SERVICE, "NAMESERVER": name_server}
        with _answering(command, f"http://{address}", env=settings | variables) as url:
            yield url


def vllm_router(urls, policy):
    port, quick = free_port(), ["--worker-startup-check-interval=1", "--log-level=error"]
    command = [program("vllm-router"), f"--port={port}", f"--prometheus-port={free_port()}", *quick]
    command += [f"--policy={policy}", "--health-check-interval-secs=1", "--worker-urls", *urls]
    return _answering(command, f"http://127.0.0.1:{port}")


@contextlib.contextmanager
def _answering(command, url, **options):
    with _running(command, stdout=subprocess.DEVNULL, **options) as process:

        def is_routing():
            assert process.poll() is None, "the router exited"
            with contextlib.suppress(httpx.TransportError):
                return HTTP.get(f"{url}/health").is_success

        wait_until(is_routing)
        yield url


@contextlib.contextmanager
def valkey_server(port, *flags):
    """Yields its process. It keeps nothing on disk."""
    command = [
        program("valkey-server"),
        "--bind",
        "127.0.0.1",
        "--port",
        str(port),
        "--save",
        "",
        *flags,
    ]

    def is_listening():
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    with _running(command, stdout=subprocess.DEVNULL) as process:
        wait_until(is_listening)
        yield process


@contextlib.contextmanager
def _running(command, **options):
    process = subprocess.Popen(command, **options)
    try:
        yield process
    finally:
        process.kill()
        process.wait()
