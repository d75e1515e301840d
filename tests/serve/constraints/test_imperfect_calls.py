"""Calls that a model writes imperfectly give the same result with the mask and without it."""

import json

import numpy as np
import pytest

from callwright.sampling import SamplingParams
from callwright.toolcalls import Call
from tests.scripted import wanting
from tests.serve.constraints.rig import function, required

TEXT, INTEGER = {"type": "string"}, {"type": "integer"}
OPTIONAL = {
    "force": {"type": "boolean"},
    "limit": INTEGER,
    "view": {"enum": ["day", "week"]},
    "tags": {"type": "array", "items": TEXT},
    "range": required(start=INTEGER),
    "since": {"type": "string", "format": "date"},
}
FIND = required(port=TEXT)
FIND["properties"] |= OPTIONAL | {"note": TEXT}
TOOLS = [function("find", FIND), function("save", required(path=TEXT, body=TEXT))]
PORT = {"port": "Leith"}
SAVING = Call("save", {"path": "a", "body": "b"})
MODES = [{}, {"auto_constraint": False}]
every_mode = pytest.mark.parametrize("mode", [*MODES, {"tool_choice": "required"}], ids=str)
unforced = pytest.mark.parametrize("mode", MODES, ids=str)


@pytest.fixture(params=["qwen_xml", "hermes_json"])
def qwen(rigs, request):
    return rigs(request.param)


@every_mode
@pytest.mark.parametrize("blank", ["", None, "null", "None"])
def test_a_blank_optional_parameter_is_left_out(qwen, mode, blank):
    text = qwen.dialect.write([Call("find", PORT | dict.fromkeys(OPTIONAL, blank))])
    reply = qwen.say(text, TOOLS, **mode)
    assert (reply.text, reply.calls, reply.codes) == (text, [("find", PORT)], ["empty_parameter"])


@every_mode
@pytest.mark.parametrize("blank", ["", "None"])
def test_a_string_that_may_be_blank_is_kept(qwen, mode, blank):
    call = Call("find", PORT | {"note": blank})
    reply = qwen.say(qwen.dialect.write([call]), TOOLS, **mode)
    assert (reply.parsed.calls, reply.codes) == ([call], [])


def test_a_strict_tool_takes_no_blank(qwen):
    text = qwen.dialect.write([Call("find", PORT | {"force": ""})])
    reply = qwen.say(text, [function("find", FIND, strict=True)])
    assert (type(reply.calls[0][1]["force"]), reply.codes) == (bool, [])


@every_mode
@pytest.mark.parametrize("value", [7, 0.5, True, [1, "a"], {"on": {"level": 3}}, "text", "007"])
def test_a_parameter_with_no_type_keeps_the_type_that_was_written(qwen, mode, value):
    call, tool = Call("f", {"x": value}), function("f", required(x={"description": "Any."}))
    reply = qwen.say(qwen.dialect.write([call]), [tool], **mode)
    assert (json.dumps(reply.calls), reply.codes) == (json.dumps([("f", {"x": value})]), [])


@every_mode
def test_a_list_or_object_inside_a_string_is_read_as_json(rigs, mode):
    meant = {"tags": ["a", "b"], "range": {"start": 1}}
    quoted = {name: json.dumps(value) for name, value in meant.items()}
    rig, kept = rigs("hermes_json"), PORT | {"note": "[1]"}
    reply = rig.say(rig.dialect.write([Call("find", kept | quoted)]), TOOLS, **mode)
    assert (reply.calls, reply.codes) == ([("find", kept | meant)], ["retyped_argument"])


@unforced
@pytest.mark.parametrize("begun", [{}, {"path": "a"}, {"path": "other"}], ids=str)
@pytest.mark.parametrize("again", [SAVING, Call("find", PORT)], ids=lambda call: call.name)
def test_a_call_that_is_started_again_comes_out_once(qwen, mode, begun, again):
    first = qwen.dialect.write([Call("save", begun)])
    first = first.removesuffix("\n</function>\n</tool_call>").removesuffix("}}\n</tool_call>")
    reply = qwen.say(f"{first}\n{qwen.dialect.write([again])}", TOOLS, **mode)
    assert (reply.parsed.calls, reply.codes) == ([again], ["abandoned_call"])
    assert not reply.parsed.content


