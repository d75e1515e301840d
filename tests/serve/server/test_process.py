"""One `callwright serve`, from its banner, through the manual's examples and a soak, to SIGTERM."""

import contextlib
import json
import os
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from callwright.model.checkpoint.files import Checkpoint
from callwright.serve.tokenizer import tokenizer_of
from tests import scripted
from tests.checkpoints import edit_tensors, write_checkpoint
from tests.fixtures.templates import MINIMAL
from tests.serve.server.clients import CHAT, ask, body_of, events_in, sent
from tests.serve.server.soak import HEADERS, KEY, POISON, Soak
from tests.servers import COMMAND, HTTP, launched_process, metrics_of, wait_until

pytestmark = pytest.mark.optimized

MANUAL = (Path(__file__).parents[3] / "docs/operations.md").read_text()
START, *EXAMPLES = re.findall(r"```sh\n(.*?)```", MANUAL, re.S)
ENVIRONMENT = os.environ | {"CALLWRIGHT_API_KEY": KEY}
BATCH = 16
FLAGS = [
    f"--max-batch={BATCH}",
    "--max-queue=24",
    f"--step-tokens={BATCH}",
    "--cache-tokens=512",
    "--host-cache-mib=8",
    "--dtype=float32",
    f"--processor={scripted.__file__}:SCRIPT",
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """A hybrid model, so that recurrent state is handed from one request to another too."""
    folder = tmp_path_factory.mktemp("process")
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    model = write_checkpoint(folder / "model", "qwen3_5_moe_text", template=MINIMAL, **layers)
    edit_tensors(model, lambda all: all["model.embed_tokens.weight"][POISON].fill_(float("nan")))
    documented = shlex.split(START.partition("callwright serve")[2])
    settings = {"JAX_LOG_COMPILES": "1"}
    with (
        (folder / "log").open("w") as log,
        launched_process(
            model, *documented, *FLAGS, env=ENVIRONMENT | settings, stdout=log, stderr=log
        ) as (url, process),
    ):
        yield SimpleNamespace(url=url, process=process, model=model, log=(folder / "log").read_text)


def shell(script):
    done = subprocess.run(["sh", "-ec", script], env=ENVIRONMENT, capture_output=True, check=True)
    return done.stdout.decode()


def test_start_up_shows_progress_and_then_a_request_that_works(server):
    progress, banner = server.log().split(f"\nServing {server.model}\n")
    assert re.search("Listening at .*Loading weights: 100%.*Compiling: 100%", progress, re.S)
    assert all(
        fact in banner
        for fact in (f"{server.url}/v1", "qwen_xml", "gated_delta: xla", "Device       CPU")
    )
    request = re.search(r"^curl .*?}'$", banner, re.S | re.M)[0]
    assert json.loads(shell(request))["choices"][0]["message"]["role"] == "assistant"


def test_the_manuals_examples_run_and_its_tables_are_whole(server):
    asked, scraped = (shell(one.replace("http://127.0.0.1:8000", server.url)) for one in EXAMPLES)
    assert json.loads(asked)["type"] == "message"
    assert 'callwright_tool_calls_total{outcome="failed"}' in scraped

    page = HTTP.get(f"{server.url}/metrics", headers=HEADERS).text
    served = set(re.findall(r"^# TYPE callwright_(\w+)(?<!_created) ", page, re.M))
    table = MANUAL.partition("## Metrics")[2].partition("\n## ")[0]
    assert served == set(re.findall(r"`(\w+)`", " ".join(re.findall(r"^\|.*?\|", table, re.M))))
    flags = set(re.findall(r"--[a-z-]+", shell(f"{shlex.quote(COMMAND)} serve --help")))
    assert set(re.findall(r"`(--[a-z-]+)", MANUAL)) <= flags


@pytest.mark.skipif(sys.platform != "linux", reason="reads the server's memory from /proc")
def test_a_soak(server):
    """`make soak` runs it at full length."""

    def metrics():
        return metrics_of(server.url, headers=HEADERS)

    started, soak = time.monotonic(), Soak(server.url, tokenizer_of(Checkpoint(server.model)))
    soak.run(int(os.environ.get("SOAK_REQUESTS", 100)))
    wait_until(lambda: metrics()["running_requests"] + metrics()["waiting_requests"] == 0, 10)
    after = metrics()
    statuses = {name: count for name, count in after.items() if name.startswith("requests_total")}
    print(f"\n{time.monotonic() - started:.0f} s: {dict(soak.counts)}; MiB: {soak.mebibytes}")
    print({name: count for name, count in after.items() if "_total" in name and count})

    assert soak.counts["429"] > 0
    assert after["preemptions_total"] > 0
    assert after["host_fetched_tokens_total"] > 0
    assert sum(n for name, n in statuses.items() if name[-3] == "5") == soak.counts["poisoned"]
    assert after["cache_used_tokens"] == 0
    assert soak.mebibytes[-1] - soak.mebibytes[1] < 16
    # With every slot back, all of a batch's choices begin before any has its second token.
    full = {"prompt": [5], "n": BATCH, "ignore_eos": True, "stream": True, "logit_bias": {50: 100}}
    events = events_in(ask(server.url, "/v1/completions", HEADERS, **full).text)
    firsts = [event["choices"][0] for event in events if event["choices"][0]["text"]][:BATCH]
    assert len({choice["index"] for choice in firsts}) == BATCH
    warming, serving = server.log().split("\nServing ")
    assert "XLA compilation" in warming
    assert "XLA compilation" not in serving
    assert "Traceback" not in serving


def test_sigterm_lets_an_open_reply_end(server):
    """Last, since it ends the server."""
    body = body_of(limit=400, ignore_eos=True, stream=True, stream_options={"include_usage": True})
    with contextlib.closing(sent(server.url, CHAT, body, HEADERS)) as connection:
        reply = connection.getresponse()
        server.process.terminate()
        wait_until(lambda: HTTP.get(f"{server.url}/health").status_code == 503)
        assert events_in(reply.read().decode())[-1]["usage"]["completion_tokens"] == 400
    assert server.process.wait(60) == 0
