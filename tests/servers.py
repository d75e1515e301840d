"""Servers on loopback for the tests: in this process, or started as a user would."""

import contextlib
import functools
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import httpx
import openai
import uvicorn
from prometheus_client.parser import text_string_to_metric_families

COMMAND = str(Path(sys.executable).with_name("callwright"))
# Making a client takes far longer than a request does. Servers come and go, so it keeps no link.
HTTP = httpx.Client(timeout=120, limits=httpx.Limits(max_keepalive_connections=0))
WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "Get the current weather for a city.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string"}},
            "required": ["city"],
        },
    },
}


@functools.cache
def client_for(url):
    return openai.OpenAI(
        base_url=f"{url}/v1", api_key="none", max_retries=0, _strict_response_validation=True
    )


def metrics_of(url, **options):
    """Each sample by its name and its labels' values, as in `requests_total /props 200`."""
    text = HTTP.get(f"{url}/metrics", **options).raise_for_status().text
    return {
        " ".join([sample.name.removeprefix("callwright_"), *sample.labels.values()]): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)


def wait_until_warm(url, process):
    def is_warm():
        assert process.poll() is None, "the server exited"
        time.sleep(0.5)
        with contextlib.suppress(httpx.TransportError):
            return HTTP.get(f"{url}/health").is_success

    wait_until(is_warm, seconds=900)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def serving(app):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_keep_alive=600))
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


@contextlib.contextmanager
def launched(*arguments, **options):
    with launched_process(*arguments, **options) as (url, _):
        yield url


@contextlib.contextmanager
def launched_process(*arguments, command=COMMAND, statuses=(0,), **popen):
    """Yields its URL and process once `callwright serve` is warm. It must exit well on SIGTERM."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    process = subprocess.Popen([command, "serve", *map(str, arguments), f"--port={port}"], **popen)
    try:
        wait_until_warm(url, process)
        yield url, process
        process.terminate()
        assert process.wait(60) in statuses
    finally:
        process.kill()
        process.wait()
