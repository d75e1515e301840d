"""The rules in docs/tool-calls.md. All expectations here are model-labelled."""

import json
from pathlib import Path

import pytest

from callwright.toolcalls.dialects import DIALECTS, GRANITE_JSON, HERMES_JSON, QWEN_XML
from callwright.toolcalls.events import Call, Code, Content
from callwright.toolcalls.parser.streaming import Parser
from callwright.toolcalls.toolbox import Toolbox
from tests.toolcalls.helpers import TOOLS, calls_of, codes_of, parse_both_ways, parse_pieces

CASES_FILE = Path(__file__).parents[1] / "data" / "tool_call_cases.jsonl"
CASES = [json.loads(line) for line in CASES_FILE.read_text().splitlines()]
TIDE = ("get_tide", {"port": "Cork"})
JOBS = ("list_jobs", {})
XML = QWEN_XML.write([Call(*TIDE)])
XML_JOBS = QWEN_XML.write([Call(*JOBS)])
OBJECT = '{"name": "get_tide", "arguments": {"port": "Cork"}}'
HERMES = HERMES_JSON.write([Call(*TIDE)])


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_labelled_case(case):
    parsed = parse_both_ways(
        case["text"],
        case["tools"],
        DIALECTS[case["format"]],
        stopped=case["stopped"],
        starts_in_reasoning=case["starts_in_reasoning"],
    )
    expect = case["expect"]
    calls = [vars(call) for call in parsed.calls]
    assert json.dumps(calls, sort_keys=True) == json.dumps(expect["calls"], sort_keys=True)
    for field in ("content", "reasoning"):
        assert expect.get(field) in (None, getattr(parsed, field).strip())
    assert expect["diagnostic"] in (None, bool(parsed.diagnostics))


@pytest.mark.parametrize(
    ("right", "drifted"),
    [
        *(
            ("<function=get_tide>", opener)
            for opener in (
                *("<function get_tide>", "<function = get_tide>", "<function='get_tide'>"),
                *("<function=get_tide", "function=get_tide>", "<functionget_tide>", "get_tide"),
                *("<function_get_tide>", "<function.get_tide>", "<functions.get_tide>"),
                *('<invoke name="get_tide">', "<function_name=get_tide>", "<funtion=get_tide>"),
                *("<Function=get_tide>", "<function>get_tide>", "<name>get_tide</name>"),
                *("<function>get_tide</function>", "<function>\nget_tide", "=get_tide>"),
                *("<function=<get_tide>", "<function=get_tide()>", "<function/get_tide>"),
                "<function=get_tide>\n<function=get_tide>",
            )
        ),
        *(
            ("<parameter=port>", opener)
            for opener in (
                "<=port>",
                "<port>",
                "<parameter:port>",
                "<param=port>",
                "parameter=port>",
            )
        ),
        *(("</parameter>", c) for c in ("</port>", "</param>", "</parameter", "</parameter=port>")),
        *(("</function>", c) for c in ("</get_tide>", "</invoke>", "</function", "</func_call>")),
        *(
            ("<tool_call>", o)
            for o in ("<tool_calls>", "<toolcall>", "<tool_call", "<function_call>")
        ),
        ("<tool_call>", "<tool_call>\n<tool_call>"),
        ("<tool_call>\n<function=get_tide>", '<tool_call name="get_tide">'),
        ("<tool_call>\n<function=get_tide>", "<=get_tide>"),
        ("<tool_call>\n<function=get_tide>", "<get_tide>"),
        *(
            ("</tool_call>", c)
            for c in ("</tool_calls>", "</tool_call", "</tool_call>\n</tool_call>")
        ),
        ("\n</parameter>\n</function>\n</tool_call>", ""),
        ("\n</parameter>\n</function>\n</tool_call>", "\n</param"),
        ("</parameter>\n</function>\n", ""),
        ("</parameter>", "<parameter>"),
        ("</function>", "<function>"),
        ("<parameter=port>\nCork\n</parameter>", '{"port": "Cork"}'),
    ],
)
def test_a_drifted_xml_call_is_recovered(right, drifted):
    parsed = parse_both_ways("Looking.\n" + XML.replace(right, drifted))
    assert (calls_of(parsed), parsed.content) == ([TIDE], "Looking.")
    assert parsed.diagnostics


