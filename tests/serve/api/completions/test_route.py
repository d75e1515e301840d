"""Raw completions, through the official client, on a tiny model and a real socket."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.checkpoints import random_tokens, reference_logprobs
from tests.servers import HTTP, wait_until


def test_echoed_logprobs_match_transformers(client, engine):
    prompts = [random_tokens(150, 1), random_tokens(1, 2)]
    reply = client.completions.with_raw_response.create(
        model="any", prompt=prompts, echo=True, logprobs=2, max_tokens=0
    ).http_response.json()
    references = reference_logprobs(engine.checkpoint.folder, *prompts)
    for choice, prompt, reference in zip(reply["choices"], prompts, references, strict=True):
        logprobs, expected = choice["logprobs"], reference[range(len(prompt) - 1), prompt[1:]]
        assert logprobs["token_logprobs"][0] is logprobs["top_logprobs"][0] is None
        assert logprobs["token_logprobs"][1:] == pytest.approx(list(expected), abs=1e-3)
        assert all(len(top) in (2, 3) for top in logprobs["top_logprobs"][1:])
    assert reply["usage"]["total_tokens"] == 151


def test_a_streamed_completion_adds_up_to_the_whole(url):
    body = {"prompt": "The tide", "echo": True, "logprobs": 0, "seed": 1, "ignore_eos": True}
    (whole,) = HTTP.post(f"{url}/v1/completions", json=body).json()["choices"]
    stream = HTTP.post(f"{url}/v1/completions", json=body | {"stream": True}).text
    *events, done = stream.removesuffix("\n\n").split("\n\n")
    pieces = [json.loads(event.removeprefix("data: "))["choices"][0] for event in events]

    assert done == "data: [DONE]"
    assert whole["text"].startswith("The tide")
    assert "".join(piece["text"] for piece in pieces) == whole["text"]
    for field in ("tokens", "text_offset"):
        assert [x for piece in pieces for x in piece["logprobs"][field]] == whole["logprobs"][field]
    assert [piece["finish_reason"] for piece in pieces] == [None] * 15 + ["length"]


def test_concurrent_clients_each_get_their_own_reply(client):
    def ask(seed):
        reply = client.completions.create(model="any", prompt=random_tokens(40, seed), seed=seed)
        return reply.choices[0].text, reply.usage.prompt_tokens_details.cached_tokens

    with ThreadPoolExecutor(10) as pool:
        together = list(pool.map(ask, range(10, 20)))
    assert [(text, 32) for text, _ in together] == [ask(seed) for seed in range(10, 20)]


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_cancels_its_request(url, engine, monkeypatch, stream):
    step = engine.step
    # An engine that never gets anywhere: only a cancellation can make it idle.
    monkeypatch.setattr(engine, "step", lambda: [] if engine.scheduler.running else step())
    body = json.dumps({"prompt": "a", "max_tokens": 100, "ignore_eos": True, "stream": stream})
    with socket.create_connection(("127.0.0.1", httpx.URL(url).port)) as connection:
        head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n"
        connection.sendall((head + body).encode())
        wait_until(lambda: engine.scheduler.running)
    wait_until(lambda: engine.scheduler.used_pages == 0)
    assert engine.is_idle
