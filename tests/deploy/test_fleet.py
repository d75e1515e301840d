"""Three real replicas with a shared store, behind routers. Run it with -s for the figures."""

import contextlib
import itertools
import json
import os
import random
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import valkey

from tests.checkpoints import TEXT, write_checkpoint
from tests.deploy.programs import program, routing, valkey_server, vllm_router
from tests.deploy.test_replicas import TEMPLATE
from tests.servers import HTTP, client_for, free_port, launched_process, wait_until

pytestmark = [pytest.mark.xdist_group("fleet"), pytest.mark.optimized]

FLAGS = ["--max-batch=4", "--step-tokens=64", "--dtype=float32", "--cache-tokens=32768"]
AGENTS, TURNS = 24, 5


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """The replicas start while their store is down."""
    program("vllm-router")  # before the slow part
    folder, port = tmp_path_factory.mktemp("fleet"), free_port()
    sizes = {"num_hidden_layers": 1, "max_position_embeddings": 4096}
    model = write_checkpoint(folder / "model", "qwen3", template=TEMPLATE, **sizes)
    store = {
        "CALLWRIGHT_RESPONSE_STORE": f"redis://127.0.0.1:{port}",
        "XDG_CACHE_HOME": str(folder),
    }
    options = {"env": os.environ | store, "statuses": (0, -signal.SIGKILL)}
    with contextlib.ExitStack() as stack, (folder / "log").open("a") as log:
        started = []
        for name in "abc":
            flags = *FLAGS, f"--served-model-name={name}", "--log-format=json"
            process = launched_process(model, *flags, stdout=log, stderr=log, **options)
            started.append(stack.enter_context(process))
        urls, processes = zip(*started, strict=True)
        yield SimpleNamespace(urls=urls, processes=processes, store_port=port, log=folder / "log")


def words(seed, count):
    return " ".join(random.Random(seed).choices(TEXT.split(), k=count))


def run_agents(url, label, *, share_opening=False):
    """Each agent's history grows in each turn. Returns the hit rate and the loads."""

    def agent(number):
        chance, replies = random.Random(number), []
        opening = words(label if share_opening else f"{label}{number}", 40)
        turns = [
            {"role": "system", "content": words(label, 30)},
            {"role": "user", "content": opening},
        ]
        for turn in range(TURNS):
            time.sleep(chance.random() / 5)
            turns.append({"role": "assistant", "content": "Reading."})
            turns.append({"role": "user", "content": words(f"{label}{number}/{turn}", 40)})
            session = {"x-session-id": f"{label}{number}"}
            create = client_for(url).chat.completions.create
            replies.append(create(model="any", messages=turns, max_tokens=8, extra_headers=session))
        return replies

    with ThreadPoolExecutor(AGENTS) as pool:
        replies = [reply for own in pool.map(agent, range(AGENTS)) for reply in own]
    assert "field_ignored" not in {note["code"] for one in replies for note in one.diagnostics}
    cached = sum(one.usage.prompt_tokens_details.cached_tokens for one in replies)
    rate = cached / sum(one.usage.prompt_tokens for one in replies)
    loads = sorted(Counter(one.model for one in replies).values())
    print(f"\n{label}: hit rate {rate:.3f}, requests by replica {loads}")
    return rate, loads


def test_a_sticky_router_keeps_prefixes_and_spreads_the_load(fleet):
    with vllm_router(fleet.urls, "round_robin") as url:
        blind, _ = run_agents(url, "round robin")
    with vllm_router(fleet.urls, "sticky_least_loaded") as url:
        sticky, loads = run_agents(url, "vllm-router")
        run_agents(url, "vllm-router, one opening", share_opening=True)
    with routing(fleet.urls, FULL="8") as url:
        wait_until(lambda: len({HTTP.get(f"{url}/props").json()["model"] for _ in range(9)}) == 3)
        hashed, _ = run_agents(url, "HAProxy")
        _, spilled = run_agents(url, "HAProxy, one opening", share_opening=True)
    assert min(sticky, hashed) > blind
    assert len(loads) == 3
    assert len(spilled) > 1  # how far it spills depends on how many requests happen to overlap


