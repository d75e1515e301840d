"""A full queue, clients that leave or lag, an engine that fails, and the drain."""

import contextlib
import json
import re
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import jax.numpy as jnp
import pytest

from callwright.serve import server as server_module
from callwright.serve.api.service import SHUT_DOWN
from callwright.serve.engine import async_engine
from callwright.serve.options import ServerOptions
from callwright.serve.startup_errors import StartupError
from tests.serve.server.clients import (
    CHAT,
    MESSAGES,
    POST_ROUTES,
    ROUTES,
    ask,
    body_of,
    endless,
    error_in,
    events_in,
    half_sent,
    sent,
)
from tests.servers import HTTP, metrics_of, wait_until


def load(engine):
    return len(engine.scheduler.running), len(engine.scheduler.queued)


def health(url):
    return HTTP.get(f"{url}/health").status_code


def on_every_route(url):
    return [sent(url, route, endless(stream=stream)) for route in ROUTES for stream in (0, 1)]


def errors_of(connections, status=500):
    with contextlib.ExitStack() as stack:
        replies = [
            stack.enter_context(contextlib.closing(one)).getresponse() for one in connections
        ]
        assert [reply.status for reply in replies] == [status, 200] * len(ROUTES)
        return {error_in(reply.read().decode()) for reply in replies}


def test_a_full_queue_refuses_until_a_place_is_free(start, engine):
    url = start(max_queue=2).url
    connections = [sent(url, CHAT, endless()) for _ in range(6)]
    wait_until(lambda: load(engine) == (4, 2))
    for route in ROUTES:
        for stream in (False, True):
            refused = ask(url, route, stream=stream)
            assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
            assert "--max-queue is 2" in error_in(refused.text)
    assert ask(url, MESSAGES).json()["error"]["type"] == "rate_limit_error"
    assert health(url) == ask(url, "/tokenize").status_code == 200
    assert HTTP.get(f"{url}/props").json()["max_queue"] == 2
    metrics = metrics_of(url)
    assert (metrics["running_requests"], metrics["waiting_requests"]) == (4, 2)
    assert 0 < metrics["cache_used_tokens"] < metrics["cache_capacity_tokens"]

    for connection in connections[:3]:
        connection.close()
    wait_until(lambda: load(engine) == (3, 0))
    assert ask(url).status_code == 200


def test_each_of_a_requests_choices_takes_a_place(start, engine):
    url = start(max_queue=1).url
    with contextlib.closing(sent(url, CHAT, endless(n=9))):
        wait_until(lambda: load(engine) == (4, 5))
        assert ask(url).status_code == 429


@pytest.mark.parametrize(
    ("route", "fields"), [(CHAT, {"n": 6}), ("/v1/completions", {"n": 2, "prompt": ["a"] * 3})]
)
@pytest.mark.parametrize(("max_queue", "admitted"), [(1, 1), (7, 1), (8, 2)])
def test_choices_that_arrive_together_do_not_overshoot_the_queue(
    start, engine, held, route, fields, max_queue, admitted
):
    server = start(max_queue=max_queue)
    body = endless(stream=True, is_held=True, **fields)
    connections = [sent(server.url, route, body) for _ in range(4)]
    wait_until(lambda: len(held.begun) == 4)
    held.released.set()
    replies = [connection.getresponse() for connection in connections]
    assert sorted(reply.status for reply in replies) == [200] * admitted + [429] * (4 - admitted)
    wait_until(lambda: sum(load(engine)) == 6 * admitted)


def test_the_choices_of_a_long_prompt_are_submitted_between_steps(url, engine, monkeypatch):
    monkeypatch.setattr(async_engine, "_SUBMITTED_TOKENS", 20)
    events, submit, step = [], engine.submit, engine.step
    monkeypatch.setattr(
        engine, "submit", lambda one, **how: events.append("+") or submit(one, **how)
    )
    monkeypatch.setattr(engine, "step", lambda: events.append(".") or step())
    reply = ask(url, "/v1/completions", prompt=[5] * 10, n=5, limit=1).json()
    assert ("".join(events)[:8], len(reply["choices"])) == ("++.++.+.", 5)


