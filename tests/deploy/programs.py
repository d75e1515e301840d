"""The outside programs that these tests run, and the router as it is shipped."""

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
from tests.servers import free_port, wait_until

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
def routing(urls):
    """Yields the router's URL once a replica answers through it. It follows changes to `urls`."""
    command = [program("haproxy"), "-f", ROOT / "deploy/router/haproxy.cfg"]
    address = f"127.0.0.1:{free_port()}"
    with _name_server(urls) as name_server:
        settings = {"LISTEN": address, "REPLICAS": _SERVICE, "NAMESERVER": name_server}
        process = subprocess.Popen(command, env=settings)

        def is_routing():
            assert process.poll() is None, "the router exited"
            with contextlib.suppress(httpx.TransportError):
                return httpx.get(f"http://{address}/health").is_success

        try:
            wait_until(is_routing)
            yield f"http://{address}"
        finally:
            process.kill()
            process.wait()
