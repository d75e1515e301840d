"""The same over HTTP."""

import functools
import json
import re
import threading

import pytest

from callwright.serve.api.app import create_app
from callwright.serve.api.service import Service
from callwright.serve.engine import AsyncEngine, StartupError
from callwright.serve.options import ServerOptions
from callwright.toolcalls import Call
from callwright.toolcalls.dialects import QWEN_XML
from tests.scripted import wanting
from tests.serve.research.adapters import write_adapter
from tests.servers import HTTP, WEATHER, serving, wait_until

HI = [{"role": "user", "content": "Hi"}]
BODIES = {
    "/v1/chat/completions": {"messages": HI},
    "/v1/completions": {"prompt": "Hi"},
    "/v1/messages": {"messages": HI},
    "/v1/responses": {"input": HI},
}
CHAT = "/v1/chat/completions"


@pytest.fixture
def send(engine, prompts):
    app, running = create_app(ServerOptions(api_key="key", allow_updates=True)), AsyncEngine(engine)
    app.state.service = Service(running, prompts, 0)
    with serving(app) as url:

        def send(path, method="POST", key="key", **body):
            return HTTP.request(method, url + path, json=body or None, headers={"x-api-key": key})

        yield send
    running.stop()


def gathered(value, name):
    """The lists under this key, anywhere in a reply or its events, end to end."""
    if isinstance(value, dict) and name in value:
        return value[name]
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list) else []
    return [item for part in parts for item in gathered(part, name)]


@pytest.mark.parametrize("path", BODIES)
def test_a_rollout_whole_and_streamed(send, engine, path):
    wanted = {
        "return_token_ids": True,
        "return_routed_experts": True,
        "processors": {"probe": {"at": 2}},
    }
    fields = BODIES[path] | wanted | {"max_tokens": 7, "seed": 0, "temperature": 0.5}
    whole = send(path, **fields).raise_for_status().json()
    lines = send(path, **fields, stream=True).text.splitlines()
    events = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
    own = functools.partial(gathered, whole)
    for name in (
        "prompt_token_ids",
        "token_ids",
        "forced_tokens",
        "routed_experts",
        "token_versions",
    ):
        assert gathered(events, name) == own(name) != []
    assert "Hi" in engine.tokenizer.decode(own("prompt_token_ids"))
    assert own("token_ids")[2:5] == [7, 8, 9]
    assert own("forced_tokens") == [one == 0 for one in own("sampled_logprobs")]
    assert max(own("token_logprobs")) < 0
    assert own("token_values")[1]["probe.last"] == own("token_ids")[0]
    assert len(own("routed_experts")) == len(own("prompt_token_ids")) + 6
    assert not [one for one in own("entries") or own("diagnostics") if "ignored" in str(one)]


@pytest.mark.parametrize("ending", ["<|im_end|>", ""])
def test_a_tool_rollout_goes_on_from_its_own_ids(send, engine, ending):
    """The reply is spelled a letter at a time, so encoding its text would give other ids."""
    encode, decode = engine.tokenizer.encode, engine.tokenizer.decode
    fields = {"tools": [WEATHER], "return_token_ids": True, "max_tokens": 1}
    past = send(CHAT, messages=HI, **fields).json()["prompt_token_ids"]
    past += [token for letter in "the weather in there" for token in encode(letter)] + encode(
        ending
    )
    call = {"id": "a", "function": {"name": "get_weather", "arguments": '{"city": "<|im_end|>"}'}}
    more = [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": "Fog"},
    ]
    rendered, continued = (
        send(CHAT, messages=HI + more, **fields, past_token_ids=ids).json()["prompt_token_ids"]
        for ids in (None, past)
    )
    assert continued[: len(past)] == past
    new_text = decode(continued).partition("in there")[2]
    assert new_text == decode(rendered).rpartition("</tool_call>")[2]
    assert "Fog" in new_text