@pytest.mark.parametrize(
    "body",
    [
        "{'name': 'get_tide', 'arguments': {'port': 'Cork'}}",
        '{name: "get_tide", arguments: {port: "Cork",},}',
        '{"name": "get_tide" "arguments": {"port": "Cork"}}',
        '{"name": "get_tide", "parameters": {"port": "Cork"}}',
        '{"name": "get_tide", "port": "Cork"}',
        '{"type": "function", "function": {"name": "get_tide", "arguments": {"port": "Cork"}}}',
        OBJECT + "}",
        OBJECT[:-2],
        OBJECT[1:],
        f"[{OBJECT}]",
        f"```json\n{OBJECT}\n```",
        'get_tide\n{"port": "Cork"}',
    ],
)
def test_broken_json_with_one_reading_is_repaired(body):
    parsed = parse_both_ways(f"<tool_call>\n{body}\n</tool_call>", dialect=HERMES_JSON)
    assert (calls_of(parsed), parsed.content) == ([TIDE], "")
    assert parsed.diagnostics


@pytest.mark.parametrize(
    ("text", "codes"),
    [
        (f"<|tool_call|>[{OBJECT}]", []),
        ('<tool_call>[{"arguments": {"port": "Cork"}, "name": "get_tide"}]', [Code.DRIFTED_TAG]),
        (f"<|tool_call|>[{OBJECT}", [Code.MISSING_CLOSER]),
        (f"[{OBJECT}]", [Code.MISSING_WRAPPER]),
    ],
)
def test_granite(text, codes):
    parsed = parse_both_ways(text, dialect=GRANITE_JSON)
    assert (calls_of(parsed), parsed.content, codes_of(parsed)) == ([TIDE], "", codes)


@pytest.mark.parametrize("good", [XML, HERMES])
@pytest.mark.parametrize(
    "bad",
    [
        "<tool_call>\nget the tide please\n</tool_call>",
        "<tool_call>\n<function=unheard_of>\n</function>\n</tool_call>",
        "<tool_call>\n<function=save>\nsome text\n</function>\n</tool_call>",
        '<tool_call>\n{"name": "save", "arguments": {"body": "never closed}}\n</tool_call>',
        '<tool_call>\n{"name": "save", "arguments": {"body": NaN}}\n</tool_call>',
        '<tool_call>\n{"name": "save", "arguments": [1]}\n</tool_call>',
        "<tool_call>\n{" + '"a": [' * 5000 + "\n</tool_call>",
        "<tool_call>\nnever closed",
        '<tool_call>\n{"name": "save", "arguments": {"path": "C:\\Users\\new"}}\n</tool_call>',
    ],
    ids=lambda text: text[:60],
)
def test_a_bad_block_is_reported_and_costs_no_good_one(bad, good):
    parsed = parse_both_ways(f"{good}\n{bad}\n{good}")
    assert calls_of(parsed) == [TIDE, TIDE]
    assert parsed.content.strip() == bad
    assert bad in [found.text.strip() for found in parsed.diagnostics]


@pytest.mark.parametrize("junk", ["I will look.", "<function=other>\njunk\n</function>"])
def test_junk_in_a_wrapper_does_not_cost_the_call_after_it(junk):
    parsed = parse_both_ways(XML.replace("\n", f"\n{junk}\n", 1))
    assert (calls_of(parsed), codes_of(parsed)) == ([TIDE], [Code.MALFORMED_CALL])
    assert junk in parsed.content


@pytest.mark.parametrize("opener", ["<=get_tide>", '<function name="get_tide">'])
def test_a_drifted_call_may_follow_a_sentence_on_its_line(opener):
    parsed = parse_both_ways(XML.replace("<tool_call>\n<function=get_tide>", f"Sure. {opener}"))
    assert (calls_of(parsed), parsed.content) == ([TIDE], "Sure.")


def test_another_wrapper_counts_around_an_exact_call_but_not_around_a_listing():
    assert calls_of(parse_both_ways(f"<tools>\n{OBJECT}\n</tools>")) == [TIDE]
    listing = f"<tools>\n{json.dumps(TOOLS[0]['function'])}\n</tools>"
    assert parse_both_ways(listing).content == listing


