"""Conversations as clients send them, on every real template and on our own two."""

import itertools
import json
import random

import pytest

from callwright.serve.api.chat.reader import ChatReader
from callwright.serve.api.chat.request import ChatBody
from callwright.serve.prompts import Conversation, Message, PromptBuilder
from callwright.serve.prompts.control_tokens import ControlTokens
from callwright.serve.prompts.template import ChatTemplate
from callwright.serve.tokenizer import Tokenizer
from callwright.toolcalls.dialects import QWEN_XML
from callwright.toolcalls.events import Call, Code, Content, Reasoning
from tests.fixtures.templates import write_stand_in
from tests.fixtures.tokenizer import write_tokenizer
from tests.serve.prompts.models import DIALECTS, OWN, RESULT, USER, calls, opened, says
from tests.toolcalls.helpers import TOOLS, parse_pieces, tool

pytestmark = pytest.mark.xdist_group("qwen_tokenizer")

CODE = [
    *("if (a < b && c > d) {", "std::map<int, std::vector<T>> m;", "<div class='x'>&amp;</div>"),
    *('END = "</parameter>"', "</parameter>", "</function>", "</tool_call>", "<tool_call>"),
    *(
        "<function=f>",
        "</body>",
        "<think>",
        "</think>",
        "```",
        "\\n\\",
        "日本",
        "",
        " ",
        "\t",
        "null",
    ),
    *(
        're.split("<parameter=(.*)>")',
        "cat <<EOF",
        QWEN_XML.write([Call("get_tide", {"port": "A"})]),
    ),
]


def assert_in_order(text, *parts):
    places = [text.index(part) for part in parts]
    assert places == sorted(places)


def test_every_shared_template_is_listed(shared):
    names = {path.stem for path in (shared / "qwen" / "templates").iterdir()}
    assert names == DIALECTS.keys() - {"granite", *OWN}


@pytest.mark.parametrize("name", ["Qwen3.6", "Qwen3-Coder", "Qwen3", "Qwen3-Instruct-2507"])
def test_a_stand_in_renders_turns_as_the_real_template_does(shared, templates, tmp_path, name):
    """Where ../shared is present the other tests serve the real ones, so this guards our own."""
    paths = templates(name), write_stand_in(name, tmp_path)
    control = ControlTokens(Tokenizer(write_tokenizer(tmp_path)))
    real, own = (ChatTemplate(path.read_text(), {}, control) for path in paths)
    thought = {"content": "Looking.", "reasoning_content": "Hm."}
    called = calls({"port": "é", "days": [1]}, {}) | thought
    chat = [says("system", "Be brief."), USER, called, RESULT, RESULT, says("assistant", "A"), USER]
    for length, thinks in itertools.product((2, 5, 7), (True, False)):
        arguments = chat[:length], (), {"enable_thinking": thinks}
        assert own.render(*arguments) == real.render(*arguments)


def test_the_dialect_comes_from_the_template(model):
    assert model.builder.dialect.name == DIALECTS[model.name]


def test_plain_conversations_match_transformers(model):
    answer = says("assistant", "Olá", reasoning_content="Hm.")
    chat = [says("system", "Be brief."), says("user", "é <b> 1234 日本\n"), answer, USER]
    cases = [([USER], TOOLS, {}), (chat, None, {}), ([USER], None, {"enable_thinking": False})]
    tagged = "Write <tool_call>, </tool_call>, <tool_response>x</tool_response> and </think>."
    reasoned = says("assistant", "<think>\nHm.\n</think>\n\nSo.")
    cases += [([says("system", tagged), says("user", tagged), reasoned, USER], None, {})]
    if model.name != "granite":  # whose template leaves these two to us
        cases += [
            (chat, TOOLS, {}),
            ([USER, calls({"port": "é"}) | {"content": ""}, RESULT], TOOLS, {}),
        ]
    for messages, tools, arguments in cases:
        ours = model.prompt(*messages, tools=tools or [], chat_template_kwargs=arguments)
        assert ours.tokens == model.reference(messages, tools, **arguments)


def test_the_generation_prompt_can_be_left_out(model):
    messages = [Message("user", "QUESTION"), Message("assistant", "ANSWER")]
    expected = model.reference([USER, says("assistant", "ANSWER")], add_generation_prompt=False)
    off = {"add_generation_prompt": False}
    assert model.builder.tokens(Conversation(messages, **off)) == expected
    assert model.builder.tokens(Conversation(messages, template_arguments=off)) == expected
    # vLLM makes its clients send it beside a prefill.
    continued = model.builder.tokens(Conversation(messages, continue_last=True))
    assert model.builder.tokens(Conversation(messages, continue_last=True, **off)) == continued


@pytest.mark.parametrize(
    ("fields", "thinks"),
    [
        ({"effort": "medium"}, True),
        ({"thinking_budget": 9}, True),
        ({"template_arguments": {"enable_thinking": True}}, True),
        ({"effort": "none"}, False),
        ({"effort": "high", "thinking_budget": 0}, False),
        ({"effort": "high", "template_arguments": {"enable_thinking": False}}, False),
    ],
)
@pytest.mark.parametrize("model", ["Qwen3.5-0.8B", "Qwen3.6", "Qwen3.8"], indirect=True)
def test_thinking_follows_the_request_whatever_the_default(model, fields, thinks):
    tokens = model.builder.tokens(Conversation([Message("user", "Hi")], **fields))
    assert model.tokenizer.decode(tokens).endswith("<think>\n" if thinks else "</think>\n\n")


