"""Both completion routes, through the official client, on a tiny model and a real socket."""

import dataclasses
import json
import logging
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from callwright.serve.api.app import create_app
from callwright.serve.api.service import Service
from callwright.serve.engine.engine import Engine
from callwright.serve.engine.worker import Worker
from callwright.serve.options import EngineOptions
from callwright.serve.prompts.builder import PromptBuilder
from tests.checkpoints import random_tokens, reference_logprobs, write_checkpoint
from tests.servers import WEATHER, client_for, serving, wait_until

TEMPLATE = (
    "{% if tools %}{{ tools | tojson }} <tool_call><function=NAME>{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n{% if think %}<think>\n{% endif %}"
)
HELLO = [{"role": "user", "content": "Hello"}]
CALL = "<function=get_weather>\n<parameter=city>\nPorto\n</parameter>\n</function>"
WRAPPED = f"<tool_call>\n{CALL}\n</tool_call>"
NAMED = {"type": "function", "function": {"name": "get_weather"}}


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp("model"), template=TEMPLATE)
    engine = Engine(folder, EngineOptions(dtype="float32", max_batch=4, step_tokens=64))
    service = Service(Worker(engine), PromptBuilder(engine.checkpoint), 0)
    yield service
    service.worker.stop()


@pytest.fixture(scope="module")
def url(service):
    app = create_app()
    app.state.service = service
    with serving(app) as url:
        yield url


@pytest.fixture
def client(url):
    return client_for(url)


@pytest.fixture
def script(service, monkeypatch):
    """Makes the model go on with a text, after whatever the server forces, and then stop."""
    build = service.prompts.build

    def say(text):
        def scripted(conversation):
            prompt = build(conversation)
            tokens = service.engine.tokenizer.encode(text + "<|im_end|>")
            return dataclasses.replace(prompt, forced_tokens=(*prompt.forced_tokens, *tokens))

        monkeypatch.setattr(service.prompts, "build", scripted)

    return say


@pytest.fixture(params=["whole", "streamed"])
def chat(request, client):
    """The first choice and the diagnostics' codes, by either way of asking."""

    def ask(think=False, **fields):
        fields = {"model": "any", "messages": HELLO, "tools": [WEATHER]} | fields
        fields["extra_body"] = {"chat_template_kwargs": {"think": think}}
        if request.param == "whole":
            reply = last = client.chat.completions.create(**fields)
        else:
            with client.chat.completions.stream(**fields) as stream:
                last = [event.chunk for event in stream if event.type == "chunk"][-1]
                reply = stream.current_completion_snapshot
        return reply.choices[0], [found["code"] for found in last.diagnostics]

    return ask


def calls_of(choice):
    calls = choice.message.tool_calls or []
    return [(call.function.name, json.loads(call.function.arguments)) for call in calls]


def test_reasoning_content_and_calls_are_told_apart(chat, script):
    script(f"Hm, 天気.\n</think>\n\nChecking.\n\n{WRAPPED}\n{WRAPPED}")
    choice, codes = chat(think=True)
    assert (choice.message.reasoning_content, choice.message.content) == ("Hm, 天気.", "Checking.")
    assert calls_of(choice) == [("get_weather", {"city": "Porto"})] * 2
    assert len({call.id for call in choice.message.tool_calls}) == 2
    assert (choice.finish_reason, codes) == ("tool_calls", [])


@pytest.mark.parametrize(
    ("text", "code"),
    [
        (WRAPPED.replace("<function=", "<="), "drifted_tag"),
        (CALL, "missing_wrapper"),
        (f"<think>\nI should look.\n{WRAPPED}", "call_in_reasoning"),
        (f"<tool_call>\n{CALL}", "missing_closer"),
    ],
)
def test_a_faulty_call_is_returned_reported_and_logged(chat, script, caplog, text, code):
    script(text)
    with caplog.at_level(logging.WARNING):
        choice, codes = chat()
    assert calls_of(choice) == [("get_weather", {"city": "Porto"})]
    assert (choice.finish_reason, codes) == ("tool_calls", [code])
    assert [m for m in caplog.messages if m.startswith("chatcmpl-") and code in m]


@pytest.mark.parametrize("think", [False, True])
@pytest.mark.parametrize("tool_choice", [NAMED, "required"])
def test_a_forced_choice_opens_the_call(chat, script, tool_choice, think):
    script(WRAPPED.partition("get_weather>\n")[2])
    choice, codes = chat(think, tool_choice=tool_choice)
    assert (calls_of(choice), codes) == ([("get_weather", {"city": "Porto"})], [])