def test_a_model_that_is_only_kept_from_closing_a_call_does_not_start_again(qwen):
    opener, size = qwen.tokenizer.encode("<tool_call>")[0], qwen.tokenizer.size
    logits = np.zeros(size)
    logits[[opener, qwen.tokenizer.encode("</tool_call>")[0]]] = 20, 21
    begun = qwen.dialect.write([Call("save", {"path": "a"})])
    params = SamplingParams(temperature=0, seed=0, processors=wanting(qwen.tokenizer, begun))
    reply = qwen.run(lambda: logits, params, TOOLS, max_tokens=200)
    assert "body" in reply.text.split("<tool_call>")[1]


def test_a_whole_call_that_only_lost_its_closers_is_not_abandoned(xml):
    other = Call("find", PORT)
    text = xml.dialect.write([SAVING, other]).replace("</function>\n</tool_call>\n", "", 1)
    for mode in MODES:
        assert xml.say(text, TOOLS, **mode).parsed.calls == [SAVING, other]


@every_mode
def test_a_stop_string_ends_neither_the_reasoning_nor_a_call(qwen, mode):
    call = Call("find", {"port": "a STOP b"})
    text = f"Wait for STOP.\n</think>\n\n{qwen.dialect.write([call])}"
    reply = qwen.say(text, TOOLS, think=True, stop=["STOP"], **mode)
    assert (reply.parsed.reasoning, reply.parsed.calls) == ("Wait for STOP.", [call])


@every_mode
def test_a_stop_string_after_a_call_ends_the_turn(qwen, mode):
    call = qwen.dialect.write([SAVING])
    reply = qwen.say(f"{call}\nObservation:\n{call}", TOOLS, stop=["Observation:"], **mode)
    assert (reply.parsed.calls, reply.parsed.content, reply.finish) == ([SAVING], "", "stop")


def test_a_stop_string_ends_the_answer(qwen):
    reply = qwen.say("A STOP.\n</think>\n\nOne STOP two", think=True, stop=["STOP"])
    assert (reply.parsed.reasoning, reply.parsed.content) == ("A STOP.", "One ")


@pytest.mark.parametrize("fence", ["```json\n{}\n```", "~~~\n{}\n~~~\n", "`{}`"])
def test_a_reply_that_is_only_a_quoted_call_is_reported(qwen, fence):
    bare = json.dumps({"name": "find", "arguments": PORT})
    for call in (bare, qwen.dialect.write([SAVING]))[: 1 + ("\n" in fence)]:
        reply = qwen.say(fence.format(call), TOOLS)
        assert (reply.calls, reply.codes) == ([], ["quoted_call"])


def test_an_end_inside_the_reasoning_is_reported(qwen):
    assert qwen.say("One, two", TOOLS, think=True).codes == ["no_answer"]


@pytest.mark.parametrize("answer", ["</think>\n\nNoon.", "</think>Noon.", "Noon.\n</think>"])
def test_a_surplus_think_closer_is_dropped(qwen, answer):
    reply = qwen.say(f"Hm.\n</think>\n\n{answer}", TOOLS, think=True)
    assert (reply.parsed.content, reply.codes) == ("Noon.", ["stray_marker"])


def test_none_keeps_the_prompt_and_forbids_every_way_to_open_a_call(qwen):
    assert qwen.build(TOOLS, tool_choice="none").tokens == qwen.build(TOOLS).tokens
    call = qwen.dialect.write([SAVING])
    reply = qwen.say(call + call.replace("<tool_call>", ""), TOOLS, tool_choice="none")
    assert not reply.calls
    assert not any(marker in reply.text for marker in ("<tool_call>", "<function=save"))
