"""Chat Completions, through the official client, on a tiny model and a real socket."""

import json
import re
import subprocess
import sys

import openai
import pytest

from callwright.toolcalls import Call
from callwright.toolcalls.dialects import HERMES_JSON, QWEN_XML
from tests.scripted import wanting
from tests.serve.api.replies import whole_reply
from tests.serve.constraints.rig import function, required
from tests.servers import HTTP, WEATHER, client_for, wait_until

HELLO = [{"role": "user", "content": "Hello"}]
CALL = "<function=get_weather>\n<parameter=city>\nPorto\n</parameter>\n</function>"
WRAPPED = f"<tool_call>\n{CALL}\n</tool_call>"
NAMED = {"type": "function", "function": {"name": "get_weather"}}


@pytest.fixture(params=["whole", "streamed"])
def chat(request, client):
    """The first choice and the diagnostics' codes, by either way of asking."""

    def ask(think=False, constrained=None, **fields):
        fields = {"model": "any", "messages": HELLO, "tools": [WEATHER], "max_tokens": 400} | fields
        extra = {"chat_template_kwargs": {"think": think}, "auto_constraint": constrained}
        fields["extra_body"] = fields.get("extra_body", {}) | extra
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


@pytest.mark.parametrize("constrained", [True, False])
@pytest.mark.parametrize(
    ("text", "code", "is_prevented"),
    [
        (WRAPPED.replace("<function=", "<="), "drifted_tag", True),
        (CALL, "missing_wrapper", False),
        (f"<think>\nI should look.\n{WRAPPED}", "call_in_reasoning", False),
        (f"<tool_call>\n{CALL}", "missing_closer", True),
    ],
)
def test_a_faulty_call_is_prevented_or_else_reported_and_logged(
    chat, script, caplog, text, code, is_prevented, constrained
):
    script(text)
    choice, codes = chat(constrained=constrained)
    assert calls_of(choice) == [("get_weather", {"city": "Porto"})]
    assert (choice.finish_reason, choice.message.content or "") == ("tool_calls", "")
    assert codes == ([] if constrained and is_prevented else [code])
    wait_until(lambda: caplog.text.count(f"diagnostics={code}:1") == len(codes))


@pytest.mark.parametrize("dialect", [QWEN_XML, HERMES_JSON], ids=lambda dialect: dialect.name)
def test_required_arguments_are_supplied_or_else_reported(serve, engine, tmp_path, dialect):
    (template := tmp_path / "plain.jinja").write_text("{{ messages[-1].content }}")
    unit = required(unit={"enum": ["celsius", "kelvin"]})
    processors = wanting(engine.tokenizer, dialect.write([Call("get_heat", {})]))

    def ask(server_constrains, **extra):
        url = serve(chat_template=template, tool_format=dialect, auto_constraint=server_constrains)
        reply = client_for(url).chat.completions.create(
            model="any",
            messages=HELLO,
            tools=[function("get_heat", unit)],
            extra_body={"processors": processors, **extra},
        )
        ((_, arguments),) = calls_of(reply.choices[0])
        return list(arguments), [found["code"] for found in reply.diagnostics]

    assert ask(True) == ask(False, auto_constraint=True) == (["unit"], [])
    assert ask(False) == ask(True, auto_constraint=False) == ([], ["schema_breach"])


@pytest.mark.parametrize("think", [False, True])
@pytest.mark.parametrize("tool_choice", [NAMED, "required"])
def test_a_forced_call_is_made_whatever_the_stop_strings(chat, script, tool_choice, think):
    script(WRAPPED)
    choice, codes = chat(think, tool_choice=tool_choice, stop=["\n"])
    assert (calls_of(choice), codes) == ([("get_weather", {"city": "Porto"})], [])