def test_slow_preparation_delays_no_small_request_and_stops_with_its_client(url, held):
    connections = [sent(url, route, body_of(is_held=True)) for route in POST_ROUTES * 5]
    wait_until(lambda: len(held.begun) == len(connections))
    assert ask(url).status_code == 200
    for connection in connections:
        connection.close()
    wait_until(lambda: len(held.abandoned) == len(connections))
    assert {metrics_of(url)[f"requests_total {route} 499"] for route in POST_ROUTES} == {5}


def test_a_refused_request_keeps_no_place(start):
    url = start(max_queue=0).url
    assert {ask(url, top_p=2).status_code for _ in range(6)} == {400}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", ROUTES)
def test_a_client_that_leaves_is_dropped_whether_queued_or_running(url, engine, route, stream):
    running = [sent(url, route, endless(stream=stream)) for _ in range(4)]
    wait_until(lambda: load(engine) == (4, 0))
    with contextlib.closing(sent(url, route, endless(stream=stream))):
        wait_until(lambda: load(engine) == (4, 1))
    wait_until(lambda: load(engine) == (4, 0), seconds=10)
    for connection in running:
        connection.close()
    wait_until(lambda: engine.is_idle, seconds=10)
    metrics = metrics_of(url)
    assert (metrics["cache_used_tokens"], metrics[f"requests_total {route} 499"]) == (0, 5)


@pytest.fixture
def small_buffers(monkeypatch):
    """Otherwise the kernel would take megabytes before the server saw that a client lags."""
    listen = server_module._listen

    def listen_with_little_room(*address):
        listener = listen(*address)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 8192)
        return listener

    monkeypatch.setattr(server_module, "_listen", listen_with_little_room)
    return {"stream": True, "logprobs": True, "top_logprobs": 20, "ignore_eos": True}


def test_a_slow_reader_holds_no_place_and_loses_nothing(start, small_buffers):
    server = start(max_queue=0)
    with contextlib.closing(
        sent(server.url, CHAT, body_of(limit=100, n=4, **small_buffers))
    ) as slow:
        wait_until(lambda: metrics_of(server.url)["output_tokens_total"] == 400)
        assert ask(server.url).status_code == 200
        metrics = metrics_of(server.url)
        assert (metrics["cache_used_tokens"], metrics[f"requests_total {CHAT} 200"]) == (0, 1)
        choices = [event["choices"][0] for event in events_in(slow.getresponse().read().decode())]
    assert sum(len(one["logprobs"]["content"]) for one in choices if "logprobs" in one) == 400


def test_a_client_that_never_reads_is_dropped(start, engine, small_buffers):
    url = start(reader_seconds=0.2).url
    with contextlib.closing(sent(url, CHAT, endless() | small_buffers)):
        wait_until(lambda: f"requests_total {CHAT} 499" in metrics_of(url))
        wait_until(lambda: engine.is_idle, seconds=10)


def test_logits_that_are_not_finite_fail_one_request_alone(url, engine, monkeypatch):
    runner = engine._loop._runner
    forward = runner.forward

    def spoil_long_prompts(chunks, *rest):
        result = forward(chunks, *rest)
        rows = [row for row, chunk in enumerate(chunks) if chunk.size > 100]
        return result._replace(logits=result.logits.at[rows[0]].set(jnp.nan)) if rows else result

    monkeypatch.setattr(runner, "forward", spoil_long_prompts)
    with contextlib.closing(sent(url, CHAT, endless())):
        wait_until(lambda: load(engine) == (1, 0))
        failed = ask(url, text="~" * 150, cache_salt="never cached")
        assert (failed.status_code, "not finite" in error_in(failed.text)) == (500, True)
        assert health(url) == ask(url).status_code == 200
        assert load(engine) == (1, 0)


def test_when_the_step_loop_dies_every_open_request_is_told(url, engine, monkeypatch):
    connections = [sent(url, route, endless()) for route in ROUTES]  # these fill the batch
    wait_until(lambda: load(engine) == (4, 0))
    waiting = on_every_route(url)
    wait_until(lambda: load(engine) == (4, 8))
    monkeypatch.setattr(engine, "step", lambda: 1 / 0)

    assert errors_of(waiting) == {"the engine failed with ZeroDivisionError; see the server's log"}
    assert {connection.getresponse().status for connection in connections} == {500}
    assert health(url) == ask(url).status_code == 503
    assert metrics_of(url)[f"requests_total {CHAT} 500"] == 3


