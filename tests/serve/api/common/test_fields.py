"""The request fields of vLLM, SGLang and llama.cpp are honoured, or named in the diagnostics."""

import json

import pytest

from tests.serve.api.bodies import (
    CHAT,
    COMPLETIONS,
    GENERATING,
    MESSAGES,
    PROTOCOLS,
    RESPONSES,
    choice_for,
    format_for,
    limit_field,
    round_trip,
    text_field,
    tool_for,
)
from tests.serve.api.replies import diagnostics_of, text_of, whole_reply
from tests.serve.constraints.rig import required
from tests.servers import HTTP

every_route = pytest.mark.parametrize("route", GENERATING)
every_protocol = pytest.mark.parametrize("route", PROTOCOLS)
HELLO = {"role": "user", "content": "Hello"}
SCHEMA = required(a={"enum": [1]}) | {"additionalProperties": False}


@pytest.fixture
def send(url):
    def post(route, *, url=url, status=200, **fields):
        said = "Hello" if route == COMPLETIONS else [HELLO]
        body = {text_field(route): said, limit_field(route): 40} | fields
        response = HTTP.post(url + route, json=body)
        assert response.status_code == status, response.text
        return whole_reply(route, response)

    return post


def ignored(reply):
    return [one["text"] for one in diagnostics_of(reply) if one["code"] == "field_ignored"]


@every_route
def test_every_spelling_of_a_format_governs_the_answer(send, script, route):
    script('Sure: {"a": 1} port')
    text, grammar = json.dumps(SCHEMA), 'root ::= "port"'
    for fields in (
        {"guided_json": SCHEMA},
        {"guided_json": text},
        {"json_schema": text},
        {"structured_outputs": {"json": SCHEMA, "regex": None}},
        {"structured_outputs": {"json_object": True}},
    ):
        reply = send(route, **fields)
        assert (json.loads(text_of(reply)), ignored(reply)) == ({"a": 1}, []), fields
    for fields, answer in (
        ({"guided_choice": ['a "|\\\né.*']}, 'a "|\\\né.*'),
        ({"guided_choice": [1]}, "1"),
        ({"guided_choice": [""]}, ""),
        ({"structured_outputs": {"choice": ["port"]}}, "port"),
        ({"guided_regex": "por[t]"}, "port"),
        ({"regex": "por[t]"}, "port"),
        ({"structured_outputs": {"regex": "por[t]"}}, "port"),
        ({"guided_grammar": grammar}, "port"),
        ({"guided_grammar": 'start: "port"'}, "port"),
        ({"ebnf": grammar}, "port"),
        ({"structured_outputs": {"grammar": grammar}}, "port"),
    ):
        assert text_of(send(route, **fields)) == answer, fields


@every_route
def test_a_faulty_field_is_named(send, route):
    for field, value in (
        ("guided_regex", "("),
        ("guided_json", "{"),
        ("guided_choice", "port"),
        ("ebnf", "root ::= ("),
        ("min_tokens", -1),
        ("stop_token_ids", "a"),
    ):
        assert send(route, status=400, **{field: value})["error"]["param"] == field


@every_route
def test_of_two_formats_the_protocols_own_wins(send, script, route):
    script('{"a": 1}')
    reply = send(route, guided_regex="x", **format_for(route, SCHEMA)[0])
    assert (json.loads(text_of(reply)), ignored(reply)) == ({"a": 1}, ["guided_regex"])


@every_protocol
def test_a_format_does_not_stop_a_forced_call(send, route):
    tool = tool_for(route, "chime", SCHEMA)
    fields = {"tools": [tool], "tool_choice": choice_for(route), limit_field(route): 99}
    assert "chime" in str(send(route, guided_choice=["a"], **fields) | {"tools": None})


@every_route
def test_fields_that_end_or_forbid_tokens(send, script, engine, route):
    script("~#~;~~")
    (semicolon,) = engine.tokenizer.encode(";")
    assert text_of(send(route, stop_token_ids=[semicolon, 10**6])) == "~#~"
    assert text_of(send(route, stop="#")) == text_of(send(route, stop_sequences=["#"])) == "~"
    assert text_of(send(route, bad_words=["#", ""])) == "~~;~~"
    assert text_of(send(route, logit_bias=[[semicolon, False]], n_predict=-1)).startswith("~#~")
    assert text_of(send(route, n_predict=2, **{limit_field(route): None})) == "~#"
    for least, length in ((12, 13), (1000, 40)):
        usage = send(route, min_tokens=least)["usage"]
        assert usage.get("completion_tokens", usage.get("output_tokens")) == length


@every_route
@pytest.mark.parametrize("stream", [False, True])
def test_a_field_that_is_not_honoured_is_named(send, route, stream):
    fields = {"typical_p": 0.5, "use_beam_search": True, "spans": 1, "temprature": 0}
    nested = {"structured_outputs": {"whitespace_pattern": " "}}
    reply = send(route, stream=stream, **fields, **nested)
    assert ignored(reply) == [*fields, "structured_outputs.whitespace_pattern"]