@pytest.mark.parametrize(
    "body",
    [
        "see\n<parameter=other>\nx",
        "<parameter=path>\nx\n</parameter>\nmore",
        "<function>\n<parameter>\n<name>x</name>\n</parameter>\n</function>\n" + "word " * 200,
        "```\n</parameter>\n</function>\n</tool_call>\n```\n" + "word " * 200,
    ],
    ids=lambda text: text[:40],
)
def test_markup_in_a_value_stays_in_it(body):
    calls = [Call("save", {"body": body, "path": "a"}), Call(*TIDE)]
    parsed = parse_both_ways(QWEN_XML.write(calls))
    assert (parsed.calls, parsed.diagnostics) == (calls, [])


def test_only_backticks_right_around_it_quote_the_end_of_reasoning():
    assert parse_both_ways("<think>It is `</think>`.</think>Yes").content == "Yes"
    assert parse_both_ways("<think>It`s so</think>Use `x`").content == "Use `x`"


@pytest.mark.parametrize("body", ['<arg name="x"/>', '<parameter name="x"/>', "<parameter=x>"])
def test_an_unclosed_tag_in_the_last_value_does_not_take_its_closer(body):
    call = Call("save", {"body": body})
    parsed = parse_both_ways(QWEN_XML.write([call]) + "\nDone.")
    assert (parsed.calls, parsed.content, parsed.diagnostics) == ([call], "Done.", [])


def test_a_value_in_the_reasoning_may_hold_its_closer():
    call = Call("save", {"body": "a\n</think>\nb"})
    assert parse_both_ways(f"<think>\n{QWEN_XML.write([call])}\n</think>").calls == [call]


@pytest.mark.parametrize(
    ("text", "stopped", "code"),
    [
        (f"<think>\n```\n{XML}\n</think>\n", "eos", Code.UNCLOSED_FENCE),
        ("```\n<function=list_jobs>\n</function>", "eos", Code.UNCLOSED_FENCE),
        ('I will check.<|tool_call|>get_tide(port="Cork")', "eos", Code.MALFORMED_CALL),
        ("I will check.<tool_call>\n", "length", Code.TRUNCATED_CALL),
        (f'<tool_call>\n{OBJECT}, "days": 2}}}}\n</tool_call>', "eos", Code.MALFORMED_CALL),
    ],
)
def test_a_block_that_gives_no_call_is_never_silent(text, stopped, code):
    parsed = parse_both_ways(text, stopped=stopped)
    assert (parsed.calls, codes_of(parsed)[:1]) == ([], [code])


@pytest.mark.parametrize("joint", ["\n", ", "])
def test_a_second_list_of_calls_is_read(joint):
    text = f"<|tool_call|>[{OBJECT}]{joint}[{OBJECT}]"
    assert calls_of(parse_both_ways(text, dialect=GRANITE_JSON)) == [TIDE, TIDE]


@pytest.mark.parametrize(
    ("fields", "arguments"),
    [
        ('"arguments": {"port": "Cork"}, "days": 2, "id": 1', {"port": "Cork", "days": 2}),
        ('"port": "Cork", "args": []', {"port": "Cork", "args": []}),
    ],
)
def test_arguments_beside_the_name_are_kept(fields, arguments):
    text = f'<tool_call>\n{{"name": "get_tide", {fields}}}\n</tool_call>'
    assert calls_of(parse_both_ways(text)) == [("get_tide", arguments)]


@pytest.mark.parametrize("prefill", ["{", "[", "```", "<", "Use `x`", " ", "a\n<tool_c"])
def test_the_held_tail_of_a_prefill_is_not_repeated(prefill):
    assert parse_pieces(['"a": 1'], prefill=prefill).content == '"a": 1'


def test_half_a_marker_at_the_limit_is_flushed():
    assert parse_both_ways("Hi\n<tool_c", stopped="length").content == "Hi\n<tool_c"


@pytest.mark.parametrize("missing", [1, 2, 3])
def test_missing_closers_do_not_swallow_the_next_call(missing):
    parsed = parse_both_ways(XML.rsplit("\n", missing)[0] + "\n" + XML_JOBS)
    assert (calls_of(parsed), codes_of(parsed)) == ([TIDE, JOBS], [Code.MISSING_CLOSER])


@pytest.mark.parametrize("dialect", DIALECTS.values(), ids=DIALECTS)
def test_no_cut_returns_part_of_a_call(dialect):
    calls = [Call(*TIDE), Call("save", {"path": "a", "body": f"Like so:\n{XML}\nThe end."})]
    text, seen = dialect.write(calls), set()
    for length in range(len(dialect.opener), len(text)):
        parsed = parse_pieces([text[:length]], dialect=dialect, stopped="length")
        assert parsed.calls == calls[: len(parsed.calls)], text[:length]
        assert parsed.calls or codes_of(parsed) == [Code.TRUNCATED_CALL], text[:length]
        seen.add(len(parsed.calls))
    assert {0, 1} <= seen


