"""What only Responses has: its items, kinds of tool, events and store."""

import asyncio

import openai
import pytest

from callwright.serve.api.responses.route import ResponsesHandler
from callwright.serve.api.responses.store import MemoryBackend, ResponseStore
from callwright.serve.api.responses.valkey_backend import ValkeyBackend
from callwright.serve.api.service import Service
from callwright.serve.engine import StartupError
from callwright.serve.errors import RequestError
from callwright.serve.prompts import PromptBuilder
from callwright.serve.telemetry.metrics import Metrics
from callwright.serve.telemetry.request_stats import RequestStats
from callwright.toolcalls import Call
from callwright.toolcalls.dialects import QWEN_XML
from tests.serve.constraints.rig import required
from tests.servers import HTTP, client_for

PATCH = 'start: "*** Begin" LF row+ "*** End" LF?\nrow: "+" /(.*)/ LF -> line\n%import common.LF'
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": PATCH}
CUSTOM = {"type": "custom", "name": "patch", "format": GRAMMAR}
SEARCH = {
    "type": "tool_search",
    "execution": "client",
    "parameters": required(q={"type": "string"}),
}


def function(name, **fields):
    return {"type": "function", "name": name, **fields}


def namespace(name, *tools):
    return {
        "type": "namespace",
        "name": name,
        "description": f"About {name}.",
        "tools": list(tools),
    }


TOOLS = [
    function("read"),
    namespace("clock", function("sleep"), function("read")),
    namespace("functions", CUSTOM),
]


@pytest.fixture
def create(serve, templates):
    responses = client_for(serve(chat_template=templates("Qwen3-Coder"))).responses
    return lambda **fields: responses.create(
        **{"model": "any", "input": "Hi", "max_output_tokens": 300} | fields
    )


@pytest.fixture
def prompts(engine, monkeypatch):
    """The text of each prompt that reaches the engine."""
    seen, submit = [], engine.submit
    monkeypatch.setattr(
        engine,
        "submit",
        lambda one, **how: seen.append(engine.tokenizer.decode(one.prompt)) or submit(one, **how),
    )
    return seen


def calling(name, **arguments):
    return QWEN_XML.write([Call(name, arguments)])


def test_the_sequence_of_events(client, script):
    patch = calling("patch", input="*** Begin\n+\n*** End")
    script(f"Hm.\n</think>\n\nOn it.\n{calling('read')}\n{patch}")
    extra = {"chat_template_kwargs": {"think": True}}
    events = list(
        client.responses.create(model="any", input="Hi", tools=TOOLS, stream=True, extra_body=extra)
    )
    events = [event for event in events if event.type != "response.in_progress"]
    kinds = [event.type.removeprefix("response.") for event in events]

    def item(stem, has_part):
        inner = [f"{stem}.delta", f"{stem}.done"]
        inner = ["content_part.added", *inner, "content_part.done"] if has_part else inner
        return ["output_item.added", *inner, "output_item.done"]

    assert [
        kind for kind, previous in zip(kinds, [None, *kinds], strict=False) if kind != previous
    ] == [
        "created",
        *item("reasoning_text", True),
        *item("output_text", True),
        *item("function_call_arguments", False),
        *item("custom_tool_call_input", False),
        "completed",
    ]
    output = events[-1].response.output
    assert output == [event.item for event in events if event.type.endswith("item.done")]
    for event in events[1:-1]:
        assert (event.item.id if hasattr(event, "item") else event.item_id) == output[
            event.output_index
        ].id


@pytest.mark.parametrize(
    ("written", "name", "space"),
    [
        ("read", "read", None),
        ("clock.read", "read", "clock"),
        ("sleep", "sleep", "clock"),
        ("clock.sleep", "sleep", "clock"),
    ],
)
def test_a_namespaced_call_has_its_namespace_and_returns_as_history(
    create, script, prompts, written, name, space
):
    script(calling(written))
    (call,) = create(tools=TOOLS).output
    assert (call.type, call.name, call.namespace) == ("function_call", name, space)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Done."}
    create(tools=TOOLS, input=[{"role": "user", "content": "Hi"}, call.to_dict(), result])
    assert prompts[1].startswith(prompts[0] + calling(written.replace("clock.sleep", "sleep")))


