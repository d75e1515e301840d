"""Seeded properties of the parser, on text made of markers and their fragments."""

import json
import random

import pytest

from callwright.toolcalls.dialects import DIALECTS, QWEN_XML
from callwright.toolcalls.events import Call, Content, Diagnostic, Reasoning
from callwright.toolcalls.parser.streaming import Parser
from callwright.toolcalls.toolbox import Toolbox
from tests.toolcalls.helpers import TOOLS, parse_pieces
from tests.toolcalls.test_rules import CASES

FRAGMENTS = [
    *("<tool_call>", "</tool_call>", "<|tool_call|>", "<think>", "</think>", "</function>"),
    *("<function=get_tide>", "<function=other>", "<=save>", "<parameter=port>", "</parameter>"),
    *("<parameter=days>", '{"name": "get_tide", "arguments": ', '{"port": "x"}', "<summary>"),
    *"<>{}[],\"'\\`~= \t",
    *("```", "\r\n", "word", "日本", "\ud83d", "12"),
    *["\n"] * 8,
]


def random_outputs(seed, count):
    generator = random.Random(seed)
    for _ in range(count):
        if generator.random() < 0.5:
            text, tools = "".join(generator.choices(FRAGMENTS, k=generator.randint(0, 25))), TOOLS
        else:
            case = generator.choice(CASES)
            text, tools = case["text"], case["tools"]
            for _ in range(generator.randint(1, 3)):
                at = generator.randint(0, len(text))
                inserted = generator.choice([*FRAGMENTS, "", "", generator.choice(CASES)["text"]])
                text = text[:at] + inserted + text[at + generator.randint(0, 6) :]
        options = {
            "tools": tools,
            "dialect": generator.choice(list(DIALECTS.values())),
            "stopped": generator.choice(["eos", "length"]),
            "starts_in_reasoning": generator.random() < 0.2,
        }
        yield generator, text, options


@pytest.mark.parametrize("seed", range(4))
def test_any_split_gives_the_same_result_and_nothing_raises(seed):
    for generator, text, options in random_outputs(seed, 1500):
        cuts = sorted(generator.choices(range(len(text) + 1), k=4))
        pieces = [text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
        whole = parse_pieces([text], **options)
        assert parse_pieces(pieces, **options) == whole, text
        assert parse_pieces(text, **options) == whole, text
        json.dumps([call.arguments for call in whole.calls], allow_nan=False)


@pytest.mark.parametrize("seed", range(4))
def test_no_character_is_lost_unreported(seed):
    """Numbered words are planted in the text. Each must come out somewhere."""
    for generator, text, options in random_outputs(seed, 1500):
        words = [f"zq{number}" for number in range(3)]
        for at, word in zip(
            sorted(generator.choices(range(len(text) + 1), k=3))[::-1], words, strict=True
        ):
            text = text[:at] + word + text[at:]
        parsed = repr(parse_pieces([text], **options))
        assert all(word in parsed for word in words), text


@pytest.mark.parametrize("seed", range(2))
def test_without_a_call_all_but_whitespace_and_think_tags_is_returned(seed):
    def visible(text):
        return "".join(text.replace("<think>", "").replace("</think>", "").split())

    for _, text, options in random_outputs(seed, 1500):
        parser = Parser(
            Toolbox(options["tools"]),
            options["dialect"],
            starts_in_reasoning=options["starts_in_reasoning"],
        )
        events = [*parser.feed(text), *parser.finish("eos")]
        if not any(isinstance(event, Call) for event in events):
            kept = "".join(e.text for e in events if isinstance(e, Content | Reasoning))
            assert visible(kept) == visible(text)
        assert all(e.text.strip() in text for e in events if isinstance(e, Diagnostic))


def test_a_value_longer_than_the_cursors_window_survives_looking_ahead():
    body = (
        f"{'x' * 5000}\n</parameter>{' ' * 5000}\n{QWEN_XML.write([Call('list_jobs', {})])}\n" * 3
    )
    calls = [Call("save", {"body": body, "path": "a"})] * 2
    text = QWEN_XML.write(calls)
    for pieces in ([text], [text[at : at + 7] for at in range(0, len(text), 7)]):
        assert parse_pieces(pieces).calls == calls
