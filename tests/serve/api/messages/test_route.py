"""What only Messages has: thinking's forms, prefill, deferred tools and counting."""

import anthropic
import pytest

from callwright.serve.api.app import create_app
from callwright.serve.api.service import Service
from callwright.serve.options import ServerOptions
from callwright.serve.prompts import PromptBuilder
from callwright.toolcalls import Call
from callwright.toolcalls.dialects import QWEN_XML
from tests.serve.api.protocols import anthropic_client
from tests.serve.constraints.rig import required
from tests.servers import HTTP, serving

HI = {"role": "user", "content": "Hi"}
THINKING = "~" * 40 + "\n</think>\n\nDone."


@pytest.fixture
def messages(serve, templates):
    return anthropic_client(serve(chat_template=templates("Qwen3.6"))).messages


@pytest.fixture
def create(messages):
    return lambda **fields: messages.create(
        **{"model": "any", "messages": [HI], "max_tokens": 200} | fields
    )


def tool(name, **fields):
    return {"name": name, "input_schema": required(a={"type": "string"}), **fields}


@pytest.mark.parametrize(
    ("thinking", "thought"),
    [
        ({"type": "adaptive"}, "~" * 40),
        ({"type": "enabled", "budget_tokens": 10}, "~" * 10),
        ({"type": "adaptive", "display": "omitted"}, ""),
    ],
)
def test_thinking_that_is_asked_for(create, script, thinking, thought):
    script(THINKING)
    first, _ = create(thinking=thinking).content
    assert (first.type, first.thinking, bool(first.signature)) == ("thinking", thought, True)


@pytest.mark.parametrize("fields", [{}, {"thinking": {"type": "disabled"}}])
def test_otherwise_there_is_none(create, script, fields):
    script("Done.")
    assert [(block.type, block.text) for block in create(**fields).content] == [("text", "Done.")]


def test_a_prefill_is_continued_and_a_stop_sequence_is_named(create, script):
    script(" 2, 3, 4")
    reply = create(messages=[HI, {"role": "assistant", "content": "1,"}], stop_sequences=["4"])
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == (
        " 2, 3, ",
        "stop_sequence",
        "4",
    )


def test_the_count_is_that_of_the_prompt(messages, create):
    fields = {"model": "any", "messages": [HI], "system": "Be brief.", "tools": [tool("f")]}
    usage = create(**fields, max_tokens=1).usage
    assert (
        messages.count_tokens(**fields).input_tokens
        == usage.input_tokens + usage.cache_read_input_tokens
    )


def test_the_billing_header_is_not_in_the_prompt(messages):
    def count(*texts):
        system = [{"type": "text", "text": text} for text in texts]
        return messages.count_tokens(model="any", messages=[HI], system=system).input_tokens

    assert count("x-anthropic-billing-header: cc_version=2.1; cch=1234;", "Be brief.") == count(
        "Be brief."
    )


def test_a_deferred_tool_is_shown_where_it_is_loaded_and_can_be_called(messages, create, script):
    use = {"type": "tool_use", "id": "a", "name": "search", "input": {"a": "bell"}}
    result = {
        "type": "tool_result",
        "tool_use_id": "a",
        "content": [{"type": "tool_reference", "tool_name": "ring"}],
    }
    history = [HI, {"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
    tools = [tool("ring", defer_loading=True, description="~" * 500), tool("search")]

    def count(history, tools):
        return messages.count_tokens(model="any", messages=history, tools=tools).input_tokens

    assert count([HI], tools) == count([HI], tools[1:])
    assert count(history, tools) > count(history, tools[1:]) + 500
    script(QWEN_XML.write([Call("ring", {"a": "b"})]))
    assert create(messages=history, tools=tools).content[0].name == "ring"
    hosted_search = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}
    assert count([HI], [*tools, hosted_search]) > count([HI], tools) + 500


def test_a_tool_can_ask_for_its_arguments_as_they_come(create, script):
    script(QWEN_XML.write([Call("f", {"a": "x\ny"})]))
    events = create(tools=[tool("f", eager_input_streaming=True)], stream=True)
    pieces = [event.delta.partial_json for event in events if event.type == "content_block_delta"]
    assert ("".join(pieces), len(pieces) > 3) == ('{"a": "x\\ny"}', True)


def test_a_tool_can_decline_the_servers_streaming_of_arguments(async_engine, script):
    app, prompts = create_app(), PromptBuilder(async_engine.engine.checkpoint)
    app.state.service = Service(
        async_engine, prompts, 0, options=ServerOptions(stream_arguments=True)
    )
    script(QWEN_XML.write([Call("f", {"a": "x\ny"})]))
    asked = {"model": "any", "messages": [HI], "max_tokens": 99, "stream": True}
    with serving(app) as url:
        tools = [tool("f", eager_input_streaming=False)]
        events = anthropic_client(url).messages.create(tools=tools, **asked)
        assert [event.type for event in events].count("content_block_delta") == 1


def test_errors_and_models_have_anthropics_shape(url):
    with pytest.raises(anthropic.BadRequestError) as raised:
        anthropic_client(url).messages.create(
            model="any", messages=[{"role": "bard"}], max_tokens=1
        )
    anthropic.types.ErrorResponse.model_validate(raised.value.body)
    assert "messages[0].role" in raised.value.body["error"]["message"]
    assert HTTP.post(f"{url}/v1/messages/batches").json()["error"]["type"] == "not_found_error"
    assert len(list(anthropic_client(url).models.list(limit=1000))) == 1


def test_a_clients_note_beside_a_result_keeps_the_reasoning(messages):
    def count(thought):
        use = {"type": "tool_use", "id": "a", "name": "f", "input": {}}
        result = {"type": "tool_result", "tool_use_id": "a", "content": "Done."}
        note = {"type": "text", "text": "<system-reminder>Be brief.</system-reminder>"}
        history = [
            HI,
            {"role": "assistant", "content": [{"type": "thinking", "thinking": thought}]},
            {"role": "assistant", "content": [use]},
            {"role": "user", "content": [result, note]},
        ]
        return messages.count_tokens(model="any", messages=history).input_tokens

    assert count("~" * 100) == count("~") + 99
