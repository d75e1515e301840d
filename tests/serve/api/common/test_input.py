"""Limits, bad input and ordinary variations, on every route that takes a body."""

import dataclasses
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import pytest

from callwright.serve import limits, tokenizer
from callwright.serve.api.chat.request import ChatBody
from callwright.serve.api.completions.request import CompletionBody
from callwright.serve.api.messages.request import MessagesBody
from callwright.serve.api.responses.request import ResponsesBody
from callwright.serve.limits import LIMITS
from callwright.serve.prompts import PromptBuilder
from callwright.toolcalls import Call
from callwright.toolcalls.dialects import QWEN_XML
from tests.serve.api.bodies import (
    CHAT,
    COMPLETIONS,
    GENERATING,
    MESSAGES,
    PROTOCOLS,
    RESPONSES,
    ROUTES,
    body_for,
    choice_for,
    format_for,
    limit_field,
    round_trip,
    text_field,
    tool_for,
)
from tests.serve.constraints.rig import required
from tests.servers import HTTP

every_route = pytest.mark.parametrize("route", ROUTES)
every_generating_route = pytest.mark.parametrize("route", GENERATING)
every_protocol = pytest.mark.parametrize("route", PROTOCOLS)
DANGLING = required(x={"$ref": "#/$defs/absent"})
IMPOSSIBLE = required(x={"type": "integer", "minimum": 2, "maximum": 1})


@pytest.fixture
def post(http):
    def send(route, body, **options):
        content = json.dumps(body) if isinstance(body, dict) else body
        return http.post(route, content=content, **options)

    return send


@pytest.fixture
def accept(post):
    def send(*arguments, **options):
        response = post(*arguments, **options)
        assert response.status_code == 200, response.text
        return response.json()

    return send


@pytest.fixture
def refuse(post):
    """Checks the error's status, shape, field and words."""

    def send(route, body, param, words, status=400, **options):
        response = post(route, body, **options)
        assert response.status_code == status, response.text[:500]
        reply = response.json()
        assert reply.get("type") == ("error" if route.startswith(MESSAGES) else None)
        assert (reply["error"]["param"], words in reply["error"]["message"]) == (param, True), reply
        return reply["error"]

    return send


@pytest.fixture
def lower():
    """Lowers a limit that would be slow to reach."""
    yield lambda **values: vars(LIMITS).update(values)
    vars(LIMITS).update(dataclasses.asdict(limits.RequestLimits()))


@pytest.fixture
def submitted(engine, monkeypatch):
    requests, submit = [], engine.submit
    monkeypatch.setattr(
        engine, "submit", lambda one, **how: requests.append(one) or submit(one, **how)
    )
    return requests


@every_route
def test_a_body_that_is_no_json_object_is_refused(refuse, route):
    refuse(route, b"", None, "not valid JSON")
    refuse(route, b'{"a": ', None, "not valid JSON")
    refuse(route, b"[]", None, "JSON object")
    refuse(route, b"\xff", None, "not valid UTF-8")
    refuse(route, b'{"a": [{"b": "caf\xe9"}]}', "a[0].b", "not valid UTF-8")
    for number in ("NaN", "-Infinity", "1e999", "9" * 5000):
        refuse(route, f'{{"top_p": {number}}}', "top_p", "not a finite number")
    refuse(route, b"", None, "uncompressed", 415, headers={"content-encoding": "gzip"})


@every_route
def test_a_body_is_held_to_its_limits(accept, refuse, lower, route):
    def nested(depth):
        return json.dumps(body_for(route))[:-1] + f', "a": {"[" * depth}{"]" * depth}}}'

    accept(route, nested(LIMITS.json_depth - 1))
    refuse(route, nested(LIMITS.json_depth), "a", "json_depth")
    refuse(route, nested(10**6), None, "json_depth")
    refuse(route, body_for(route, a=[0] * LIMITS.json_values), None, "json_values")

    body = json.dumps(body_for(route)).encode()
    lower(body_bytes=len(body))
    accept(route, iter([body[:9], body[9:]]))
    for content in (body + b" ", iter([body, b" "])):  # the second is chunked, with no length
        error = refuse(route, content, None, "body_bytes", 413)
        kind = "request_too_large" if route.startswith(MESSAGES) else "invalid_request_error"
        assert (error["type"], error["code"]) == (kind, "limit_exceeded")


@pytest.mark.parametrize(("length", "status"), [(LIMITS.body_bytes + 1, b"413"), (10, b"408")])
def test_a_body_that_never_comes_is_not_waited_for(url, lower, length, status):
    lower(body_pause_seconds=0.1)
    with socket.create_connection(("127.0.0.1", httpx.URL(url).port), timeout=60) as connection:
        head = f"POST {CHAT} HTTP/1.1\r\nHost: x\r\nContent-Length: {length}\r\n\r\n"
        connection.sendall(head.encode())
        assert connection.recv(1000).split()[1] == status