@pytest.mark.parametrize("cut", ["Hm", "</think>", "<parameter=city>\n"])
def test_a_reply_that_was_cut_off_goes_on_from_its_own_ids(send, engine, cut):
    whole = f"Hm.\n</think>\n\n{QWEN_XML.write([Call('get_weather', {'city': 'Oslo'})])}"
    first, rest = whole[: (end := whole.index(cut) + len(cut))], whole[end:]
    messages = [*HI, {"role": "assistant", "content": "Yes"}, *HI]
    fields = {"return_token_ids": True, "tools": [WEATHER]}
    past = send(CHAT, messages=messages, **fields, max_tokens=1).json()["prompt_token_ids"]
    past += engine.tokenizer.encode(first)
    messages.append({"role": "assistant", "content": "", "reasoning_content": "Hm"})
    fields |= {"processors": wanting(engine.tokenizer, rest), "max_tokens": 99}
    reply = send(CHAT, messages=messages, **fields, past_token_ids=past).json()
    assert reply["prompt_token_ids"] == past
    (call,) = reply["choices"][0]["message"]["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == {"city": "Oslo"}


def test_a_response_with_no_output_still_ends_the_past(send, engine):
    fields = {"return_token_ids": True, "processors": wanting(engine.tokenizer, "</think>")}
    empty = send("/v1/responses", input="First", **fields).json()
    assert empty["output"] == []
    past = empty["prompt_token_ids"] + empty["token_ids"]
    fields |= {"previous_response_id": empty["id"], "past_token_ids": past}
    tokens = send("/v1/responses", input="More", **fields).json()["prompt_token_ids"]
    assert tokens[: len(past)] == past
    assert re.findall("First|More", engine.tokenizer.decode(tokens)) == ["First", "More"]


def test_steering_and_coupled_prompts(send):
    def text(**fields):
        reply = send("/v1/completions", prompt="Hi", temperature=0, **fields).raise_for_status()
        return reply.json()["choices"][0]["text"]

    guided = text(processors={"guidance": {"scale": 9}}, coupled_prompts=["No"])
    assert len({text(), guided, text(steering={"layer": 0, "vector": [5] * 72})}) == 3


def test_adapters_come_and_go(send, engine, tmp_path):
    write_adapter(engine.checkpoint.folder, tmp_path, target_modules=["q_proj", "in_proj_qkv"])
    ask = functools.partial(send, "/v1/completions", prompt="Hi", temperature=0, logprobs=0)
    adapter = {"lora_name": "tuned", "lora_path": str(tmp_path)}
    assert send("/v1/load_lora_adapter", key="wrong", **adapter).status_code == 401
    assert send("/v1/load_lora_adapter", **adapter).json()["adapters"] == ["tuned"]
    assert "not in use" in send("/v1/load_lora_adapter", **adapter).json()["error"]["message"]
    assert send("/v1/models", "GET").json()["data"][1]["id"] == "tuned"
    tuned, plain = ask(model="tuned").json(), ask(model="gpt-4").json()
    assert (tuned["model"], plain["model"]) == ("tuned", engine.checkpoint.name)
    assert tuned["choices"] != plain["choices"]
    assert send("/v1/unload_lora_adapter", lora_name="tuned").json()["adapters"] == []
    assert ask(model="tuned").json()["error"]["code"] == "model_not_found"


def test_a_request_waits_through_a_release_and_an_update_waits_for_a_request(send, engine):
    replies, script = [], wanting(engine.tokenizer, "x y " * 60)
    fields = {"prompt": "Hi", "processors": script, "max_tokens": 120, "return_token_ids": True}
    client = threading.Thread(
        target=lambda: replies.append(send("/v1/completions", **fields).json())
    )
    old = send("/release_cache").json()["weights_version"]
    client.start()
    wait_until(lambda: engine.scheduler.waiting)
    assert 'max_lora="2",running_lora_adapters=""' in send("/metrics", "GET").text
    send("/restore_cache").raise_for_status()
    wait_until(lambda: engine.scheduler.running or replies)
    updated = send("/update_weights", model=str(engine.checkpoint.folder), version="b").json()
    client.join()
    assert set(replies[0]["choices"][0]["token_versions"]) == {old}
    assert (
        updated["weights_version"]
        == send(CHAT, messages=HI, max_tokens=1).json()["choices"][0]["weights_version"]
        == "b"
    )
    assert (
        send("/update_weights", model=str(engine.checkpoint.folder / "absent")).status_code == 400
    )
    assert send(CHAT, messages=HI, max_tokens=1).is_success


def test_the_routes_exist_only_behind_the_flag_and_a_key():
    assert "/update_weights" not in [route.path for route in create_app().routes]
    with pytest.raises(StartupError, match="needs --api-key"):
        ServerOptions(allow_updates=True)