@every_route
def test_bookkeeping_and_defaults_are_not_named(send, script, route):
    script("Hi")
    quiet = {"model": "m", "user": "u", "typical_p": 1.0, "n": 1, "echo": False, "novel": None}
    unset = {"grammar": "", "guided_choice": [], "bad_words": [], "repeat_penalty": 1.1}
    assert diagnostics_of(send(route, **quiet, **unset)) == []


def test_the_report_is_bounded_and_names_overridden_fields(send):
    names = ignored(send(CHAT, top_logprobs=2, **{f"{n}{'x' * 999}": 1 for n in range(999)}))
    assert (names[0], len(names), max(map(len, names))) == ("top_logprobs", 101, 100)


SWITCHES = [
    lambda on: {"enable_thinking": on},
    lambda on: {"think": on},
    lambda on: {"thinking": on},
    lambda on: {"thinking": {"type": "enabled" if on else "disabled"}},
    lambda on: {"reasoning": {"enabled": on}},
    lambda on: {"reasoning": {"effort": "high" if on else "none"}},
    lambda on: {"reasoning": {"max_tokens": 9 * on}},
    lambda on: {"reasoning_effort": "high" if on else "none"},
    lambda on: {"thinking_token_budget": 9 * on},
    lambda on: {"enable_thinking": on, "thinking_budget": 9},
    lambda on: {"chat_template_kwargs": {"thinking": on}},
    lambda on: {"chat_template_kwargs": {"enable_thinking": str(on)}},
    lambda on: {"chat_template_kwargs": {"enable_thinking": on}, "enable_thinking": not on},
]


@pytest.fixture
def prompt_of(send, engine, monkeypatch):
    requests, submit = [], engine.submit
    monkeypatch.setattr(
        engine, "submit", lambda one, **how: requests.append(one) or submit(one, **how)
    )

    def render(route, **fields):
        assert ignored(send(route, **fields, **{limit_field(route): 1})) == []
        return engine.tokenizer.decode(requests[-1].prompt)

    return render


@every_protocol
def test_every_spelling_of_the_thinking_switch(prompt_of, serve, tmp_path_factory, route):
    template = tmp_path_factory.getbasetemp() / "off-by-default.jinja"
    template.write_text(
        "{{ messages[-1].content }}<think>\n"
        "{% if enable_thinking is not true %}\n</think>\n\n{% endif %}"
    )
    for switch in SWITCHES:
        for on in (True, False):
            prompt = prompt_of(route, url=serve(chat_template=template), **switch(on))
            assert ("</think>" not in prompt) == on, switch(on)


@every_protocol
def test_the_generation_prompt_can_be_left_out(prompt_of, serve, templates, route):
    url = serve(chat_template=templates("Qwen3-Instruct-2507"))
    said = {text_field(route): [HELLO, {"role": "assistant", "content": "Hi"}], "url": url}
    for fields, ending in (
        ({"add_generation_prompt": False}, "\nHi<|im_end|>\n"),
        ({"add_generation_prompt": True}, "\nHi<|im_end|>\n<|im_start|>assistant\n"),
        ({"add_generation_prompt": False, "continue_final_message": True}, "assistant\nHi"),
    ):
        assert prompt_of(route, **said, **fields).endswith(ending), fields


UNREADABLE = {
    CHAT: [
        {"type": "file", "file": {"file_data": "AAAA"}},
        {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}},
        {"type": "video_url", "video_url": {"url": "data:,AAAA"}},
        {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}},
    ],
    RESPONSES: [
        {"type": "input_file", "file_data": "AAAA"},
        {"type": "input_image", "file_id": "AAAA"},
        {"type": "input_image", "image_url": "data:image/png;base64,AAAA"},
    ],
    MESSAGES: [
        {"type": "document", "source": {"type": "base64", "data": "AAAA"}},
        {"type": "image", "source": {"type": "file", "file_id": "AAAA"}},
        {"type": "image", "source": {"type": "base64", "data": "AAAA"}},
    ],
}


@every_protocol
def test_only_the_newest_user_message_is_refused_for_what_cannot_be_read(send, prompt_of, route):
    field, answer = text_field(route), {"role": "assistant", "content": "No."}
    for part in UNREADABLE[route]:
        content = [{"type": "text", "text": "See:"}, part]
        shown, trip = {"role": "user", "content": content}, round_trip(route, content, "x")
        for messages in ([shown], [HELLO, answer, shown], [*trip, shown]):
            send(route, status=400, **{field: messages})
        for messages in ([shown, answer, HELLO], [shown, HELLO], trip, [shown, *trip[1:]]):
            fields = {field: messages, "tools": [tool_for(route)]}
            reply = send(route, **fields, **{limit_field(route): 1})
            assert {one["code"] for one in diagnostics_of(reply)} == {"content_left_out"}
            before, _, after = prompt_of(route, **fields).partition("See:")
            assert (after.lstrip()[0], "AAAA" in before + after) == ("[", False)