@pytest.mark.parametrize("route", ROUTES[:-1])
def test_a_vast_prompt_is_refused_untokenized(refuse, monkeypatch, route):
    monkeypatch.delattr(tokenizer, "_encode_whole")
    body = body_for(route, "a" * (LIMITS.text_characters + 1))
    error = refuse(route, body, text_field(route), "text_characters")
    assert error["code"] == (
        "limit_exceeded" if route == "/tokenize" else "context_length_exceeded"
    )


@pytest.mark.parametrize(
    ("route", "field", "make", "limit", "param"),
    [
        (CHAT, "n", int, "choices", "n"),
        (COMPLETIONS, "n", int, "choices", "n"),
        (COMPLETIONS, "prompt", lambda n: ["a"] * n, "choices", "prompt"),
        (CHAT, "stop", lambda n: ["a"] * n, "stop_strings", "stop"),
        (COMPLETIONS, "stop", lambda n: "a" * n, "stop_characters", "stop[0]"),
        (MESSAGES, "stop_sequences", lambda n: ["a"] * n, "stop_strings", "stop_sequences"),
        (MESSAGES, "stop_sequences", lambda n: ["a" * n], "stop_characters", "stop_sequences[0]"),
        (RESPONSES, "cache_salt", lambda n: "a" * n, "cache_salt_characters", "cache_salt"),
    ],
)
def test_a_field_may_reach_its_limit_and_no_more(accept, refuse, route, field, make, limit, param):
    most = getattr(LIMITS, limit)
    accept(route, body_for(route, **{field: make(most)}))
    error = refuse(route, body_for(route, **{field: make(most + 1)}), param, f"{most} ({limit})")
    assert error["code"] == "limit_exceeded"


@every_protocol
def test_a_conversation_is_held_to_its_limits(refuse, lower, route):
    field = text_field(route)
    refuse(route, {field: [{}] * (LIMITS.messages + 1)}, field, "(messages)")
    image = {"type": "input_image", "image_url": "data:,"}
    refuse(route, body_for(route, [image] * (LIMITS.images + 1)), field, "(images)")
    tools = [tool_for(route, f"f{n}") for n in range(LIMITS.tools + 1)]
    refuse(route, body_for(route, tools=tools), "tools", "(tools)")
    lower(schema_characters=1000)  # or the prompt would be too long first
    vast = {"description": "a" * LIMITS.schema_characters}
    refuse(route, body_for(route, tools=[tool_for(route, "f", vast)]), "tools", "schema_characters")
    fields, path = format_for(route, vast)
    refuse(route, body_for(route, **fields), path, "schema_characters")


def test_what_a_small_request_refers_to_counts_toward_its_limits(accept, refuse, lower):
    inner = [tool_for(RESPONSES, f"f{n}") for n in range(LIMITS.tools)]
    groups = [{"type": "namespace", "name": name, "tools": inner} for name in "ab"]
    refuse(RESPONSES, body_for(RESPONSES, tools=groups), "tools", "(tools)")

    tool = tool_for(MESSAGES, description="a" * 100_000, defer_loading=True)
    loads = [{"type": "tool_reference", "tool_name": "f"}] * 100
    refuse(MESSAGES, body_for(MESSAGES, loads, tools=[tool]), "tools", "text_characters")

    (item,) = accept(RESPONSES, body_for(RESPONSES, grammar='start: "a"'))["output"]
    lower(body_bytes=1000)
    refuse(RESPONSES, {"input": [{"id": item["id"]}] * 10}, "input", "body_bytes")


def test_compiling_is_held_to_its_limits(refuse, lower):
    vast = "a" * (LIMITS.grammar_characters + 1)
    refuse(COMPLETIONS, body_for(COMPLETIONS, grammar=vast), "grammar", "grammar_characters")
    lower(grammar_characters=1000)  # the prompt shows a tool's grammar, and would be too long first
    form = {"type": "grammar", "definition": vast[:1001]}
    custom = {"type": "custom", "name": "f", "format": form}
    refuse(RESPONSES, body_for(RESPONSES, tools=[custom]), "tools", "grammar_characters")
    lower(grammar_characters=len(vast), grammar_seconds=0.5, compile_seconds=0)
    slow = {"syntax": "regex", "definition": "a?" * 100_000}
    refuse(CHAT, body_for(CHAT, grammar=slow), "grammar", "grammar_seconds")
    refuse(CHAT, body_for(CHAT, tools=[tool_for(CHAT)]), "tools", "compile_seconds")


