"""A mask that a matcher gives ahead, for a draft token, must be the one that it gives in turn."""

import numpy as np
import pytest

from callwright.toolcalls import Call
from tests.serve.constraints.rig import function, required

TOOLS = [function("save", required(path={"type": "string"}, n={"enum": [1, 2]}))]
CALL = Call("save", {"path": "the <harbour> log, and the tide", "n": 2})


def same(one, other):
    return one.spans == other.spans and np.array_equal(one.tokens, other.tokens)


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"think": True},
        {"think": True, "tool_choice": "required"},
        {"parallel_calls": False},
    ],
    ids=str,
)
def test_previews_agree_with_the_reply_as_it_is_written(rig, fields):
    thought = "The tide is high, so I should log it.\n</think>\n\n" * fields.get("think", False)
    prose = "I will save the log of the harbour.\n" * ("tool_choice" not in fields)
    reply = rig.say(thought + prose + rig.dialect.write([CALL]), TOOLS, **fields)
    assert reply.parsed.calls == [CALL]

    tokens, matcher = (
        [one.token for one in reply.tokens],
        rig.build(TOOLS, **fields).constraint(1000),
    )
    actual, previews = [], []
    for place, token in enumerate(tokens):
        is_fixed = bool(matcher.fixed_tokens())
        actual.append(None if is_fixed else matcher.allowed())
        previews.append([] if is_fixed else matcher.preview(tokens[place:-1][:6]))
        matcher.advance(token)
    assert sum(len(own) == 6 for own in previews) > 3
    for place, own in enumerate(previews):
        for early, later in zip(own, actual[place + 1 :], strict=False):
            assert later is not None
            assert same(early, later)


def test_a_preview_stops_at_a_token_that_the_grammar_forbids(rig):
    matcher = rig.build(TOOLS, tool_choice="required").constraint(1000)
    while fixed := matcher.fixed_tokens():
        matcher.advance(fixed[0])
    assert matcher.preview(rig.tokenizer.encode("~ and more")) == []
