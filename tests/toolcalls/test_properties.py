"""Seeded properties of the parser, on text made of markers and their fragments."""

import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from callwright.toolcalls.dialects import DIALECTS, QWEN_XML
from callwright.toolcalls.events import Call, Content, Diagnostic, Reasoning
from tests.toolcalls.helpers import TOOLS, events_of, parse_pieces, seeded
from tests.toolcalls.test_rules import CASES

FRAGMENTS = [
    *("<tool_call>", "</tool_call>", "<|tool_call|>", "<think>", "</think>", "</function>"),
    *("<function=get_tide>", "<function=other>", "<=save>", "<parameter=port>", "</parameter>"),
    *("<parameter=days>", '{"name": "get_tide", "arguments": ', '{"port": "x"}', "<summary>"),
    *"<>{}[],\"'\\`~= \t",
    *("```", "\r\n", "word", "日本", "\ud83d", "12"),
    *["\n"] * 8,
]


@st.composite
def damaged_cases(draw):
    """A labelled case, with a few pieces cut out of it or put into it."""
    cases = st.sampled_from(range(len(CASES))).map(CASES.__getitem__)
    case = draw(cases)
    text = case["text"]
    for _ in range(draw(st.integers(1, 3))):
        at, cut = draw(st.sampled_from(range(len(text) + 1))), draw(st.integers(0, 6))
        inserted = draw(st.sampled_from(["", *FRAGMENTS, draw(cases)["text"]]))
        text = text[:at] + inserted + text[at + cut :]
    return text, case["tools"]


OUTPUTS = damaged_cases() | st.tuples(
    st.lists(st.sampled_from(FRAGMENTS), max_size=25).map("".join), st.just(TOOLS)
)
OPTIONS = st.fixed_dictionaries(
    {"stopped": st.sampled_from(["eos", "length"]), "starts_in_reasoning": st.booleans()}
)
PLACES = st.lists(st.integers(0, 1000), min_size=3, max_size=3)
in_each_dialect = pytest.mark.parametrize("dialect", DIALECTS.values(), ids=DIALECTS)


def split(text, places):
    cuts = sorted(place % (len(text) + 1) for place in places)
    return [text[start:end] for start, end in itertools.pairwise([0, *cuts, None])]


@in_each_dialect
@seeded(600)
@given(OUTPUTS, OPTIONS, PLACES, st.sampled_from(["nothing", "calls", "forced", "answer"]))
def test_any_split_gives_the_same_events(dialect, output, options, places, constrained):
    (text, tools), options = output, options | {"constrained": constrained}
    whole = events_of([text], tools, dialect, **options)
    assert events_of(split(text, places), tools, dialect, **options) == whole
    assert events_of(text, tools, dialect, **options) == whole
    json.dumps([event.arguments for event in whole if isinstance(event, Call)], allow_nan=False)


@in_each_dialect
@seeded(400)
@given(OUTPUTS, OPTIONS, PLACES)
def test_no_character_is_lost_unreported(dialect, output, options, places):
    """Numbered words are planted in the text. Each must come out somewhere."""
    (first, *rest), words = split(output[0], places), ["zq0", "zq1", "zq2"]
    text = first + "".join(word + piece for word, piece in zip(words, rest, strict=True))
    events = repr(events_of([text], output[1], dialect, **options))
    assert all(word in events for word in words)


@in_each_dialect
@seeded(300)
@given(OUTPUTS, st.booleans())
def test_without_a_call_all_but_whitespace_and_think_tags_is_returned(dialect, output, thinks):
    def visible(text):
        return "".join(text.replace("<think>", "").replace("</think>", "").split())

    text, tools = output
    events = events_of([text], tools, dialect, starts_in_reasoning=thinks)
    if not any(isinstance(event, Call) for event in events):
        kept = "".join(e.text for e in events if isinstance(e, Content | Reasoning))
        assert visible(kept) == visible(text)
    assert all(e.text.strip() in text for e in events if isinstance(e, Diagnostic))


def test_a_call_that_is_abandoned_for_a_malformed_one_is_returned_as_text():
    text = "<tool_call>\n<function=run<tool_call>\n<parameter=line>\na\n</parameter>\n</tool_call>"
    tools = [
        {"type": "function", "function": {"name": "run", "parameters": {"required": ["line"]}}}
    ]
    events = events_of([text], tools, QWEN_XML)
    assert "".join(one.text for one in events if isinstance(one, Content)).split() == text.split()


def test_a_value_longer_than_the_cursors_window_survives_looking_ahead():
    body = (
        f"{'x' * 5000}\n</parameter>{' ' * 5000}\n{QWEN_XML.write([Call('list_jobs', {})])}\n" * 3
    )
    calls = [Call("save", {"body": body, "path": "a"})] * 2
    text = QWEN_XML.write(calls)
    for pieces in ([text], [text[at : at + 7] for at in range(0, len(text), 7)]):
        assert parse_pieces(pieces).calls == calls
