"""What becomes of the text that a model wants to write."""

import json
from pathlib import Path

import numpy as np
import pytest

from callwright.sampling import AtStart, SamplingParams, Span
from callwright.serve.cli.plugins import load_dialect
from callwright.serve.errors import RequestError
from callwright.serve.prompts import Grammar, JsonAnswer, NamedTool
from callwright.toolcalls import Call, Parser
from tests.serve.constraints.rig import function, required

TEXT = {"type": "string"}
SAVE = function("save", required(path=TEXT) | {"properties": {"path": TEXT, "body": TEXT}})
TOOLS = [SAVE, function("save_all"), function("pick", required(n={"enum": [1, 2]}, why=TEXT))]
SAVING = Call("save", {"path": "a.txt"})
SAVED = [("save", {"path": "a.txt"})]
PYTHONIC = load_dialect(f"{Path(__file__).parents[3]}/examples/pythonic_dialect.py:PYTHONIC")


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
def test_valid_calls_pass_unchanged_in_any_order_of_parameters(rig, tool_choice):
    calls = [Call("save", {"body": "天気\n", "path": ""}), Call("save_all", {}), SAVING]
    text = rig.dialect.write(calls)
    reply = rig.say(text, TOOLS, tool_choice=tool_choice)
    assert (reply.text, reply.parsed.calls, reply.codes) == (text, calls, [])


@pytest.mark.parametrize(
    "body",
    [
        "<div>\n<p>a < b</p>\n</div>\n",
        "<parameters>\n  <parameter>1</parameter>\n</parameters>",
        "a\n</function>\n</tool_call>\nb",
        "a\n</parameter>\nb",
        "<parameter=x>1</parameter></function></tool_call>",
        "<tool_call>\n<function=save>\n<parameter=path>\nx\n</parameter>\n</function>\n</tool_call>",
        "</think>\n```\n<think>",
        "\n\n x \r\n",
        "null",
    ],
)
def test_a_value_may_hold_markup(rig, body):
    call = Call("save", {"path": "p", "body": body})
    reply = rig.say(rig.dialect.write([call]) + "\nDone.", TOOLS)
    assert (reply.parsed.calls, reply.parsed.content.strip(), reply.codes) == ([call], "Done.", [])


@pytest.mark.parametrize("lost", ["\n</parameter>", "\n"])
@pytest.mark.parametrize("tool_choice", ["auto", "required"])
def test_a_call_that_lost_an_inner_closer_may_still_end(xml, lost, tool_choice):
    call = Call("save", {"path": "p", "body": "b"})
    text = xml.dialect.write([call]).replace(f"p{lost}", "p")
    reply = xml.say(text, TOOLS, tool_choice=tool_choice)
    assert (reply.parsed.calls, reply.finish) == ([call], "stop")


def test_such_a_call_can_be_followed_by_text_but_cannot_break_a_forced_turn(xml):
    drifted = xml.dialect.write([SAVING]).replace("txt\n", "txt")
    reply = xml.say(f"{drifted}\nDone.", TOOLS)
    assert (reply.calls, reply.parsed.content.strip(), reply.finish) == (SAVED, "Done.", "stop")
    for rest in (f"\n{drifted}", f"\nHello\n{drifted}"):
        reply = xml.say(drifted + rest, TOOLS, tool_choice=NamedTool("save"), max_tokens=200)
        assert reply.finish == "length" or (len(reply.calls), reply.parsed.content) == (1, "")


def test_a_missing_parameter_is_asked_for_and_the_one_before_it_stays_clean(rig):
    reply = rig.say(rig.dialect.write([Call("pick", {"why": "so"})]), TOOLS)
    ((name, arguments),) = reply.calls
    assert (name, arguments["why"], arguments["n"] in (1, 2), reply.codes) == (
        "pick",
        "so",
        True,
        [],
    )


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
def test_a_reply_is_parsed_once(xml, monkeypatch, tool_choice):
    scanned, scan = [], Parser.scan
    monkeypatch.setattr(Parser, "scan", lambda self, text: scanned.append(text) or scan(self, text))
    reply = xml.say(xml.dialect.write([SAVING]), TOOLS, tool_choice=tool_choice)
    assert (reply.calls, "".join(scanned)) == (SAVED, reply.text)


def test_an_early_stop_becomes_the_closers(rig):
    whole = rig.dialect.write([SAVING])
    value_end = whole.index("</function>") - 1 if rig.dialect.body == "xml" else whole.index("}")
    for cut in range(value_end, len(whole)):
        if whole[cut - 1] in '>\n"}':
            reply = rig.say(whole[:cut], TOOLS)
            assert (reply.text, reply.finish, reply.codes) == (whole, "stop", []), whole[:cut]