@pytest.mark.parametrize(
    ("limit", "reason"), [({"max_tokens": 32}, "length"), ({"stop": "rto"}, "stop")]
)
def test_a_call_that_is_cut_off_is_reported_and_not_returned(chat, script, limit, reason):
    script(WRAPPED)
    choice, codes = chat(**limit)
    assert (calls_of(choice), choice.finish_reason, codes) == ([], reason, ["truncated_call"])


def test_a_stop_string_that_is_the_closer_keeps_the_call(chat, script):
    script(WRAPPED)
    assert calls_of(chat(stop="</tool_call>")[0]) == [("get_weather", {"city": "Porto"})]


def test_diagnostics_come_once_in_the_last_event_even_after_usage(client, script):
    script(CALL)
    fields = {"messages": HELLO, "tools": [WEATHER], "stream_options": {"include_usage": True}}
    *others, last = client.chat.completions.create(model="any", stream=True, **fields)
    assert (len(last.diagnostics), last.choices) == (1, [])
    assert not any(hasattr(chunk, "diagnostics") for chunk in others)


def test_choices_that_limit_calls(chat, script):
    script(f"{WRAPPED}\n{WRAPPED}")
    choice, codes = chat(parallel_tool_calls=False)
    assert (len(calls_of(choice)), codes) == (1, ["surplus_call"])
    assert calls_of(chat(tool_choice="none")[0]) == []


def test_a_tail_that_looked_like_a_marker_is_flushed(chat, script):
    script("a <tool_ca")
    assert chat()[0].message.content == "a <tool_ca"


def test_chat_choices_logprobs_and_usage(client):
    fields = {"model": "any", "messages": HELLO, "n": 2, "seed": 3, "max_completion_tokens": 6}
    fields |= {"logprobs": True, "top_logprobs": 2, "extra_body": {"ignore_eos": True}}
    whole = client.chat.completions.create(**fields)
    with client.chat.completions.stream(**fields, stream_options={"include_usage": True}) as stream:
        streamed = stream.until_done().current_completion_snapshot

    assert whole.usage.completion_tokens == streamed.usage.completion_tokens == 12
    assert whole.choices[0].message.content != whole.choices[1].message.content
    for one, other in zip(whole.choices, streamed.choices, strict=True):
        entries = one.logprobs.content
        text = bytes(byte for entry in entries for byte in entry.bytes).decode(errors="replace")
        assert one.message.content == other.message.content == text
        assert [e.token for e in entries] == [e.token for e in other.logprobs.content]
        assert {len(entry.top_logprobs) for entry in entries} == {2}


def test_echoed_logprobs_match_transformers(client, service):
    prompts = [random_tokens(150, 1), random_tokens(1, 2)]
    reply = client.completions.with_raw_response.create(
        model="any", prompt=prompts, echo=True, logprobs=2, max_tokens=0
    ).http_response.json()
    references = reference_logprobs(service.engine.checkpoint.folder, *prompts)
    for choice, prompt, reference in zip(reply["choices"], prompts, references, strict=True):
        logprobs, expected = choice["logprobs"], reference[range(len(prompt) - 1), prompt[1:]]
        assert logprobs["token_logprobs"][0] is logprobs["top_logprobs"][0] is None
        assert logprobs["token_logprobs"][1:] == pytest.approx(list(expected), abs=1e-3)
        assert all(len(top) in (2, 3) for top in logprobs["top_logprobs"][1:])
    assert reply["usage"]["total_tokens"] == 151


def test_a_streamed_completion_adds_up_to_the_whole(url):
    body = {"prompt": "The tide", "echo": True, "logprobs": 0, "seed": 1, "ignore_eos": True}
    (whole,) = httpx.post(f"{url}/v1/completions", json=body).json()["choices"]
    stream = httpx.post(f"{url}/v1/completions", json=body | {"stream": True}).text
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
def test_a_client_that_leaves_cancels_its_request(url, service, monkeypatch, stream):
    engine, step = service.engine, service.engine.step
    # An engine that never gets anywhere: only a cancellation can make it idle.
    monkeypatch.setattr(engine, "step", lambda: [] if engine.scheduler.running else step())
    body = json.dumps({"prompt": "a", "max_tokens": 100, "ignore_eos": True, "stream": stream})
    with socket.create_connection(("127.0.0.1", httpx.URL(url).port)) as connection:
        head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n"
        connection.sendall((head + body).encode())
        wait_until(lambda: engine.scheduler.running)
    wait_until(lambda: engine.scheduler.pool.free_count == engine.limits.page_count)
    assert engine.is_idle