def test_a_grammar_that_would_overflow_the_stack_is_refused(refuse):
    chain = "".join(f'r{n}: r{n + 1} "a"\n' for n in range(20_000))
    grammar = {"syntax": "lark", "definition": f'start: r0\n{chain}r20000: "a"'}
    refuse(CHAT, body_for(CHAT, grammar=grammar), "grammar", "too deeply nested")


@pytest.mark.parametrize("stream", [False, True])
def test_a_grammar_that_fails_mid_reply_is_the_requests_fault(post, accept, stream):
    forks = " | ".join(f"r{n}" for n in range(3000))
    rules = "".join(f'r{n}: "b" "{n}"\n' for n in range(3000))
    grammar = {"syntax": "lark", "definition": f"start: /[xy]/ /[xy]/ /[xy]/ ({forks})\n{rules}"}
    response = post(CHAT, body_for(CHAT, grammar=grammar, max_tokens=9, stream=stream))
    assert response.status_code == (200 if stream else 400)
    assert "cannot be followed" in response.text
    assert "invalid_request_error" in response.text
    accept(CHAT, body_for(CHAT))


@every_protocol
def test_a_call_is_forced_among_300_tools(accept, serve, script, tmp_path_factory, route):
    template = tmp_path_factory.getbasetemp() / "brief.jinja"
    template.write_text("{{ (tools | tojson)[:500] }} <tool_call><function=NAME>")
    schemas = [required(**{f"x{n}": {"enum": [7, n]}}) for n in range(300)]
    tools = [tool_for(route, f"f{n}", schema, strict=True) for n, schema in enumerate(schemas)]
    script(QWEN_XML.write([Call("f299", {"x299": 7})]))
    for name in (None, "f299"):
        fields = {"tools": tools, "tool_choice": choice_for(route, name), limit_field(route): 99}
        reply = accept(serve(chat_template=template) + route, body_for(route, **fields))
        if route == MESSAGES:
            (call,) = reply["content"]
        elif route == RESPONSES:
            (call,) = reply["output"]
        else:
            (call,) = [one["function"] for one in reply["choices"][0]["message"]["tool_calls"]]
        arguments = call.get("input") or json.loads(call["arguments"])
        assert (call["name"], arguments) == ("f299", {"x299": 7})


@every_generating_route
def test_a_value_out_of_range_is_named(refuse, route):
    for field, value in {
        "temperature": -1,
        "top_p": "NaN",
        "top_k": 1.5,
        "presence_penalty": 3,
        "repetition_penalty": 0,
        "logit_bias": {"530": 1},
        "seed": [],
        limit_field(route): -1,
        text_field(route): 7,
    }.items():
        refuse(route, body_for(route, **{field: value}), field, field)
    refuse(route, body_for(route, logit_bias={"5": 101}), "logit_bias[5]", "between -100 and 100")
    for schema, words in ((DANGLING, "#/$defs/absent"), (IMPOSSIBLE, "no value fits")):
        fields, path = format_for(route, schema)
        refuse(route, body_for(route, **fields), path, words)


def test_only_the_first_fault_of_a_collection_is_looked_for(refuse):
    for fields, param in (
        ({"logit_bias": {"1": "a", "2": "b"}}, "logit_bias.1"),
        ({"stop": [1, 2]}, "stop[0]"),
    ):
        assert ";" not in refuse(CHAT, body_for(CHAT, **fields), param, param)["message"]


@every_protocol
def test_a_faulty_tool_is_refused_whether_or_not_it_may_be_called(refuse, route):
    for tool, words in (
        (tool_for(route, "f", DANGLING, strict=True), "#/$defs/absent"),
        (tool_for(route, "f", IMPOSSIBLE, strict=True), "no value fits"),
    ):
        for fields in ({}, {"auto_constraint": False}, {"tool_choice": choice_for(route, "g")}):
            body = body_for(route, tools=[tool, tool_for(route, "g")], **fields)
            refuse(route, body, "tools", words)
    body = body_for(route, tools=[tool_for(route)], tool_choice=choice_for(route, "absent"))
    refuse(route, body, "tool_choice", "'absent'")
    refuse(route, body_for(route, tool_choice=choice_for(route)), "tool_choice", "no tools")


def test_a_reference_is_never_fetched(accept, refuse, script):
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(404)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        link = f"http://127.0.0.1:{server.server_port}/schema.json"
        schema = required(x={"$ref": link}) | {"$schema": link}
        script(QWEN_XML.write([Call("f", {"x": "a"})]))
        reply = accept(CHAT, body_for(CHAT, tools=[tool_for(CHAT, "f", schema)], max_tokens=99))
        assert reply["choices"][0]["finish_reason"] == "tool_calls"
        fields, path = format_for(CHAT, schema)
        refuse(CHAT, body_for(CHAT, **fields), path, "$ref")
        grammar = {"syntax": "lark", "definition": f"start: %json {json.dumps({'$ref': link})}"}
        refuse(CHAT, body_for(CHAT, grammar=grammar), "grammar", "cannot be compiled")
        HTTP.get(link)
        server.shutdown()
    assert asked == ["/schema.json"]  # the test's own