def test_a_stop_inside_a_value_is_masked(rig):
    text = rig.dialect.write([SAVING]).replace("a.txt", "a.<|im_end|>txt")
    assert rig.say(text, TOOLS).calls == SAVED


def test_a_call_that_the_limit_cuts_is_never_returned(rig):
    call = Call("save", {"path": "a\n</function>\n</tool_call>\nb"})
    text = rig.dialect.write([SAVING, call])
    whole = rig.say(text, TOOLS, tool_choice="required")
    first = len(rig.tokenizer.encode(rig.dialect.write([SAVING])))
    for limit in range(first + 8, len(whole.tokens) - 2, 3):
        reply = rig.say(text, TOOLS, tool_choice="required", max_tokens=limit)
        assert (reply.calls, reply.finish, reply.codes) == (SAVED, "length", ["truncated_call"])
        assert not reply.parsed.content


@pytest.mark.parametrize("name", ["launch", "sav", "save_al", "saves"])
def test_an_invented_name_is_not_turned_into_a_tool(rig, name):
    text = rig.dialect.write([Call(name, {"path": "a.txt"})])
    reply = rig.say(text, TOOLS)
    assert (reply.text, reply.calls, reply.codes) == (
        text,
        [(name, {"path": "a.txt"})],
        ["unknown_tool"],
    )


def test_a_prefixed_name_is_constrained_as_its_tool(rig):
    reply = rig.say(rig.dialect.write([Call("functions.pick", {"why": "so"})]), TOOLS)
    assert (reply.calls[0][1].keys(), reply.codes) == ({"n", "why"}, ["prefixed_name"])


def test_only_allowed_tools_are_called(rig):
    text = rig.dialect.write([SAVING])
    assert rig.say(text, TOOLS, allowed_tools=["save_all"]).codes == ["unknown_tool"]
    reply = rig.say(text, TOOLS, allowed_tools=["save_all"], tool_choice="required")
    assert {name for name, _ in reply.calls} == {"save_all"}


@pytest.mark.parametrize(
    "form",
    [
        "Use {opener} to call.",
        "{opener} is the tag that opens a call.",
        "{opener} (the opener) 是标记。",
        "{opener}</tool_call> wrap a call.",
        "<function=save_all> is how I would do it.",
        "```\n{call}\n```\nLike so.",
        "<think>\n{call}\n</think>\n\nNo need.",
    ],
)
def test_a_marker_that_opens_no_call_is_left_free(rig, form):
    text = form.format(opener=rig.dialect.opener, call=rig.dialect.write([Call("pick", {})]))
    reply = rig.say(text, TOOLS)
    assert (reply.text, reply.calls) == (text, [])


def test_a_bare_function_is_constrained_too(xml):
    reply = xml.say(
        "On it.\n<function=pick>\n<parameter=why>\nso\n</parameter>\n</function>", TOOLS
    )
    assert (reply.calls[0][1].keys(), reply.codes) == ({"n", "why"}, ["missing_wrapper"])


@pytest.mark.parametrize(
    "fields",
    [
        {"parallel_calls": False},
        {"parallel_calls": False, "tool_choice": "required"},
        {"tool_choice": NamedTool("save")},
    ],
)
def test_the_turn_ends_after_one_call(rig, fields):
    reply = rig.say(rig.dialect.write([SAVING] * 2), TOOLS, **fields)
    assert (reply.text, reply.finish) == (rig.dialect.write([SAVING]), "stop")


@pytest.mark.parametrize("then", ["\n</think>\n\n{call}", "<|im_end|>{call}", "\n{call}"])
def test_forced_reasoning_is_closed_when_the_model_ends_it_stops_or_calls(rig, then):
    thought = f"I could use {rig.dialect.opener} here."
    call = rig.dialect.write([Call("save_all", {})])
    reply = rig.say(
        thought + then.format(call=call), TOOLS, think=True, tool_choice=NamedTool("save_all")
    )
    assert reply.parsed.reasoning.removesuffix("\n<|tool_call|>") == thought
    assert reply.text.endswith(f"\n</think>\n\n{call}")
    assert (reply.calls, reply.parsed.content, reply.codes) == ([("save_all", {})], "", [])


@pytest.mark.parametrize(
    ("fields", "length"),
    [
        ({"tool_choice": "required"}, 100),
        ({"tool_choice": "required", "thinking_budget": 150}, 150),
        ({"tool_choice": "required", "effort": "high"}, 100),
        ({"answer": JsonAnswer({})}, 100),
        ({"thinking_budget": 7}, 7),
        ({"effort": "none"}, 0),
        ({}, 200),
    ],
)
def test_how_long_reasoning_may_be(xml, fields, length):
    reply = xml.say("~" * 300, TOOLS, think=True, max_tokens=200, **fields)
    assert reply.parsed.reasoning == "~" * length