def test_system_messages_stand_where_they_were_sent(model):
    thought = calls({}) | {"reasoning_content": "THOUGHT"}
    start = [says("developer", "FIRST"), says("system", "SECOND"), USER, thought, RESULT]
    text = model.text(*start, says("system", "LATE"))
    second, late = model.turn("system", "SECOND"), model.turn("system", "LATE")
    assert_in_order(text, "FIRST", second, "QUESTION", "RESULT", late)
    assert text.startswith(model.text(*start).partition("RESULT")[0])


@pytest.mark.parametrize(
    "messages", [[says("system", "RESULT")], [calls({}), RESULT], [says("assistant", "RESULT")]]
)
def test_no_user_turn_is_needed(model, messages):
    assert "RESULT" in model.text(*messages)


def test_parts_and_null_content(model):
    parts = [{"type": "text", "text": "QUES"}, {"type": "text", "text": "TION"}]
    sent = model.text(says("user", parts), says("assistant", None), says("user", []))
    assert sent == model.text(USER, says("assistant", ""), says("user", ""))


def test_results_of_any_type_follow_the_order_of_their_calls(model):
    results = [
        {"a": "é"},
        1234,
        [{"type": "text", "text": "PART"}],
        [{"type": "file", "file": "A"}],
    ]
    messages = [says("tool", one, tool_call_id=f"id{i}") for i, one in enumerate(results)]
    text = model.text(USER, calls({}, {}, {}, {}), *reversed(messages))
    assert_in_order(text, '{"a": "é"}', "1234", "PART", '[{"type": "file", "file": "A"}]')


@pytest.mark.parametrize("arguments", ['{"port": "KEPT', '["KEPT"]', '"KEPT"', ["KEPT"], "KEPT"])
def test_arguments_that_are_no_object_are_kept(model, arguments):
    assert "KEPT" in model.text(USER, calls(arguments), RESULT)


def test_a_call_returns_to_the_history_as_the_model_wrote_it(model):
    call = Call("save", {"path": "é.txt", "body": 'a\n  "b"'})
    written = model.builder.dialect.write([call])
    for arguments in (call.arguments, json.dumps(call.arguments, separators=(",", ":"))):
        assert written in model.text(USER, calls(arguments, name="save"), RESULT)


@pytest.mark.parametrize("head", [[], [says("system", "Be brief.")]])
def test_the_model_is_always_told_how_to_call(model, head):
    assert model.builder.dialect.opener in model.text(*head, USER)


def test_a_malformed_call_in_the_history_is_shown_corrected(model):
    broken = QWEN_XML.write([Call("get_tide", {"port": "Cork"})]).replace("<function=", "<=")
    poisoned = [USER, says("assistant", broken), USER]
    healed = model.prompt(*poisoned)
    assert healed.tokens == model.prompt(USER, calls({"port": "Cork"}), USER).tokens
    assert [found.code for found in healed.diagnostics] == [Code.HISTORY_REPAIRED]

    builder = PromptBuilder(
        opened(model.folder),
        chat_template=model.template,
        repair_history=False,
        auto_constraint=False,
    )
    untouched = builder.build(ChatReader(ChatBody(messages=poisoned, tools=TOOLS)).read())
    assert broken in model.tokenizer.decode(untouched.tokens)


def test_a_prefill_is_continued_as_the_answer(model):
    prompt = model.prompt(USER, says("assistant", "The tide is "))
    text = model.tokenizer.decode(prompt.tokens)
    assert text.startswith(model.text(USER))
    assert text.endswith("The tide is ")
    assert prompt.new_parser().feed("high") == [Content("high")]


def test_a_prefill_of_reasoning_is_continued_as_reasoning(model):
    prompt = model.prompt(USER, says("assistant", "<think>\nFirst,"))
    assert model.tokenizer.decode(prompt.tokens).endswith("<think>\nFirst,")
    assert prompt.new_parser().feed(" look") == [Reasoning(" look")]


def test_rendered_arguments_parse_back_unchanged(model):
    types = {"text": "string", "more": "string", "count": "integer", "flag": "boolean"}
    tools = [tool("edit", **types, rate={"type": ["number", "null"]}, data="object"), *TOOLS]
    generator, dialect = random.Random(0), model.builder.dialect

    def code():
        joint = generator.choice(["\n", " "])
        return joint.join(generator.choices(CODE, k=generator.randint(0, 6)))

    for _ in range(60):
        values = {"text": code(), "more": code(), "count": generator.randint(-9, 2**70)}
        values |= {"flag": generator.random() < 0.5, "rate": generator.choice([None, 0.1, 3])}
        values |= {"data": {"a": [code(), None, True]}}
        arguments = dict(generator.sample(sorted(values.items()), generator.randint(0, 6)))
        text = model.text(USER, calls(arguments, name="edit"), RESULT, tools=tools)
        turn = text[text.index(dialect.opener, text.index("QUESTION")) :]
        turn = turn.partition("<|im_end|>")[0].partition("<|end_of_text|>")[0]
        parsed = parse_pieces([turn], tools, dialect)
        assert (parsed.calls, parsed.content, parsed.diagnostics) == (
            [Call("edit", arguments)],
            "",
            [],
        ), turn