@pytest.mark.parametrize("prompts", [3, pytest.param(16, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", ["Qwen3.6", "Qwen3"])
def test_every_forced_call_of_the_shared_check_is_valid(shared, serve, templates, name, prompts):
    check = [sys.executable, shared / "checks" / "forced_calls.py", "--temperature=1"]
    url = serve(chat_template=templates(name))
    result = subprocess.run(
        [*check, f"--prompts={prompts}", f"{url}/v1"], capture_output=True, text=True
    )
    assert (
        result.stdout.strip() == f"named {3 * prompts}/{3 * prompts}, required {prompts}/{prompts}"
    )


def test_a_thinking_budget_is_counted_and_its_span_is_marked(client, script):
    script("a b " * 50 + "\n</think>\n\nDone.")
    extra = {"chat_template_kwargs": {"think": True}, "thinking_budget": 9}
    reply = client.chat.completions.create(
        model="any", messages=HELLO, logprobs=True, max_tokens=20, extra_body=extra
    )
    entries = reply.choices[0].logprobs.content
    assert "".join(entry.token for entry in entries if entry.forced) == "\n</think>\n\n"
    assert [entry.forced for entry in entries].index(True) == 9
    assert all(-100 < entry.logprob < 0 for entry in entries)
    usage = reply.usage
    assert (usage.completion_tokens, usage.completion_tokens_details.reasoning_tokens) == (20, 9)


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"grammar": 'root ::= "x" [0-9]{3}'}, r"x\d{3}"),
        ({"grammar": 'start: "x" /[0-9]{3}/'}, r"x\d{3}"),
        ({"grammar": {"syntax": "regex", "definition": "x[0-9]{3}"}}, r"x\d{3}"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"enum": [7]}}}},
            "7",
        ),
    ],
)
def test_a_form_governs_both_routes(client, chat, fields, pattern):
    reply = client.completions.create(model="any", prompt="a", extra_body=fields)
    assert re.fullmatch(pattern, reply.choices[0].text)
    choice, _ = chat(think=True, tools=[], max_tokens=40, extra_body=fields)
    assert re.fullmatch(pattern, choice.message.content)
    assert choice.finish_reason == reply.choices[0].finish_reason == "stop"


def test_a_call_that_is_cut_off_is_reported_and_not_returned(chat, script):
    script(WRAPPED)
    choice, codes = chat(max_tokens=32)
    assert (calls_of(choice), choice.finish_reason, codes) == ([], "length", ["truncated_call"])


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
    for constrained, expected in ((True, []), (False, ["surplus_call"])):
        choice, codes = chat(constrained=constrained, parallel_tool_calls=False)
        assert (len(calls_of(choice)), choice.message.content or "", codes) == (1, "", expected)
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


@pytest.mark.parametrize(
    ("route", "body", "cause"),
    [
        ("completions", {}, "prompt"),
        ("completions", {"prompt": ""}, "prompt is empty"),
        ("completions", {"prompt": []}, "prompt is empty"),
        ("completions", {"prompt": [1, "a"]}, "prompt: must be text"),
        ("completions", {"prompt": [530], "echo": True}, "prompt has the token id 530"),
        ("completions", {"prompt": [-1], "echo": True}, "prompt has the token id -1"),
        ("completions", {"prompt": [5] * 50000, "stream": True}, "50000 tokens > 49151 maximum"),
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
            {
                "messages": [
                    {"role": "user", "content": [{"type": "image_url", "image_url": "data:,"}]}
                ]
            },
            "reads only text",
        ),
        ("chat/completions", {"messages": HELLO, "tools": [{"function": {}}]}, "tools[0].function"),
        ("chat/completions", {"messages": HELLO, "tools": [WEATHER] * 2}, "twice"),
        ("chat/completions", {"messages": HELLO, "tool_choice": NAMED}, "'get_weather'"),
        ("chat/completions", {"messages": HELLO, "tool_choice": "any"}, "tool_choice"),
        ("completions", {"prompt": "a", "processors": {"absent": {}}}, "absent"),
        (
            "completions",
            {"prompt": "a", "processors": {"script": {"tokens": "a"}}},
            "script.tokens",
        ),
        ("completions", {"prompt": "a", "grammar": "start: missing"}, "missing"),
        ("completions", {"prompt": "a", "grammar": "root ::= ("}, "grammar cannot be compiled"),
        (
            "completions",
            {"prompt": "a", "response_format": {"type": "json_schema"}},
            "needs a schema",
        ),
        (
            "completions",
            {"prompt": "a", "grammar": 'start: "a"', "response_format": {"type": "json_object"}},
            "cannot both",
        ),
        ("chat/completions", {"messages": HELLO, "thinking_budget": -1}, "thinking_budget"),
        ("chat/completions", {"messages": HELLO, "reasoning_effort": "vast"}, "reasoning_effort"),
    ],
)
def test_a_bad_request_gets_a_400_that_names_the_cause(url, route, body, cause):
    response = HTTP.post(f"{url}/v1/{route}", json=body)
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]


