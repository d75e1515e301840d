"""Too many connections, and requests that arrive slowly or all at once."""

import contextlib
import http.client
import json
import select
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from callwright.serve.api import connections
from callwright.serve.api.common import body
from callwright.serve.limits import LIMITS
from callwright.serve.offload import SMALL_BYTES
from tests.serve.server.clients import CHAT, MESSAGES, ask, endless, error_in, half_sent, sent
from tests.servers import HTTP, wait_until

HEALTH = b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n"


@pytest.fixture
def connect():
    with contextlib.ExitStack() as stack:

        def connected(url, data=b""):
            address = ("127.0.0.1", int(url.rpartition(":")[2]))
            connection = stack.enter_context(socket.create_connection(address, timeout=30))
            connection.sendall(data)
            return connection

        yield connected


def reply_on(connection):
    reply = http.client.HTTPResponse(connection)
    reply.begin()
    return reply.status, reply.read().decode()


def is_readable(connection, seconds=0):
    return bool(select.select([connection], [], [], seconds)[0])


def test_headers_have_a_time_limit_and_nothing_else_does(url, connect, monkeypatch):
    monkeypatch.setitem(vars(LIMITS), "header_seconds", 0.5)
    kept, reused = connect(url, HEALTH), connect(url, HEALTH)
    assert reply_on(kept)[0] == reply_on(reused)[0] == 200
    with contextlib.closing(sent(url, CHAT, endless())) as generating:
        refused = connect(url, b"POST /absent HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n\r\n")
        assert reply_on(refused)[0] == 404
        refused.sendall(b"x")
        reused.sendall(b"GET /hea")
        silent, half = connect(url), connect(url, b"GET /health HTTP/1.1\r\nHost: ")
        while not is_readable(half, 0.1):
            half.sendall(b"x")  # more bytes buy no more time
        for status, text in map(reply_on, (half, reused)):
            assert (status, error_in(text).endswith("(header_seconds)")) == (408, True)
        assert silent.recv(1) == refused.recv(1) == b""
        assert not is_readable(generating.sock)
    kept.sendall(HEALTH)
    assert reply_on(kept)[0] == 200


def test_a_body_cannot_trickle_for_ever(url, monkeypatch):
    monkeypatch.setitem(vars(LIMITS), "body_pause_seconds", 1)
    with contextlib.closing(half_sent(url, CHAT)) as connection:
        while not is_readable(connection.sock, 0.3):
            connection.send(b" ")
        reply = connection.getresponse()
        assert (reply.status, "body_bytes_per_second" in reply.read().decode()) == (408, True)


def test_past_the_limit_a_request_gets_a_503_and_health_is_still_answered(start, engine):
    url = start(max_connections=2).url
    with contextlib.closing(sent(url, CHAT, endless())):
        with contextlib.closing(sent(url, CHAT, endless())):
            wait_until(lambda: len(engine.scheduler.running) == 2)
            refused = ask(url, MESSAGES)
            assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
            assert refused.json()["error"]["type"] == "overloaded_error"
            assert "--max-connections is 2" in error_in(refused.text)
            assert HTTP.get(f"{url}/health").status_code == 200
        wait_until(lambda: ask(url).status_code == 200)


def test_idle_connections_make_room_oldest_first(start, engine, connect, monkeypatch):
    monkeypatch.setattr(connections, "SPARE_CONNECTIONS", 2)
    url = start(max_connections=2).url
    with contextlib.closing(sent(url, CHAT, endless())) as busy:
        wait_until(lambda: not engine.is_idle)
        idle = [connect(url) for _ in range(9)]
        assert ask(url).status_code == 200
        assert [one.recv(1) for one in idle[:7]] == [b""] * 7
        assert not any(map(is_readable, [*idle[7:], busy.sock]))


def test_when_the_buffers_are_full_large_bodies_are_read_one_at_a_time(start, monkeypatch):
    monkeypatch.setattr(body, "_BUFFERED_BYTES", SMALL_BYTES)
    server, size = start(), 16 * SMALL_BYTES
    buffers, text = server.app.state.bodies, json.dumps({"content": "Hi"}).ljust(size).encode()
    with contextlib.closing(half_sent(server.url, "/tokenize", text)) as first:
        wait_until(lambda: buffers.used == size // 2)
        with ThreadPoolExecutor() as pool:
            others = [pool.submit(HTTP.post, f"{server.url}/tokenize", content=text) for _ in "ab"]
            wait_until(lambda: len(buffers._overflow._waiters or ()) == 2)
            assert ask(server.url).status_code == 200
            assert buffers.used < size
            first.send(text[size // 2 :])
            assert first.getresponse().status == 200
    assert [one.result().status_code for one in others] == [200, 200]
    assert buffers.used == 0