@every_protocol
def test_a_template_that_fails_fails_one_request(accept, serve, tmp_path_factory, route):
    template = tmp_path_factory.getbasetemp() / "dividing.jinja"
    template.write_text("{{ 1 / (messages[-1].content | length - 1) }}")
    url = serve(chat_template=template) + route
    error = HTTP.post(url, json=body_for(route, "a")).json()["error"]
    assert (error["type"], error["param"]) == ("invalid_request_error", text_field(route))
    accept(url, body_for(route, "ab"))


@every_generating_route
def test_every_encoding_gives_the_same_prompt(accept, submitted, engine, route):
    text = json.dumps(body_for(route, "café"), ensure_ascii=False, indent=1).replace("\n", "\r\n")
    for encoding, content_type in (
        ("utf-8", "application/json; charset=UTF-8"),
        ("utf-8", "application/x-www-form-urlencoded"),
        ("utf-8", "text/plain; charset=unheard-of"),
        ("utf-8-sig", 'application/json;charset="utf-8"'),
        ("utf-16", "application/json; charset=utf-16"),
        ("latin-1", "application/json; charset=ISO-8859-1"),
        ("utf-8-sig", "application/json; charset=ISO-8859-1"),
        ("utf-16-le", "application/json; charset=windows-1252"),
    ):
        accept(route, text.encode(encoding), headers={"content-type": content_type})
        assert "café" in engine.tokenizer.decode(submitted[-1].prompt)


@pytest.mark.parametrize(
    ("route", "model"),
    list(zip(GENERATING, (ChatBody, ResponsesBody, MessagesBody, CompletionBody), strict=True)),
)
def test_null_is_absence_and_a_whole_float_an_integer(accept, submitted, route, model):
    accept(route, body_for(route, seed=7, top_k=3, n=1, priority=-2))
    floats = {"seed": 7.0, "top_k": 3.0, "n": 1.0, limit_field(route): 1.0, "novel": 1}
    floats["priority"] = -2.0
    accept(route, dict.fromkeys(model.model_fields) | body_for(route, **floats))
    plain, varied = (dataclasses.replace(one, constraint=None, parser=None) for one in submitted)
    assert repr(plain) == repr(varied)
    accept(route, body_for(route, seed=-(2**70), top_k=10**12, thinking_budget=2**70))


def test_a_token_id_may_be_a_whole_float(accept, refuse, submitted):
    accept(COMPLETIONS, body_for(COMPLETIONS, [5.0, 6]))
    assert list(map(repr, submitted[0].prompt)) == ["5", "6"]
    refuse(COMPLETIONS, body_for(COMPLETIONS, [5.5]), "prompt", "token ids")
    assert accept("/detokenize", {"tokens": [70.0]}) == accept("/detokenize", {"tokens": [70]})
    refuse("/detokenize", {"tokens": [2**70]}, "tokens", "ids run from 0")


@every_protocol
def test_a_lone_surrogate_is_a_replacement_character(accept, submitted, engine, route):
    half = "a\ud83d"
    tool = tool_for(route, half, required(**{half: {"enum": [half]}}), description=half)
    fields = {text_field(route): round_trip(route, half), "stop": half, "cache_salt": half}
    accept(route, body_for(route, tools=[tool], tool_choice=choice_for(route, half), **fields))
    assert "a\ufffd<|im_end|>" in engine.tokenizer.decode(submitted[0].prompt)


@every_generating_route
def test_only_the_same_salt_shares_a_prefix(accept, route):
    def cached(salt):
        usage = accept(route, body_for(route, "The tide. " * 20, cache_salt=route + salt))["usage"]
        details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
        return details["cached_tokens"] if details else usage["cache_read_input_tokens"]

    assert [cached(salt) > 0 for salt in "abab"] == [False, False, True, True]


@pytest.mark.parametrize(
    ("route", "owner", "method"),
    [
        *((route, tokenizer, "_encode_whole") for route in ROUTES[:-1]),
        *((route, PromptBuilder, "build") for route in PROTOCOLS),
    ],
)
def test_others_are_answered_while_a_prompt_is_built(
    accept, url, monkeypatch, route, owner, method
):
    original, statuses = getattr(owner, method), []

    def interrupted(*arguments, **options):
        if not statuses:
            statuses.append(HTTP.get(f"{url}/health", timeout=30).status_code)
        return original(*arguments, **options)

    monkeypatch.setattr(owner, method, interrupted)
    accept(route, body_for(route))
    assert statuses == [200]