@pytest.mark.parametrize(
    ("choice", "name", "space"),
    [
        (function("read"), "read", None),
        (function("read", namespace="clock"), "read", "clock"),
        (function("sleep"), "sleep", "clock"),
        ({"type": "custom", "name": "patch"}, "patch", "functions"),
        (
            {
                "type": "allowed_tools",
                "mode": "required",
                "tools": [function("sleep"), {"type": "web_search"}],
            },
            "sleep",
            "clock",
        ),
    ],
)
def test_every_form_of_choice(create, script, choice, name, space):
    script("*** Begin\n+a\n*** End\n</parameter>\n")
    reply = create(
        tools=[*TOOLS, {"type": "web_search"}], tool_choice=choice, parallel_tool_calls=False
    )
    assert [(call.name, call.namespace) for call in reply.output] == [(name, space)]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (
            {"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}},
            "a hosted tool",
        ),
        ({"tool_choice": {"type": "function"}}, "tool_choice must be"),
        (
            {"tools": [CUSTOM | {"format": GRAMMAR | {"definition": "start: x"}}]},
            "the tool 'patch'",
        ),
        ({"input": [{"type": "function_call"}]}, r"input\[0\].name"),
        (
            {
                "input": [
                    {"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}
                ]
            },
            "reads only text",
        ),
        ({"input": []}, "input is empty"),
        ({"background": True}, "background"),
        ({"previous_response_id": "resp_0"}, "'resp_0' is not stored"),
    ],
)
def test_a_refusal_names_its_cause(create, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        create(**fields)


def test_a_custom_tool_takes_and_returns_plain_text(create, script, prompts):
    text = '*** Begin\n+say("<hi>")\n*** End\n'
    script(calling("patch", input=text))
    (call,) = create(tools=[CUSTOM]).output
    assert (call.type, call.input) == ("custom_tool_call", text)
    parts = [
        {"type": "input_text", "text": "Done."},
        {"type": "input_file", "file_data": ""},
    ]
    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": parts}
    reply = create(
        tools=[CUSTOM], input=[{"role": "user", "content": "Hi"}, call.to_dict(), result]
    )
    assert prompts[1].startswith(prompts[0] + calling("patch", input=text))
    assert [found["code"] for found in reply.diagnostics] == ["content_left_out"]


def test_a_tool_that_a_search_loads_leaves_the_prompts_head_alone(create, script, prompts):
    tools = [SEARCH, function("chime", defer_loading=True)]
    script(calling("tool_search", q="bell"))
    first = create(tools=tools)
    (search,) = first.output
    assert (search.type, search.arguments, "chime" in prompts[0]) == (
        "tool_search_call",
        {"q": "bell"},
        False,
    )
    found = {
        "type": "tool_search_output",
        "call_id": search.call_id,
        "tools": [namespace("bells", function("toll"))],
    }
    script(calling("toll"))
    (call,) = create(tools=tools, input=[found], previous_response_id=first.id).output
    assert (call.name, call.namespace) == ("toll", "bells")
    assert '"name": "toll"' in prompts[1].removeprefix(prompts[0])
    assert prompts[1].startswith(prompts[0])


def test_a_stored_response_is_continued_retrieved_referred_to_and_deleted(client, script, prompts):
    def create(**fields):
        return client.responses.create(model="any", **fields)

    script("One.")
    first = create(input="A", instructions="Be brief.")
    second = create(input="B", previous_response_id=first.id)
    assert client.responses.retrieve(first.id) == first
    create(input=[{"type": "item_reference", "id": first.output[0].id}])
    assert "assistant\nOne." in prompts[-1]

    client.responses.delete(first.id)
    unstored = create(input="C", previous_response_id=second.id, store=False)
    turns = [
        turn.partition("\n")[2].partition("<")[0] for turn in prompts[-1].split("<|im_start|>")
    ]
    assert turns == ["", "A", "One.", "B", "One.", "C", ""]
    assert (
        client.responses.input_tokens.count(input="C", previous_response_id=second.id).input_tokens
        == unstored.usage.input_tokens
    )
    for gone in (first.id, unstored.id):
        with pytest.raises(openai.NotFoundError):
            client.responses.retrieve(gone)
        assert HTTP.delete(f"{client.base_url}responses/{gone}").status_code == 404


def test_the_store_is_bounded_and_drops_what_was_used_longest_ago():
    store = ResponseStore(MemoryBackend(2500), "anyone")
    for name in "abc":
        store.put({"id": name, "output": [{"id": f"item {name}"}]}, [{"text": "x" * 1000}])
        store.get("a")
    assert [bool(store.get(name)) for name in "abc"] == [True, False, True]
    assert (store.output_item("item b"), store.output_item("item c")) == (None, {"id": "item c"})
    with pytest.raises(RequestError, match="--response-store-mib"):
        store.put({"id": "d", "output": []}, [{"text": "x" * 2500}])
    assert [bool(store.get(name)) for name in "abc"] == [True, False, True]


def test_a_keep_alive_has_the_item_that_is_still_open(async_engine, script):
    script(f"On it.\n{calling('read')}")
    service = Service(async_engine, PromptBuilder(async_engine.engine.checkpoint), 0)
    reply = ResponsesHandler(service, RequestStats(Metrics()), {"input": "Hi", "tools": TOOLS})

    async def snapshots():
        return [
            reply.keep_alive()["response"]["output"]
            async for event in reply.stream()
            if event["type"] == "response.output_text.delta"
        ]

    ((item,), *_) = asyncio.run(snapshots())
    assert (item["status"], item["content"][0]["text"][:1]) == ("in_progress", "O")


def test_results_are_matched_to_their_calls_across_other_items(create, prompts):
    calls = [
        {"type": "function_call", "call_id": n, "name": "read", "arguments": "{}"} for n in "12"
    ]
    second, first = (
        {"type": "function_call_output", "call_id": n, "output": f"R{n}"} for n in "21"
    )
    note = {"role": "developer", "content": "Note"}
    create(
        input=[{"role": "user", "content": "Hi"}, *calls, second, note, first], max_output_tokens=1
    )
    assert prompts[0].index("R1") < prompts[0].index("R2") < prompts[0].index("Note")


def test_what_is_echoed_has_the_fields_that_a_request_may_leave_out(create):
    form = {"format": {"type": "json_schema", "schema": {"const": 1}}}
    choice = {"type": "allowed_tools", "mode": None, "tools": [function("f")]}
    reply = create(tools=[{"name": "f"}], tool_choice=choice, text=form, max_output_tokens=1)
    assert (reply.tools[0].type, reply.tool_choice.mode) == ("function", "auto")


THINK = {"chat_template_kwargs": {"think": True}}


def test_reasoning_has_a_summary_when_one_is_asked_for(client, script):
    script("Hm, 天気.\n</think>\n\nDone.")
    fields = {"model": "any", "input": "Hi", "extra_body": THINK}
    with client.responses.stream(**fields, reasoning={"summary": "auto"}) as stream:
        events = [event for event in stream if "summary" in event.type]
        item = stream.get_final_response().output[0]
    added, *deltas, done, last = events
    texts = {"".join(one.delta for one in deltas), done.text, last.part.text, item.summary[0].text}
    assert (added.part.text, texts) == ("", {"Hm, 天気."})
    assert client.responses.create(**fields).output[0].summary == []


def test_each_text_has_the_log_probabilities_of_its_own_tokens(client, script):
    texts = ["think 天気 <b> a a", "think again"]
    script(f"think\n</think>\n\n{texts[0]}\n{calling('f')}\n{texts[1]}")
    with client.responses.stream(
        model="any",
        input="Hi",
        tools=[function("f")],
        include=["message.output_text.logprobs"],
        top_logprobs=2,
        extra_body=THINK | {"auto_constraint": False},
    ) as stream:
        deltas = [event for event in stream if event.type == "response.output_text.delta"]
        output = stream.get_final_response().output
    parts = [item.content[0] for item in output if item.type == "message"]
    spelled = [b"".join(bytes(one.bytes) for one in part.logprobs).decode() for part in parts]
    assert [text.strip() for text in spelled] == [part.text.strip() for part in parts] == texts
    scored = [one for part in parts for one in part.logprobs]
    assert [one.logprob for delta in deltas for one in delta.logprobs] == [
        one.logprob for one in scored
    ]
    assert all(len(one.top_logprobs) == 2 and one.logprob < 0 for one in scored)


@pytest.mark.parametrize(
    "url",
    ["127.0.0.1:1", "redis://", "redis://127.0.0.1:1?ssl=true", "redis://:#SECRET@127.0.0.1:1"],
)
def test_a_faulty_store_url_is_refused_at_start_up(url):
    with pytest.raises(StartupError, match="--response-store must be") as raised:
        ValkeyBackend(url, 1)
    assert "SECRET" not in str(raised.value)
