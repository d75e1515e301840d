"""The same situations over Chat Completions, Responses and Messages, streaming and not."""

import json
import threading

import anthropic
import openai
import pytest

from callwright.serve.api.app import create_app
from callwright.serve.api.service import Service
from callwright.serve.options import ServerOptions
from callwright.serve.prompts import PromptBuilder
from callwright.toolcalls import Call
from callwright.toolcalls.dialects import HERMES_JSON, QWEN_XML
from tests.serve.api.protocols import Chat, Messages, Responses
from tests.serve.constraints.rig import required
from tests.servers import HTTP, WEATHER, serving

TEXT = {"type": "string"}
TOOLS = [WEATHER["function"], {"name": "exec", "parameters": required(cmd=TEXT)}]
PORTO, LS = ("get_weather", {"city": "Porto"}), ("exec", {"cmd": "ls"})
CALL, EXEC = QWEN_XML.write([Call(*PORTO)]), QWEN_XML.write([Call(*LS)])
BARE = CALL.removeprefix("<tool_call>\n").removesuffix("\n</tool_call>")
DRIFTED = EXEC.replace("<function=exec>", "<=functions.exec>")
OFF = {"extra": {"auto_constraint": False}}
THOUGHT = "Hm, 天気.\n</think>\n\n"
UNKNOWN = CALL.replace("get_weather", "launch")
REFUSED = (openai.BadRequestError, anthropic.BadRequestError)

# What the model wants to write, the request, and the reasoning, text, calls, finish and codes.
SITUATIONS = {
    "text": ("Hi there.", {}, ("", "Hi there.", [], "stop", [])),
    "nothing": ("", {}, ("", "", [], "stop", [])),
    "everything": (
        f"{THOUGHT}Checking.\n\n{CALL}\n{EXEC}",
        {"think": True},
        ("Hm, 天気.", "Checking.", [PORTO, LS], "calls", []),
    ),
    "drift, constrained": (DRIFTED, {}, ("", "", [LS], "calls", ["prefixed_name"])),
    "drift": (DRIFTED, OFF, ("", "", [LS], "calls", ["drifted_tag", "prefixed_name"])),
    "bare, constrained": (BARE, {}, ("", "", [PORTO], "calls", ["missing_wrapper"])),
    "bare": (BARE, OFF, ("", "", [PORTO], "calls", ["missing_wrapper"])),
    "call in reasoning": (
        CALL,
        {"think": True},
        (CALL, "", [PORTO], "calls", ["call_in_reasoning"]),
    ),
    "unknown tool": (UNKNOWN, {}, ("", "", [("launch", PORTO[1])], "calls", ["unknown_tool"])),
    "cut off": (CALL, {"limit": 32}, ("", "", [], "length", ["truncated_call"])),
    "named": (
        THOUGHT + CALL,
        {"think": True, "choice": "get_weather"},
        ("Hm, 天気.", "", [PORTO], "calls", []),
    ),
    "required": (f"No.{EXEC}", {"choice": "required"}, ("", "", [LS], "calls", [])),
    "none": ("<tool_call>Fine.", {"choice": "none"}, ("", "Fine.", [], "stop", [])),
    "one call": (f"{CALL}\n{EXEC}", {"parallel": False}, ("", "", [PORTO], "calls", [])),
    "format": (
        'Sure: {"a": 1}',
        {"schema": required(a={"type": "integer"})},
        ("", '{"a": 1}', [], "stop", []),
    ),
    "hosted tool": (CALL, {"hosted": True}, ("", "", [PORTO], "calls", ["tool_left_out"])),
    "limit beyond the context": ("Hi.", {"limit": 10**7}, ("", "Hi.", [], "stop", [])),
}


@pytest.fixture(params=[Chat, Responses, Messages])
def protocol(request, monkeypatch):
    # Anthropic's client refuses to wait for a reply that it expects to be long.
    monkeypatch.setattr(anthropic.Anthropic, "_calculate_nonstreaming_timeout", lambda *_: 600)
    return request.param


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def is_streamed(request):
    return request.param


@pytest.fixture
def dialogue(protocol, url, is_streamed):
    return protocol(url, is_streamed)


@pytest.mark.parametrize("name", SITUATIONS)
def test_a_situation(dialogue, script, name):
    text, options, expected = SITUATIONS[name]
    script(text)
    answer = dialogue.ask(tools=TOOLS, **options)
    assert answer[:5] == expected
    assert len(set(answer.ids)) == len(answer.calls)


def test_a_flag_returns_a_call_of_an_unknown_tool_as_text(protocol, serve, script):
    script(UNKNOWN)
    answer = protocol(serve(unknown_tools_as_text=True), False).ask(tools=TOOLS)
    assert answer[:5] == ("", UNKNOWN, [], "stop", ["unknown_tool"])


@pytest.mark.parametrize(
    ("template", "opener", "calls"),
    [
        ("Qwen3.6", "", f"\n\n{CALL}\n{EXEC}"),
        ("Qwen3", "<think>\n", "\n" + HERMES_JSON.write([Call(*PORTO), Call(*LS)])),
    ],
    ids=["qwen_xml", "hermes_json"],
)
def test_a_round_trip_keeps_the_reasoning_the_order_and_the_cache(
    protocol, is_streamed, serve, templates, script, engine, monkeypatch, template, opener, calls
):
    dialogue, prompts = protocol(serve(chat_template=templates(template)), is_streamed), []
    submit = engine.submit
    monkeypatch.setattr(
        engine, "submit", lambda one, **how: prompts.append(one.prompt) or submit(one, **how)
    )
    written = f"{opener}{THOUGHT}Checking.{calls}"
    script(written)
    first = dialogue.ask(tools=TOOLS)
    dialogue.give([(first.ids[1], "a.txt"), (first.ids[0], "Fog.")])
    script(f"{opener}So.\n</think>\n\nIt is foggy.")
    second = dialogue.ask("", tools=TOOLS)

    assert first[:5] == ("Hm, 天気.", "Checking.", [PORTO, LS], "calls", [])
    assert second[:5] == ("So.", "It is foggy.", [], "stop", [])
    before, after = map(engine.tokenizer.decode, prompts)
    results = "<tool_response>\nFog.\n</tool_response>\n<tool_response>\na.txt\n</tool_response>"
    assert after.startswith(f"{before}{written}<|im_end|>\n<|im_start|>user\n{results}")
    assert (first.prompt_tokens, second.prompt_tokens) == tuple(map(len, prompts))
    assert second.cached_tokens > first.prompt_tokens