def test_a_budget_does_not_fire_once_the_reasoning_is_over(xml):
    text = "Hm.\n</think>\n\n" + "~" * 50
    assert xml.say(text, think=True, thinking_budget=20).text == text


def test_text_that_the_constraint_fixes_is_canonical_and_takes_no_steps(rig):
    fixed = function("get_harbour", required(port={"const": "the harbour"}))
    reply = rig.say("", [fixed], tool_choice=NamedTool("get_harbour"))
    assert reply.calls == [("get_harbour", {"port": "the harbour"})]
    assert reply.steps <= 2
    assert [score.token for score in reply.tokens[:-1]] == rig.tokenizer.encode(reply.text)


def test_a_requests_own_span_obeys_the_constraint(xml):
    def reply(text):
        spans = [Span(xml.tokenizer.encode(text), AtStart())]
        return xml.say("12", answer=Grammar("[0-9]{2,4}", "regex"), spans=spans).text

    assert (reply("77"), reply("7a")) == ("7712", "12")


def test_an_answer_is_taken_as_it_stands_and_tools_stay_callable(rig):
    answer = JsonAnswer({"type": "object"})
    text = json.dumps({"name": "save", "arguments": {"path": "<tool_call>{</think>"}})
    reply = rig.say(f"Hm.\n</think>\n\n{text}", TOOLS, think=True, answer=answer)
    assert (reply.parsed.reasoning, reply.parsed.content, reply.calls) == ("Hm.", text, [])
    assert rig.say(rig.dialect.write([SAVING]), TOOLS, answer=answer).calls == SAVED


def test_a_grammar_governs_the_answer_or_the_whole_output(xml):
    def reply(definition, scope):
        grammar = Grammar(definition, "regex", scope)
        parsed = xml.say("Hm.\n</think>\n\n no", think=True, answer=grammar).parsed
        return parsed.reasoning, parsed.content

    assert reply(" yes", "answer") == ("Hm.", " yes")
    assert reply(r"So\.</think>yes", "output") == ("So.", "yes")


def test_a_prefill_is_continued_within_the_constraint(xml):
    answer = JsonAnswer(required(a={"enum": ["yes"]}))
    assert xml.say("", prefill='{"a": "y', answer=answer).parsed.content.strip("}\n\t ") == 'es"'
    reply = xml.say(xml.dialect.write([SAVING]), TOOLS, prefill="Sure.", tool_choice="required")
    assert (reply.calls, reply.parsed.content) == (SAVED, "")
    reply = xml.say("<=save_all>\n</function>", TOOLS, prefill="<tool_call>\n")
    assert (reply.calls, reply.codes) == ([("save_all", {})], [])


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"answer": Grammar("a", "regex", "output"), "tool_choice": "required"}, "tool_choice"),
        ({"answer": Grammar("a", "regex", "output"), "thinking_budget": 5}, "thinking budget"),
        ({"answer": JsonAnswer({"type": "object"}), "prefill": "Well"}, "does not fit"),
        ({"tool_choice": "required", "prefill": "```\n"}, "inside code"),
        ({"tool_choice": "required", "allowed_tools": []}, "no tools"),
        ({"allowed_tools": ["absent"]}, "'absent'"),
    ],
)
def test_a_real_conflict_is_refused(xml, fields, cause):
    with pytest.raises(RequestError, match=cause):
        xml.build(TOOLS, **fields)


def test_a_dialect_with_no_grammar_has_its_opener_forced_and_says_so(rigs):
    rig = rigs(PYTHONIC)
    reply = rig.say("path='a.txt')</call>", TOOLS, tool_choice=NamedTool("save"))
    assert (reply.calls, reply.codes) == (SAVED, ["relaxed_schema"])
    assert rig.say(PYTHONIC.write([SAVING]), TOOLS).codes == []


def test_names_that_are_prefixes_of_each_other_can_all_be_chosen(rig):
    tools = [function(name) for name in ("a", "a_", "a_b")]
    flat, fields = (
        np.zeros(rig.tokenizer.size),
        {"tool_choice": "required", "parallel_calls": False},
    )
    replies = [rig.run(lambda: flat, SamplingParams(seed=n), tools, **fields) for n in range(30)]
    assert {reply.calls[0][0] for reply in replies} == {"a", "a_", "a_b"}
