"""Servers on loopback for the tests: in this process, or started as a user would."""

import contextlib
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import httpx
import openai
import uvicorn

COMMAND = str(Path(sys.executable).with_name("callwright"))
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


def client_for(url):
    return openai.OpenAI(
        base_url=f"{url}/v1", api_key="none", max_retries=0, _strict_response_validation=True
    )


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
            return httpx.get(f"{url}/health").is_success

    wait_until(is_warm, seconds=900)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def serving(app):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(app, log_config=None))
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


@contextlib.contextmanager
def launched(*arguments, command=COMMAND, **popen):
    """Yields the URL once `callwright serve` is warm. It must then exit cleanly on SIGTERM."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    process = subprocess.Popen([command, "serve", *map(str, arguments), f"--port={port}"], **popen)
    try:
        wait_until_warm(url, process)
        yield url
        process.terminate()
        assert process.wait(60) == 0
    finally:
        process.kill()
        process.wait()