def test_a_prompt_that_is_too_long_gets_the_error_that_makes_clients_compact(dialogue):
    with pytest.raises(REFUSED, match=r"prompt is too long: \d+ tokens > 49151 maximum") as raised:
        dialogue.ask("~" * 50000)
    body = raised.value.response.json()
    assert body["error"]["code"] == "context_length_exceeded"
    assert body["error"]["type"] == "invalid_request_error"
    assert body.get("type") == ("error" if isinstance(dialogue, Messages) else None)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"choice": "absent", "tools": TOOLS}, "'absent'"),
        ({"choice": "required", "hosted": True}, "a hosted tool"),
        ({"tools": [TOOLS[1]] * 2}, "twice"),
        ({"tools": [{"name": "a<b"}]}, "a<b"),
        ({"tools": [{"name": "f", "strict": True, "parameters": {"not": {}}}]}, "not"),
    ],
)
def test_a_refusal_names_its_cause(protocol, url, options, cause):
    with pytest.raises(REFUSED, match=cause):
        protocol(url, True).ask(**options)


@pytest.mark.parametrize("dialect", [QWEN_XML, HERMES_JSON], ids=lambda dialect: dialect.name)
def test_arguments_stream_only_when_asked_to(protocol, serve, templates, script, dialect):
    url = serve(
        chat_template=templates("Qwen3-Coder" if dialect is QWEN_XML else "Qwen3-Instruct-2507")
    )
    tool = {"name": "save", "parameters": required(n={"type": "integer"}, body=TEXT, tail=TEXT)}
    call = Call("save", {"n": 3, "body": 'one "}\\\n<two>\n\nthree\n', "tail": ""})
    script(dialect.write([call, call]))
    for is_asked in (False, True):
        dialogue = protocol(url, True)
        answer = dialogue.ask(tools=[tool], extra={"stream_arguments": is_asked})
        assert (answer.calls, answer.codes) == ([("save", call.arguments)] * 2, [])
        pieces = dialogue.argument_pieces()
        assert "".join(pieces) == json.dumps(call.arguments) * 2
        assert len(pieces) > 8 if is_asked else len(pieces) == 2


def test_a_server_may_stream_arguments_unless_a_request_declines(protocol, async_engine, script):
    app, prompts = create_app(), PromptBuilder(async_engine.engine.checkpoint)
    options = ServerOptions(stream_arguments=True)
    app.state.service = Service(async_engine, prompts, 0, options=options)
    script(QWEN_XML.write([Call("save", {"body": "one\ntwo\nthree"})]))
    with serving(app) as url:
        for extra in {}, {"stream_arguments": False}:
            dialogue = protocol(url, True)
            dialogue.ask(tools=[{"name": "save", "parameters": required(body=TEXT)}], extra=extra)
            assert (len(dialogue.argument_pieces()) == 1) == bool(extra)


@pytest.mark.parametrize(
    ("route", "body", "is_sign_of_life"),
    [
        (
            "chat/completions",
            {"messages": [{"role": "user"}]},
            lambda e: e["choices"][0]["delta"] == {},
        ),
        ("responses", {"input": "Hi"}, lambda e: e["type"] == "response.in_progress"),
        (
            "messages",
            {"messages": [{"role": "user", "content": "Hi"}]},
            lambda e: e["type"] == "ping",
        ),
    ],
)
def test_real_events_flow_while_a_request_waits_and_a_failure_ends_them(
    async_engine, engine, monkeypatch, route, body, is_sign_of_life
):
    released, step = threading.Event(), engine.step

    def stall_then_fail():
        assert released.wait(60)
        for seq in engine._loop.sequences.values():
            seq.error = RuntimeError("it broke")
        return step()

    monkeypatch.setattr(engine, "step", stall_then_fail)
    app = create_app()
    app.state.service = Service(
        async_engine, PromptBuilder(engine.checkpoint), 0, keep_alive_seconds=0.01
    )
    with (
        serving(app) as url,
        HTTP.stream("POST", f"{url}/v1/{route}", json=body | {"stream": True}) as stream,
    ):
        events = (
            json.loads(line[6:]) for line in stream.iter_lines() if line.startswith("data: {")
        )
        assert [is_sign_of_life(next(events)) for _ in range(5)][1:] == [True] * 4
        released.set()
        *_, last = events
    assert last.get("response", last)["error"]["message"] == "it broke"


@pytest.mark.parametrize("lost", ["\n</parameter>", "\n"])
def test_a_streamed_call_that_needs_repair_is_still_one_call(protocol, url, script, lost):
    script(CALL.replace("Porto", "Porto\nNorth").replace(f"North{lost}", "North"))
    answer = protocol(url, True).ask(tools=TOOLS, extra={"stream_arguments": True})
    assert answer.calls == [("get_weather", {"city": "Porto\nNorth"})]