def test_every_line_of_a_json_log_is_an_object(fleet):
    entries = list(map(json.loads, fleet.log.read_text().splitlines()))
    assert sum(one["message"].startswith("Serving ") for one in entries) == 3


def respond(url, **fields):
    return HTTP.post(f"{url}/v1/responses", json={"input": "Hi", "max_output_tokens": 2} | fields)


def test_what_works_while_the_store_is_down_or_frozen(fleet):
    url = fleet.urls[0]

    def check_down():
        assert respond(url, store=False).is_success
        assert HTTP.post(f"{url}/v1/completions", json={"prompt": "Hi"}).is_success
        for reply in (
            respond(url),
            respond(url, stream=True),
            respond(url, store=False, previous_response_id="resp_1"),
            respond(url, store=False, input=[{"id": "msg_1"}]),
            *(HTTP.request(method, f"{url}/v1/responses/resp_1") for method in ("GET", "DELETE")),
        ):
            assert (reply.status_code, reply.json()["error"]["code"]) == (503, "store_unavailable")

    check_down()
    with valkey_server(fleet.store_port) as store:
        assert respond(url).is_success
        store.send_signal(signal.SIGSTOP)
        check_down()
        store.send_signal(signal.SIGCONT)
        wait_until(lambda: respond(url).is_success)

        body = {"input": "Hi", "max_output_tokens": 1000, "ignore_eos": True, "stream": True}
        with HTTP.stream("POST", f"{url}/v1/responses", json=body) as reply:
            store.kill()
            *_, last = (line for line in reply.iter_lines() if line.startswith("data:"))
    whole = json.loads(last[5:])["response"]
    assert (whole["usage"]["output_tokens"], whole["store"]) == (1000, False)
    assert "store was ignored" in whole["diagnostics"][-1]["message"]


def test_any_replica_reads_and_deletes_what_another_stored(fleet):
    first, second, third = (client_for(url).responses for url in fleet.urls)
    with valkey_server(fleet.store_port), valkey.Valkey("127.0.0.1", fleet.store_port) as store:
        made = first.create(model="any", input="Olá 字", max_output_tokens=4, temperature=0)
        assert second.retrieve(made.id) == made
        assert all(29 < store.ttl(key) / 86_400 <= 30 for key in store.scan_iter())
        assert store.lrange(f"callwright:1:response:default:{made.id}", 0, -1)
        item, more = made.output[0], {"role": "user", "content": "Go on."}
        count = third.input_tokens.count
        by_id = count(input=[more], previous_response_id=made.id)
        by_item = count(input=[{"role": "user", "content": "Olá 字"}, {"id": item.id}, more])
        assert by_id == by_item != count(input=[more])
        third.delete(made.id)
        assert store.dbsize() == 0
        assert HTTP.get(f"{fleet.urls[0]}/v1/responses/{made.id}").status_code == 404


def test_every_conversation_outlives_a_killed_replica(fleet):
    """Last, since it leaves two replicas."""
    finished = []

    def agent(number):
        api, replies = client_for(url).with_options(max_retries=3).responses, []
        for turn in range(TURNS):
            last = {"previous_response_id": replies[-1].id} if replies else {}
            asked = {"input": words(f"{number}/{turn}", 20), "max_output_tokens": 8, **last}
            replies.append(
                api.create(model="any", **asked, extra_headers={"x-session-id": str(number)})
            )
            finished.append(number)
        return replies

    with (
        valkey_server(fleet.store_port),
        vllm_router(fleet.urls, "sticky_least_loaded") as url,
        ThreadPoolExecutor(AGENTS) as pool,
    ):
        running = pool.map(agent, range(AGENTS))
        wait_until(lambda: len(finished) >= 2 * AGENTS)
        fleet.processes[0].kill()
        conversations = list(running)
    moved = [one for one in conversations if one[0].model == "a" != one[-1].model]
    print(f"\n{len(conversations)} conversations ended, of which {len(moved)} lost their replica")
    assert moved
    for replies in conversations:
        lengths = [one.usage.input_tokens for one in replies]
        assert all(later > earlier + 20 for earlier, later in itertools.pairwise(lengths))