@pytest.mark.parametrize(
    "text",
    [
        "Write <function=get_tide> to call it.",
        "<function=get_tide> is how a call begins.",
        "<tool_call> is the marker.",
        "It ends with </tool_call> and begins with <tool_call>",
        "<summary>\nDetails\n</summary>",
        "<summary></summary>",
        "<tools>\n<tool>x</tool>\n</tools>",
        "<=5 is fine\n<function>\nf\n</function>",
        f"So:\n~~~\n{XML}\n~~~",
        f"So:\n````md\n```\n{XML}\n```\n{XML}\n````",
        f"1. Like this:\n   ```xml\n{XML}\n   ```",
        f"Like this: ```xml\n{XML}\n```",
        f"Send ``{XML}`` there.",
        f"The JSON would be:\n{OBJECT}",
        f"{OBJECT}, for example, would do it.",
        f"[{OBJECT}]\nThat is how it would look.",
        '{"name": "get_tide", "seats": 4}',
        "  indented\n\nand trailing \n",
        "It ends with </think>, and begins with <think>",
    ],
)
def test_prose_and_quoted_calls_come_back_exactly(text):
    parsed = parse_both_ways(text)
    assert (parsed.content, parsed.calls, parsed.diagnostics) == (text, [], [])


@pytest.mark.parametrize(
    "prose",
    [
        "It`s here.\n",
        "I use ``` fences.\n",
        "```markdown\n# A\n```sh\nls\n```\n```\n",
        "It`s here. ",
        "`a` and ```b```\n",
        "```\na\n```\n",
    ],
)
def test_backticks_that_quote_nothing_hide_no_call(prose):
    assert calls_of(parse_both_ways(prose + XML)) == [TIDE]


def test_a_call_in_a_fence_that_never_closes_is_reported():
    parsed = parse_both_ways(f"```python\nx = 1\n{XML}")
    assert (parsed.calls, codes_of(parsed)) == ([], [Code.UNCLOSED_FENCE])


def test_prose_between_and_after_calls_is_kept():
    parsed = parse_both_ways(f"One.\n{XML}\nTwo.\n{XML_JOBS}\nThree.")
    assert calls_of(parsed) == [TIDE, JOBS]
    assert (parsed.content.split(), parsed.diagnostics) == (["One.", "Two.", "Three."], [])


@pytest.mark.parametrize("start", [XML.rsplit("\n", 3)[0], HERMES[:-17], "```\n", "<tool_call>"])
def test_nothing_left_open_in_the_reasoning_swallows_the_answer(start):
    parsed = parse_both_ways(f"<think>\n{start}\n</think>\n\nAh.\n{XML_JOBS}")
    assert (parsed.reasoning, parsed.content, calls_of(parsed)) == (start.strip(), "Ah.", [JOBS])


def test_a_call_in_reasoning_that_the_limit_cut_is_not_run():
    parsed = parse_both_ways(f"<think>\n{XML}\nOr maybe", stopped="length")
    assert (parsed.calls, codes_of(parsed)) == ([], [Code.REHEARSED_CALL])


def test_an_ambiguous_prefix_is_not_resolved():
    tools = Toolbox([{"name": "b.c"}, {"name": "c"}, {"name": "d"}])
    assert [tools.resolve(n) for n in ("a.b.c", "b.c", "x::d", "xd")] == [None, "b.c", "d", None]


def test_text_and_calls_are_released_as_soon_as_they_are_certain():
    parser = Parser(Toolbox(TOOLS), HERMES_JSON)
    assert parser.feed("a < b, <div>c <to") == [Content(t) for t in ("a < b,", " <", "div>c")]
    assert "".join(event.text for event in parser.feed("p>")) == " <top>"
    assert parser.feed("\n" + HERMES[:-1]) == []
    assert parser.feed(">") == [Call(*TIDE)]


def test_a_prefill_is_read_but_not_repeated():
    head, tail = XML.split("Cork")
    assert calls_of(parse_pieces(["Cork" + tail], prefill="Sure.\n" + head)) == [TIDE]
    assert parse_pieces([" two"], prefill="One, ").content == " two"