def test_models_props_and_unknown_routes(url, client, engine):
    assert [model.id for model in client.models.list()] == [engine.checkpoint.name]
    props = HTTP.get(f"{url}/props").json()
    assert props["kernels"].keys() == {"grouped_matmul", "paged_attention"}
    assert props["kernels"]["paged_attention"]["implementation"] == "xla"
    assert props["tool_format"] == "qwen_xml"
    assert HTTP.get(f"{url}/nothing").json()["error"]["message"] == "Not Found"


@pytest.mark.parametrize("stream", [False, True])
def test_allowed_and_custom_tools(url, script, stream):
    # Not strict: the SDK's type for a chunk has no custom calls, though its helpers expect them.
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="none")
    grammar = {"type": "grammar", "grammar": {"syntax": "regex", "definition": "l[a-z]"}}
    custom = {"type": "custom", "custom": {"name": "run", "format": grammar}}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [custom]}}
    script("ls")
    for choice in (custom, allowed):
        reply = client.chat.completions.create(
            model="any",
            messages=HELLO,
            tools=[WEATHER, custom],
            tool_choice=choice,
            stream=stream,
            parallel_tool_calls=False,
        )
        parts = (
            [chunk.choices[0].delta for chunk in reply] if stream else [reply.choices[0].message]
        )
        (call,) = [call.to_dict() for part in parts for call in part.tool_calls or []]
        assert (call["type"], call["custom"]) == ("custom", {"name": "run", "input": "ls"})


@pytest.mark.parametrize("stream", [False, True])
def test_legacy_functions_get_one_legacy_call(serve, templates, script, stream):
    url, route = serve(chat_template=templates("Qwen3.6")), "/v1/chat/completions"
    call = {"name": "get_weather", "arguments": '{"city": "Porto"}'}
    script(QWEN_XML.write([Call("get_weather", {"city": "Porto"})] * 2))
    common = {"enable_thinking": False, "max_tokens": 99, "stream": stream}
    legacy = common | {"messages": HELLO, "functions": [WEATHER["function"]]}
    for choice in (None, "auto", {"name": "get_weather"}):
        response = HTTP.post(url + route, json=legacy | {"function_call": choice})
        (reply,) = whole_reply(route, response)["choices"]
        message = reply["message"]
        assert (reply["finish_reason"], message["function_call"]) == ("function_call", call)
        assert not message.get("tool_calls")

    def prompt(fields, *later):
        body = fields | {"messages": [*HELLO, *later]}
        return HTTP.post(f"{url}/apply-template", json=body).json()["prompt"]

    assert prompt(
        legacy,
        {"role": "assistant", "function_call": call},
        {"role": "function", "name": "get_weather", "content": "Rain"},
    ) == prompt(
        common | {"tools": [WEATHER]},
        {"role": "assistant", "tool_calls": [{"id": "c", "function": call}]},
        {"role": "tool", "tool_call_id": "c", "content": "Rain"},
    )