@pytest.mark.parametrize("hangs", [True, False], ids=["hangs", "spins"])
def test_when_the_step_loop_stalls_every_open_request_is_told(start, engine, monkeypatch, hangs):
    url, released = start(stall_seconds=2).url, threading.Event()
    monkeypatch.setattr(engine, "step", lambda: released.wait(60 if hangs else 0.01) * [])
    try:
        errors = errors_of(on_every_route(url))
        assert errors == {"the engine stalled for 2 seconds; see --step-timeout"}
        assert health(url) == 503
    finally:
        released.set()


def test_neither_idleness_nor_a_long_prefill_is_a_stall(start, engine, monkeypatch):
    url, step, pause = start(stall_seconds=1).url, engine.step, threading.Event().wait
    monkeypatch.setattr(engine, "step", lambda: pause(0.2) or step())
    assert ask(url, text="^" * 2000).status_code == 200
    pause(1.5)
    assert health(url) == 200


def test_a_drain_refuses_new_requests_and_lets_open_ones_end(start, engine, monkeypatch):
    server, step, released = start(), engine.step, threading.Event()
    monkeypatch.setattr(engine, "step", lambda: step() if released.wait(0.01) else [])
    with ThreadPoolExecutor() as pool:
        accepted = pool.submit(ask, server.url, limit=20, ignore_eos=True)
        wait_until(lambda: not engine.is_idle)
        drain = pool.submit(server.drain)
        wait_until(lambda: health(server.url) == 503)
        refused = ask(server.url)
        assert not drain.done()
        released.set()
    assert (refused.status_code, error_in(refused.text)) == (503, "the server is shutting down")
    assert accepted.result().json()["usage"]["completion_tokens"] == 20


def test_requests_that_outlast_the_drain_get_a_503_at_every_stage(start, engine, held, caplog):
    server = start(drain_timeout=0)
    generating = on_every_route(server.url)
    wait_until(lambda: load(engine) == (4, 4))
    early = [(route, half_sent(server.url, route)) for route in POST_ROUTES]
    early += [(route, sent(server.url, route, body_of(is_held=True))) for route in POST_ROUTES]
    wait_until(lambda: len(held.begun) == len(POST_ROUTES))
    wait_until(lambda: len(server.app.state.open_requests) == len(generating + early))
    server.drain()
    with ThreadPoolExecutor() as pool:
        pool.submit(server.close)
        assert errors_of(generating, 503) == {SHUT_DOWN}
    for route, connection in early:
        with contextlib.closing(connection):
            reply = connection.getresponse()
            error = json.load(reply)["error"]
        kind = "overloaded_error" if route.startswith(MESSAGES) else "server_error"
        assert (reply.status, error["type"], error["message"]) == (503, kind, SHUT_DOWN)
    statuses = re.findall(r" POST \S+ (\d+) ", caplog.text)
    assert (statuses, "ERROR" in caplog.text) == (["503"] * len(generating + early), False)


def test_a_server_that_is_loading_says_so():
    with contextlib.closing(server_module.HttpServer(ServerOptions(port=0))) as server:
        assert health(server.url) == 503
        assert error_in(ask(server.url).text) == "the model is still loading"
        assert metrics_of(server.url)[f"requests_total {CHAT} 503"] == 1
        assert HTTP.get(server.url).status_code == 200


@pytest.mark.parametrize(
    ("options", "platform", "kernels", "seconds"),
    [
        ({}, "tpu", "auto", 120),
        ({}, "cpu", "auto", 1800),
        ({}, "cpu", "interpret-gpu", None),
        ({"step_timeout": 0}, "gpu", "auto", None),
        ({"step_timeout": 5}, "cpu", "interpret", 5),
    ],
)
def test_how_long_a_step_may_take(options, platform, kernels, seconds):
    assert ServerOptions(**options).stall_seconds(platform, kernels) == seconds


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max_queue", -1),
        ("max_connections", 0),
        ("step_timeout", float("nan")),
        ("drain_timeout", float("inf")),
        ("api_key", ""),
        ("api_key", "two words"),
        ("allow_origin", ["example.com"]),
        ("allow_origin", ["https://example.com/"]),
    ],
)
def test_a_bad_option_is_named(name, value):
    with pytest.raises(StartupError, match=f"--{name.replace('_', '-')} must"):
        ServerOptions(**{name: value})
