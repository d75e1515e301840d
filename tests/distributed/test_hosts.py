"""Two processes over loopback, with two simulated devices each."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import openai
import pytest

from tests.checkpoints import random_tokens, reference_logprobs
from tests.servers import COMMAND, free_port, wait_until_warm

FLAGS = ["--dtype=float32", "--max-batch=2", "--step-tokens=4", "--max-context=2048"]
ENDLESS = {"model": "any", "prompt": [5], "max_tokens": 2000, "extra_body": {"ignore_eos": True}}


def two_free_ports():
    while True:
        port = free_port()
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port + 1)):
            return port


@pytest.fixture
def start(tmp_path, tmp_path_factory):
    """Starts the same command twice. Only the environment tells the processes apart."""
    processes = []

    def started(folder, *flags, second_flags=(), command=(COMMAND,)):
        port = free_port()
        environment = os.environ | {
            "JAX_NUM_CPU_DEVICES": "2",
            "XDG_CACHE_HOME": str(tmp_path_factory.getbasetemp() / "cache"),
        }
        hosts = [f"--coordinator=127.0.0.1:{two_free_ports()}", "--num-processes=2"]
        for index, own in enumerate([(), second_flags]):
            with (tmp_path / f"{index}.log").open("w") as log:
                arguments = ["serve", folder, f"--port={port}", *FLAGS, *hosts, *flags, *own]
                numbered = environment | {"CALLWRIGHT_PROCESS_ID": str(index)}
                processes.append(subprocess.Popen([*command, *arguments], env=numbered, stderr=log))
        return f"http://127.0.0.1:{port}", *processes

    yield started
    for index, process in enumerate(processes):
        process.kill()
        process.wait()
        print((tmp_path / f"{index}.log").read_text()[-3000:])


def assert_matches_transformers(url, folder):
    prompt = random_tokens(50)
    fields = {"max_tokens": 6, "echo": True, "logprobs": 0, "temperature": 0, "ignore_eos": True}
    reply = httpx.post(
        f"{url}/v1/completions", json={"prompt": prompt, **fields}, timeout=60
    ).json()
    scores, tokens = np.array(reply["choices"][0]["logprobs"]["token_logprobs"][1:]), list(prompt)
    while len(tokens) < 56:
        tokens.append(int(reference_logprobs(folder, tokens)[0][-1, :500].argmax()))
    expected = reference_logprobs(folder, tokens)[0][np.arange(55), tokens[1:]]
    print(f"the largest gap is {(gap := np.abs(scores - expected).max()):.1e}")
    assert gap < 1e-3


def assert_forced_calls_hold(url, shared):
    check = [
        sys.executable,
        shared / "checks" / "forced_calls.py",
        "--temperature=1",
        "--prompts=1",
    ]
    result = subprocess.run([*check, f"{url}/v1"], capture_output=True, text=True)
    assert result.stdout.strip() == "named 3/3, required 1/1", result


def assert_open_requests_fail(url, harm):
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)
    with ThreadPoolExecutor() as pool:
        whole = pool.submit(client.completions.create, **ENDLESS, timeout=60)
        stream = client.completions.create(**ENDLESS, stream=True, timeout=60)
        next(stream)
        while httpx.get(f"{url}/props").json()["load"]["running"] < 2:
            assert not whole.done()
        harm()
        with pytest.raises(openai.APIError, match=r"was lost|engine failed"):
            list(stream)
        with pytest.raises(openai.InternalServerError, match=r"was lost|engine failed"):
            whole.result()


def test_a_hybrid_model_and_then_a_killed_host(start, checkpoints, shared, tmp_path):
    url, first, second = start(checkpoints["hybrid"])
    wait_until_warm(url, first)
    props = httpx.get(f"{url}/props").json()
    assert (props["hosts"], props["tensor_parallel"]) == (2, 4)
    assert_matches_transformers(url, checkpoints["hybrid"])
    assert_forced_calls_hold(url, shared)

    assert_open_requests_fail(url, second.kill)
    assert first.wait(30) == 1
    assert "host 1 was lost" in (tmp_path / "0.log").read_text()


OVERLAPPING = """
import callwright.serve.cli as cli, callwright.serve.engine.loop as loop, sys
from callwright.serve.engine.runner.worker import Worker
loop.StepLoop.async_scheduling = property(lambda _: True, lambda *_: None)
take_feed = Worker.take_feed
Worker.take_feed = lambda own, feed: (print(type(feed), file=sys.stderr), take_feed(own, feed))
raise SystemExit(cli.main())
"""


def test_overlapped_ranks_and_then_an_orderly_stop(start, checkpoints, shared, tmp_path):
    """A CPU does not overlap by itself. The second host is told to stop, as in a node drain."""
    flags = "--data-parallel-attention=on", "--host-cache-mib=64", "--step-tokens=16"
    command = sys.executable, "-c", OVERLAPPING
    url, first, second = start(checkpoints["plain"], *flags, "--drain-timeout=200", command=command)
    wait_until_warm(url, first)
    assert_matches_transformers(url, checkpoints["plain"])
    assert_forced_calls_hold(url, shared)
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)
    stream = client.completions.create(**ENDLESS | {"max_tokens": 600}, stream=True)
    next(stream)
    second.terminate()
    assert list(stream)[-1].choices[0].finish_reason == "length"
    assert (first.wait(60), second.wait(60)) == (0, 0)
    # The sampled tokens went from device to device, and never through the first host's memory.
    logs = [(tmp_path / f"{index}.log").read_text() for index in (0, 1)]
    assert min(logs[0].count("ArrayImpl"), logs[1].count("NoneType")) > 500


def test_a_host_that_freezes_is_lost_too(start, checkpoints):
    impatient = (
        "import callwright.serve.engine.runner.hosts as hosts, callwright.serve.cli as cli;"
        "hosts.SILENCE_SECONDS = 8; raise SystemExit(cli.main())"
    )
    command = sys.executable, "-c", impatient
    url, first, second = start(checkpoints["plain"], "--expert-parallel=2", command=command)
    wait_until_warm(url, first)
    assert_open_requests_fail(url, lambda: second.send_signal(signal.SIGSTOP))
    assert first.wait(30) == 1
    second.send_signal(signal.SIGCONT)
    assert second.wait(30) != 0


def test_hosts_with_other_flags_say_so_and_end(start, checkpoints, tmp_path):
    _, *processes = start(checkpoints["plain"], second_flags=["--quantize=int8"])
    assert all(process.wait(120) != 0 for process in processes)
    assert any("differ in their options" in log.read_text() for log in tmp_path.glob("*.log"))
