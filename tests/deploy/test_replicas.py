"""The official SDKs, through the router, to two real servers. Each reply's model names its own."""

import contextlib
import os
from pathlib import Path

import anthropic
import httpx
import openai
import pytest

from tests.checkpoints import TEXT, write_checkpoint
from tests.deploy.programs import program, routing
from tests.servers import client_for, launched, wait_until

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n"
)
FLAGS = ["--max-batch=1", "--step-tokens=16", "--dtype=float32", "--cache-tokens=32768"]
NAMES = {"left", "right"}
SYSTEM = TEXT[:100]
CONVERSATIONS = range(8)


@pytest.fixture(scope="module")
def replicas(tmp_path_factory):
    """Each one's URL, and what stops it."""
    program("haproxy")  # before the slow part
    folder = tmp_path_factory.mktemp("replicas")
    sizes = {"num_hidden_layers": 1, "max_position_embeddings": 16384}
    model = write_checkpoint(folder / "model", "qwen3", template=TEMPLATE, **sizes)
    environment = os.environ | {"XDG_CACHE_HOME": str(folder)}
    with contextlib.ExitStack() as stack:
        started = {}
        for name in sorted(NAMES):
            (folder / name).symlink_to(model)
            own = stack.enter_context(contextlib.ExitStack())
            url = own.enter_context(launched(folder / name, *FLAGS, env=environment))
            started[name] = url, own.close
        yield started


@pytest.fixture(scope="module")
def router(replicas):
    with routing([url for url, _ in replicas.values()]) as url:
        wait_until(lambda: len({httpx.get(f"{url}/props").json()["model"] for _ in range(4)}) == 2)
        yield url


def home(reply):
    return Path(reply.model).name


def chat(url, turns, **extra):
    """Streams a reply. Returns its replica, its text, and its prompt's cached and total tokens."""
    *chunks, last = client_for(url).chat.completions.create(
        model="any",
        messages=[{"role": "system", "content": SYSTEM}, *turns],
        max_tokens=4,
        stream=True,
        stream_options={"include_usage": True},
        extra_body={"temperature": 0, **extra},
    )
    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    usage = last.usage
    return home(last), text, usage.prompt_tokens_details.cached_tokens, usage.prompt_tokens


def responses(url, turns, **extra):
    *_, last = client_for(url).responses.create(
        model="any",
        instructions=SYSTEM,
        input=turns,
        max_output_tokens=4,
        stream=True,
        extra_body={"temperature": 0, **extra},
    )
    reply, usage = last.response, last.response.usage
    cached = usage.input_tokens_details.cached_tokens
    return home(reply), reply.output_text, cached, usage.input_tokens


def messages(url, turns, **extra):
    with anthropic.Anthropic(base_url=url, api_key="none", max_retries=0).messages.stream(
        model="any",
        system=SYSTEM,
        messages=turns,
        max_tokens=4,
        extra_body={"temperature": 0, **extra},
    ) as stream:
        reply = stream.get_final_message()
    text, cached = "".join(b.text for b in reply.content), reply.usage.cache_read_input_tokens
    return home(reply), text, cached, cached + reply.usage.input_tokens


def opening(label):
    return [{"role": "user", "content": f"{label}: {TEXT[100:400]}"}]


@pytest.mark.parametrize("ask", [chat, responses, messages])
def test_second_turns_find_their_prefix(router, ask):
    page = httpx.get(f"{router}/props").json()["page_size"]
    openings = [opening(f"{number} by {ask.__name__}") for number in CONVERSATIONS]
    firsts = [ask(router, turns) for turns in openings]
    assert {replica for replica, *_ in firsts} == NAMES
    # In reverse, so that taking the replicas in turn would not pass.
    for turns, (replica, text, cold, length) in reversed(list(zip(openings, firsts, strict=True))):
        more = [{"role": "assistant", "content": text}, {"role": "user", "content": "Go on."}]
        again, _, cached, _ = ask(router, turns + more)
        assert again == replica
        assert cold < length - page <= cached


@pytest.mark.parametrize("ask", [chat, responses, messages])
def test_a_large_request_gets_the_replicas_own_answer(router, replicas, ask):
    replica, text, _, length = ask(router, opening("Large"), padding="x" * 4_000_000)
    _, direct, _, direct_length = ask(replicas[replica][0], opening("Large"))
    assert text
    assert (text, length) == (direct, direct_length)


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_stored_response_is_found(router, is_streamed):
    api = client_for(router).responses

    def create(text, **fields):
        reply = api.create(model="any", input=text, max_output_tokens=2, **fields)
        return list(reply)[-1].response if fields.get("stream") else reply

    firsts = [create(f"Question {number}", stream=is_streamed) for number in CONVERSATIONS]
    assert {home(first) for first in firsts} == NAMES
    for first in firsts:
        second = create("Go on.", previous_response_id=first.id, stream=is_streamed)
        assert home(second) == home(api.retrieve(second.id)) == home(first)
        api.delete(second.id)


def running(replicas):
    return sum(httpx.get(f"{url}/props").json()["load"]["running"] for url, _ in replicas.values())


@pytest.mark.parametrize("path", ["chat/completions", "responses", "messages"])
def test_events_arrive_as_written_and_leaving_cancels(router, replicas, path):
    turns = opening("Endless")
    body = {"messages": turns, "input": turns, "max_tokens": 16000, "ignore_eos": True}
    with httpx.stream("POST", f"{router}/v1/{path}", json=body | {"stream": True}) as reply:
        chunks = reply.iter_raw()
        # A proxy that buffered would hand over thousands of bytes at once.
        assert min(len(next(chunks)) for _ in range(10)) < 1000
        assert running(replicas) == 1
    wait_until(lambda: running(replicas) == 0, seconds=5)


def test_leaving_cancels_a_reply_that_is_not_streamed(router, replicas):
    body = {"messages": opening("Endless"), "max_tokens": 16000, "ignore_eos": True}
    with pytest.raises(httpx.ReadTimeout):
        httpx.post(f"{router}/v1/chat/completions", json=body, timeout=0.5)
    wait_until(lambda: running(replicas) == 0, seconds=5)


def test_a_stopped_replicas_conversations_go_on(router, replicas):
    """Last, since it leaves one replica."""
    api = client_for(router).responses
    openings = [opening(f"{number} to move") for number in CONVERSATIONS]
    replies = [api.create(model="any", input=turns, max_output_tokens=1) for turns in openings]
    lost = next(reply for reply in replies if home(reply) == "left")
    _, stop = replicas["left"]
    stop()
    assert {chat(router, turns)[0] for turns in openings} == {"right"}
    with pytest.raises(openai.APIStatusError, match=lost.id):
        api.create(model="any", input="Go on.", previous_response_id=lost.id)