@pytest.mark.parametrize(
    ("route", "body", "cause"),
    [
        ("completions", b"{", "not valid JSON"),
        ("completions", b"\xff", "not valid JSON"),
        ("completions", b'{"prompt": "a", "temperature": NaN}', "NaN"),
        ("completions", [], "JSON object"),
        ("completions", {}, "prompt"),
        ("completions", {"prompt": ""}, "prompt is empty"),
        ("completions", {"prompt": []}, "prompt is empty"),
        ("completions", {"prompt": [1, "a"]}, "prompt: must be text"),
        ("completions", {"prompt": [530], "echo": True}, "prompt has the token id 530"),
        ("completions", {"prompt": [-1], "echo": True}, "prompt has the token id -1"),
        ("completions", {"prompt": [5] * 3000, "stream": True}, "3000 tokens > 2047 maximum"),
        ("completions", {"prompt": "a", "top_p": 2}, "top_p"),
        ("completions", {"prompt": "a", "max_tokens": -1}, "max_tokens"),
        ("completions", {"prompt": "a", "logprobs": 21}, "logprobs"),
        ("completions", {"prompt": "a", "logit_bias": {"9999": 1}}, "logit_bias"),
        ("completions", {"prompt": "a", "logit_bias": {"x": 1}}, "logit_bias"),
        ("completions", {"prompt": "a", "suffix": "b"}, "suffix"),
        ("chat/completions", {"messages": []}, "messages"),
        ("chat/completions", {"messages": [{"role": "bard"}]}, "messages[0].role"),
        ("chat/completions", {"messages": [{"role": "user", "content": 1}]}, "messages[0].content"),
        (
            "chat/completions",
            {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]},
            "reads only text",
        ),
        ("chat/completions", {"messages": HELLO, "tools": [{"function": {}}]}, "tools[0].function"),
        ("chat/completions", {"messages": HELLO, "tools": [WEATHER] * 2}, "twice"),
        ("chat/completions", {"messages": HELLO, "tool_choice": NAMED}, "'get_weather'"),
        ("chat/completions", {"messages": HELLO, "tool_choice": "any"}, "tool_choice"),
        (
            "chat/completions",
            {"messages": HELLO, "response_format": {"type": "json_object"}},
            "json_object",
        ),
    ],
)
def test_a_bad_request_gets_a_400_that_names_the_cause(url, route, body, cause):
    content = body if isinstance(body, bytes) else json.dumps(body)
    response = httpx.post(f"{url}/v1/{route}", content=content)
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]


def test_ordinary_variations_are_accepted(url):
    body = {"messages": [{"role": "user", "content": "\ud83d", "name": None}], "max_tokens": 2.0}
    body |= {"tools": None, "stop": None, "seed": -(2**70), "top_k": 10**12, "novel": 1}
    response = httpx.post(
        f"{url}/v1/chat/completions", content=json.dumps(body).encode("utf-8-sig")
    )
    assert response.status_code == 200


def test_models_props_and_unknown_routes(url, client, service):
    assert [model.id for model in client.models.list()] == [service.model_name]
    props = httpx.get(f"{url}/props").json()
    assert props["kernels"].keys() == {"grouped_matmul", "paged_attention"}
    assert props["kernels"]["paged_attention"]["implementation"] == "xla"
    assert props["tool_format"] == "qwen_xml"
    assert httpx.get(f"{url}/nothing").json()["error"]["message"] == "Not Found"


def test_health_is_red_before_warm_up_and_after_the_engine_fails(service, monkeypatch):
    app = create_app()
    with serving(app) as url:
        assert httpx.get(f"{url}/health").status_code == 503
        worker = Worker(service.engine)
        app.state.service = dataclasses.replace(service, worker=worker)
        assert httpx.get(f"{url}/health").status_code == 200

        monkeypatch.setattr(service.engine, "step", lambda: 1 / 0)
        response = httpx.post(f"{url}/v1/completions", json={"prompt": "a"})
        assert response.status_code == 500
        assert "division by zero" in response.json()["error"]["message"]
        assert httpx.get(f"{url}/health").status_code == 503
    worker.stop()
